// The arithmetic that ends a softmax, and the rotation.
#pragma once

#include <cuda/std/limits>
#include <numbers>

#include "attn/warp.cuh"
#include "params.cuh"

namespace attn::mla {

inline constexpr float kInfinity = cuda::std::numeric_limits<float>::infinity();
// The offset of a softmax that has seen nothing. It is finite, so that a logit of -inf has a weight of 0, not NaN.
inline constexpr float kNoOffset = cuda::std::numeric_limits<float>::lowest();

// One head's softmax, in base 2: its weights are 2^(logit - offset), and add up to `total`.
struct Softmax {
  float offset, total, largest;

  __device__ float lse() const { return offset + __log2f(total); }

  // What turns the weighted sum of the values into the output.
  __device__ float multiplier(const float* sink, int head) const {
    const float of_sink = sink ? fast_exp2(fmaf(__ldg(sink + head), std::numbers::log2e_v<float>, -offset)) : 0;
    return total == 0 ? 0 : __fdividef(1, total + of_sink);
  }

  __device__ void store(const Results& results, int row, int head) const {
    const int64_t at = int64_t{row} * results.heads + head;
    if (results.lse) results.lse[at] = lse() * std::numbers::ln2_v<float>;
    if (results.max_logits) results.max_logits[at] = largest * std::numbers::ln2_v<float>;
  }
};

// Turns pair number `pair` of the rotary channels forwards (1) or back (-1).
template <int kDirection>
__device__ float2 rotated(float2 x, const float* cos_sin, int pair) {
  const float cos = cos_sin[pair], sin = kDirection * cos_sin[kRotaryDim / 2 + pair];
  return {x.x * cos - x.y * sin, x.x * sin + x.y * cos};
}

}  // namespace attn::mla
