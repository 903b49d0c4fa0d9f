// Joins the splits of each query, and ends it as the attention kernel ends an unsplit one.
// A CTA takes one head, a warp one block of 128 channels, and a thread four channels.
#include "common/chain.cuh"
#include "common/fp8.cuh"
#include "results.cuh"

namespace attn::mla {
namespace {

constexpr int kThreads = kValueDim / 4, kBatch = 10;

struct MergeParams {
  Results results;
  Partials partials;
};

__device__ float warp_max(float x) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2) x = fmaxf(x, __shfl_xor_sync(kWholeWarp, x, distance));
  return x;
}

// Turns the rotary channels back, and quantises with one exponent for the 128 channels of a warp or the 32 of eight lanes.
__device__ void store_fp8(const Results& results, int row, int head, int64_t position, float2 low, float2 high) {
  const int channel = 4 * threadIdx.x;
  const float* cos_sin = results.rotation.at(position);
  if (const int pair = (channel - (kValueDim - kRotaryDim)) / 2; cos_sin && pair >= 0) {
    low = rotated<-1>(low, cos_sin, pair), high = rotated<-1>(high, cos_sin, pair + 1);
  }
  const float mine = fmaxf(fmaxf(fabsf(low.x), fabsf(low.y)), fmaxf(fabsf(high.x), fabsf(high.y)));
  const uint32_t team = results.is_by_32 ? 255u << lane_id() / 8 * 8 : kWholeWarp;
  const uint32_t exponent = __reduce_max_sync(team, output_exponent(mine));
  *reinterpret_cast<uint32_t*>(results.fp8_values.at(row, head) + channel) =
      to_e4m3(low.x, low.y, exponent) | to_e4m3(high.x, high.y, exponent) << 16;
  if (lane_id() % (results.is_by_32 ? 8 : 32) == 0)
    results.exponents(row, head, channel / 128)[lane_id() / 8] = exponent;
}

__global__ void __launch_bounds__(kThreads, 8) sparse_mla_merge(const __grid_constant__ MergeParams p) {
  const int row = blockIdx.x / p.results.heads, head = blockIdx.x % p.results.heads, channel = 4 * threadIdx.x;
  const int splits = p.partials.splits;

  // The attention kernel admits this one once the call's inputs are there, so only the splits need waiting for.
  const float sink = sink_of(p.results, head);
  const int64_t position = p.results.rotation.position(row);
  take_turn();

  // The time goes into waiting for loads, so a batch is under way at once. The launch bounds grant its registers.
  Softmax softmax{kNoOffset, 0, -kInfinity};
  float4 sum{};
#pragma unroll 1
  for (int first = 0; first < splits; first += kBatch) {
    const int part = blockIdx.x * splits + first, count = min(splits - first, kBatch);
    const float4* parts = reinterpret_cast<const float4*>(p.partials.out) + int64_t{part} * kThreads + threadIdx.x;
    float4 batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) batch[i] = i < count ? __ldcg(parts + i * kThreads) : float4{};
    __syncwarp();  // or the compiler waits for the statistics before it asks for the last parts
    const int lane = lane_id();
    const float2 mine = lane < count ? __ldcg(p.partials.statistics + part + lane) : float2{-kInfinity, -kInfinity};

    // Rescale the sums to the largest lse so far, and add the batch.
    const float offset = fmaxf(softmax.offset, warp_max(mine.x)), factor = fast_exp2(softmax.offset - offset);
    softmax = {offset, softmax.total * factor, fmaxf(softmax.largest, warp_max(mine.y))};
    sum = {sum.x * factor, sum.y * factor, sum.z * factor, sum.w * factor};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float weight = __shfl_sync(kWholeWarp, fast_exp2(mine.x - offset), i);
      const float4 part = batch[i];
      sum = {fmaf(weight, part.x, sum.x), fmaf(weight, part.y, sum.y), fmaf(weight, part.z, sum.z),
             fmaf(weight, part.w, sum.w)};
      softmax.total += weight;
    }
  }

  // Normalise, with the sink, and store.
  const float multiplier = softmax.multiplier(sink);
  const float2 low{sum.x * multiplier, sum.y * multiplier}, high{sum.z * multiplier, sum.w * multiplier};
  if (threadIdx.x == 0) store_statistics(p.results, row, head, softmax.statistics());
  if (p.results.out.data) {
    *reinterpret_cast<uint2*>(p.results.out.at(row, head) + channel) = {pack<Bf16>(low.x, low.y),
                                                                        pack<Bf16>(high.x, high.y)};
  }
  if (p.results.fp8_values.data) store_fp8(p.results, row, head, position, low, high);
}

}  // namespace

void launch_merge(const Target& target, int rows, const Results& results, const Partials& partials) {
  launch<sparse_mla_merge, kThreads, 0, kChained>(target, rows * results.heads, MergeParams{results, partials});
}

}  // namespace attn::mla
