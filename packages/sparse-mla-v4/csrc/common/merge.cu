// Joins the splits of each query, and ends it as the attention kernel ends an unsplit one.
// A CTA takes one head, a warp one block of 128 channels, and a thread four channels.
#include "fp8.cuh"
#include "results.cuh"

namespace attn::mla {
namespace {

constexpr int kThreads = kValueDim / 4;

struct MergeParams {
  Results results;
  Partials partials;
};

__device__ void store_fp8(const Results& results, int row, int head, int channel, float2 low, float2 high) {
  const float* cos_sin = results.rotation.of(row);
  if (const int pair = (channel - (kValueDim - kRotaryDim)) / 2; cos_sin && pair >= 0) {
    low = rotated<-1>(low, cos_sin, pair), high = rotated<-1>(high, cos_sin, pair + 1);
  }
  const float mine = fmaxf(fmaxf(fabsf(low.x), fabsf(low.y)), fmaxf(fabsf(high.x), fabsf(high.y)));
  const uint32_t exponent = __reduce_max_sync(kWholeWarp, output_exponent(mine));
  *reinterpret_cast<uint32_t*>(results.fp8_values.at(row, head) + channel) =
      to_e4m3(low.x, low.y, exponent) | to_e4m3(high.x, high.y, exponent) << 16;
  if (lane_id() == 0) reinterpret_cast<uint8_t*>(results.fp8_scales.at(row, head))[channel / 128] = exponent;
}

__global__ void __launch_bounds__(kThreads) sparse_mla_merge(const __grid_constant__ MergeParams p) {
  const int row = blockIdx.x / p.results.heads, head = blockIdx.x % p.results.heads, channel = 4 * threadIdx.x;
  const int splits = p.partials.splits;
  const float2* statistics = p.partials.statistics + int64_t{blockIdx.x} * splits;
  const float4* parts = reinterpret_cast<const float4*>(p.partials.out) + int64_t{blockIdx.x} * splits * kThreads;

  Softmax softmax{kNoOffset, 0, -kInfinity};
#pragma unroll 8
  for (int split = 0; split < splits; ++split) {
    softmax.offset = fmaxf(softmax.offset, statistics[split].x);
    softmax.largest = fmaxf(softmax.largest, statistics[split].y);
  }
  float4 sum{};
#pragma unroll 8
  for (int split = 0; split < splits; ++split) {
    const float weight = fast_exp2(statistics[split].x - softmax.offset);
    const float4 part = __ldcs(parts + split * kThreads + threadIdx.x);
    sum = {fmaf(weight, part.x, sum.x), fmaf(weight, part.y, sum.y), fmaf(weight, part.z, sum.z),
           fmaf(weight, part.w, sum.w)};
    softmax.total += weight;
  }

  const float multiplier = softmax.multiplier(p.results.sink, head);
  const float2 low{sum.x * multiplier, sum.y * multiplier}, high{sum.z * multiplier, sum.w * multiplier};
  if (threadIdx.x == 0) softmax.store(p.results, row, head);
  if (p.results.out.data) {
    *reinterpret_cast<uint2*>(p.results.out.at(row, head) + channel) = {pack<Bf16>(low.x, low.y),
                                                                        pack<Bf16>(high.x, high.y)};
  }
  if (p.results.fp8_values.data) store_fp8(p.results, row, head, channel, low, high);
}

}  // namespace

void launch_merge(const Target& target, int rows, const Results& results, const Partials& partials) {
  launch<sparse_mla_merge, kThreads, 0>(target, rows * results.heads, MergeParams{results, partials});
}

}  // namespace attn::mla
