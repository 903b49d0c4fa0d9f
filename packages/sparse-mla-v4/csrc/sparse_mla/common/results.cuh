// The arithmetic that ends a softmax, and the rotation.
#pragma once

#include <numbers>

#include "attn/common/online_softmax.cuh"
#include "params.cuh"

namespace attn::mla {

// One head's softmax, in base 2: its weights are 2^(logit - offset), and add up to `total`.
struct Softmax {
  float offset, total, largest;

  // The lse and the largest logit.
  __device__ float2 statistics() const { return {offset + __log2f(total), largest}; }

  // What turns the weighted sum of the values into the output.
  __device__ float multiplier(float sink) const {
    const float of_sink = fast_exp2(fmaf(sink, std::numbers::log2e_v<float>, -offset));
    return total == 0 ? 0 : __fdividef(1, total + of_sink);
  }
};

__device__ inline float sink_of(const Results& results, int head) {
  return results.sink && head < results.heads ? results.sink[head] : -kInfinity;
}

// A split's result is without the sink.
__device__ inline float sink_of_item(const Params& p, int head) {
  return p.partials.splits == 1 ? sink_of(p.results, head) : -kInfinity;
}

__device__ inline void store_statistics(const Results& results, int row, int head, float2 statistics) {
  const int64_t at = int64_t{row} * results.heads + head;
  if (results.lse) results.lse[at] = statistics.x * std::numbers::ln2_v<float>;
  if (results.max_logits) results.max_logits[at] = statistics.y * std::numbers::ln2_v<float>;
}

// Turns pair number `pair` of the rotary channels forwards (1) or back (-1).
template <int kDirection>
__device__ float2 rotated(float2 x, const float* cos_sin, int pair) {
  const float cos = cos_sin[pair], sin = kDirection * cos_sin[kRotaryDim / 2 + pair];
  return {x.x * cos - x.y * sin, x.x * sin + x.y * cos};
}

}  // namespace attn::mla
