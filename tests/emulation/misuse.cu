// A small kernel that multiplies ones, and makes the mistake that the command line names. It prints one sum.
#include <cstdio>
#include <cstring>

#include <cutlass/numeric_types.h>

#include "attn/sm100/tcgen05.cuh"

using namespace attn;

struct Mistake {
  char name[32];

  __device__ bool operator==(const char* other) const {
    int i = 0;
    while (name[i] && name[i] == other[i]) ++i;
    return name[i] == other[i];
  }
};

__global__ void multiply_ones(Mistake mistake, float* result) {
  constexpr uint32_t kOnes = 0x3f803f80, kA = 64;
  __shared__ __align__(1024) uint32_t b[128][32];
  __shared__ Barrier a_ready, sums_ready;
  __shared__ uint32_t base;

  for (uint32_t& word : b[threadIdx.x]) word = kOnes;
  if (threadIdx.x == 0) a_ready.init(mistake == "count" ? 129 : 128), sums_ready.init(1);
  if (threadIdx.x < 32) tcgen05::allocate<128>(base);
  if (threadIdx.x < 32 && mistake == "relinquished") tcgen05::allocate<32>(base);
  __syncthreads();
  if (mistake == "named_barrier") __barrier_sync_count(1, 160);

  const uint32_t own = base + (threadIdx.x / 32 * 32 << 16);
  uint32_t ones[16];
  for (uint32_t& word : ones) word = kOnes;
  tcgen05::store(mistake == "lanes" ? base + kA : own + (mistake == "unallocated" ? 120 : kA), ones);
  mistake == "store_wait" ? a_ready.arrive() : tcgen05::publish(a_ready);

  if (threadIdx.x == 0) {
    tcgen05::wait(a_ready, 0);
    const uint64_t descriptor = tcgen05::descriptor(b[mistake == "start"]) ^ uint64_t { mistake == "version" } << 46;
    if (mistake == "shape") {
      const uint32_t shape = cute::UMMA::make_instr_desc<cutlass::bfloat16_t, cutlass::bfloat16_t, float, 64, 96,
                                                         tcgen05::Major::K, tcgen05::Major::K>()
                                 .desc_;
      asm volatile(
          "{ .reg .pred p; setp.ne.b32 p, 0, 0; tcgen05.mma.ws.cta_group::1.kind::f16 [%0], [%1], %2, %3, p; }" ::"r"(
              base),
          "r"(base + kA), "l"(descriptor), "r"(shape));
    }
    tcgen05::mma_halves<cutlass::bfloat16_t, tcgen05::Major::K>(base, base + kA, descriptor, mistake == "unwritten");
    mistake == "commit" ? sums_ready.arrive() : tcgen05::commit(sums_ready);
  }
  tcgen05::wait(sums_ready, 0);
  __syncwarp();
  float sums[32];
  tcgen05::load(own + 32, sums);
  if (threadIdx.x == 127) *result = sums[31];
  __syncthreads();
  if (threadIdx.x < 32 && mistake == "part_freed") tcgen05::free<64>(base);
  if (threadIdx.x < 32 && mistake != "not_freed") tcgen05::free<128>(base);
}

int main(int, char** arguments) {
  Mistake mistake{};
  strncpy(mistake.name, arguments[1], sizeof(mistake.name) - 1);
  float *result, sum;
  cudaMalloc(&result, sizeof(float));
  multiply_ones<<<2, 128>>>(mistake, result);
  const cudaError_t status = cudaMemcpy(&sum, result, sizeof(float), cudaMemcpyDeviceToHost);
  status ? puts(cudaGetErrorString(status)) : printf("sum %g\n", sum);
  return status != cudaSuccess;
}
