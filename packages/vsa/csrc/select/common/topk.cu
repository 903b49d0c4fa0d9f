// Exact top-k of each row of scores, written as an ascending list. A warp takes a row: four passes of a
// radix select find the k-th score, and a fifth keeps what beats it and the first of its equals.
#include <cuda/ptx>

#include "common/arguments.cuh"
#include "attn/common/warp.cuh"

namespace attn::vsa {
namespace {

constexpr int kWarps = 4, kDigits = 256, kDigitsPerLane = kDigits / 32;

struct Params {
  Strided scores, indices;
  int64_t total_rows;
  int heads, rows;
  int columns;
  int always;  // so many leading columns are listed whatever their scores, and do not count towards k
  int k;
};

// Orders as PyTorch sorts: NaN is the largest, and the two zeros are equal.
__device__ uint32_t key_of(float score) {
  const uint32_t bits = __float_as_uint(score + 0.0f);
  return isnan(score) ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}

// The digit of the `wanted`-th largest key. `wanted` becomes its rank among the keys with that digit.
__device__ uint32_t select_digit(const int* histogram, int& wanted) {
  // Each lane counts eight digits, from the highest down, and the warp takes the prefix sums.
  const int highest = kDigits - 1 - kDigitsPerLane * lane_id();
  int mine = 0;
#pragma unroll
  for (int i = 0; i < kDigitsPerLane; ++i) mine += histogram[highest - i];
  int up_to_mine = mine;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int above = __shfl_up_sync(kWholeWarp, up_to_mine, distance);
    if (lane_id() >= distance) up_to_mine += above;
  }

  // The lane at which the count reaches `wanted` walks through its own digits.
  const int owner = __ffs(__ballot_sync(kWholeWarp, up_to_mine >= wanted)) - 1;
  int digit = highest, rank = wanted - (up_to_mine - mine);
  while (lane_id() == owner && rank > histogram[digit]) rank -= histogram[digit--];
  wanted = __shfl_sync(kWholeWarp, rank, owner);
  return __shfl_sync(kWholeWarp, digit, owner);
}

__global__ void __launch_bounds__(32 * kWarps) top_blocks_kernel(const __grid_constant__ Params p) {
  __shared__ int histograms[kWarps][kDigits];
  const int64_t flat_row = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  if (flat_row >= p.total_rows) return;
  const int row = flat_row % p.rows, head = flat_row / p.rows % p.heads, batch = flat_row / p.rows / p.heads;
  const float* scores = p.scores.row<float>(batch, head, row);
  int* histogram = histograms[threadIdx.x / 32];

  // Radix select: each pass counts the keys that match the threshold so far, and fixes its next eight bits.
  uint32_t threshold = 0, known = 0;
  int wanted = p.k;
  for (int shift = 24; shift >= 0; shift -= 8) {
    __syncwarp();
    for (int digit = lane_id(); digit < kDigits; digit += 32) histogram[digit] = 0;
    __syncwarp();
#pragma unroll 4
    for (int column = p.always + lane_id(); column < p.columns; column += 32) {
      const uint32_t key = key_of(__ldg(scores + column));
      if ((key & known) == threshold) atomicAdd(histogram + (key >> shift) % kDigits, 1);
    }
    __syncwarp();
    threshold |= select_digit(histogram, wanted) << shift;
    known |= uint32_t{kDigits - 1} << shift;
  }

  // Compact the kept columns in order. `wanted` is now the number of ties to keep.
  int* list = p.indices.row<int>(batch, head, row);
  const uint32_t earlier = cuda::ptx::get_sreg_lanemask_lt();
#pragma unroll 4
  for (int first = 0; first < p.columns; first += 32) {
    const int column = first + lane_id();
    const bool competes = column >= p.always && column < p.columns;
    const uint32_t key = competes ? key_of(__ldg(scores + column)) : 0;
    const bool is_tied = competes && key == threshold;
    const uint32_t tied = __ballot_sync(kWholeWarp, is_tied);
    const bool is_kept = column < p.always || key > threshold || (is_tied && __popc(tied & earlier) < wanted);
    const uint32_t kept = __ballot_sync(kWholeWarp, is_kept);
    if (is_kept) list[__popc(kept & earlier)] = column;
    list += __popc(kept), wanted -= __popc(tied);
  }
}

// scores is [B, H, rows, columns] and indices [B, H, rows, always + k], with k from 1 to columns - always.
void top_blocks(Tensor scores, int always, Tensor indices) {
  const Params params{.scores = by_block(scores),
                      .indices = by_block(indices),
                      .total_rows = scores.size(0) * scores.size(1) * scores.size(2),
                      .heads = int(scores.size(1)),
                      .rows = int(scores.size(2)),
                      .columns = int(scores.size(3)),
                      .always = always,
                      .k = int(indices.size(3)) - always};
  launch<top_blocks_kernel, 32 * kWarps, 0>(Target(scores), divide_up(params.total_rows, kWarps), params);
}

}  // namespace
}  // namespace attn::vsa

TVM_FFI_DLL_EXPORT_TYPED_FUNC(top_blocks, attn::vsa::top_blocks);
