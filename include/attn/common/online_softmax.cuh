// The online softmax of one row, with lazy rescaling, in base 2.
//
// A weight is 2^(logit - offset). The offset need not be the row's maximum, only near enough that no weight overflows.
// So it moves only when a logit exceeds it by kHeadroom, and most tiles rescale nothing. Each kernel finds that out in
// the way that is cheapest for its accumulator's layout.
#pragma once

#include <cuda/std/limits>

#include "attn/common/warp.cuh"

namespace attn {

inline constexpr float kInfinity = cuda::std::numeric_limits<float>::infinity();
// The offset of a row that has seen nothing. It is finite, so that a logit of -inf has a weight of 0, not NaN.
inline constexpr float kNoOffset = cuda::std::numeric_limits<float>::lowest();

struct SoftmaxRow {
  // The largest weight, 256, is far inside fp16's range.
  static constexpr float kHeadroom = 8;

  float offset;
  float sum;  // of this thread's weights only

  __device__ void reset(float first_offset = kNoOffset) { offset = first_offset, sum = 0; }

  __device__ bool is_outgrown_by(float logit) const { return logit > offset + kHeadroom; }

  // What a sum of this row must be multiplied by to stand beside sums with the other offset.
  __device__ float factor_to(float other) const { return fast_exp2(offset - other); }

  // Moves the offset, and returns the factor by which the caller must rescale the row's output.
  __device__ float move_to(float moved) {
    const float factor = factor_to(moved);
    offset = moved, sum *= factor;
    return factor;
  }

  // Exponentiates two logits, from which the offset has been taken, into one word of the A operand of P V.
  template <class T>
  __device__ uint32_t weigh(float first, float second) {
    const float a = fast_exp2(first), b = fast_exp2(second);
    sum += a + b;
    return pack<T>(a, b);
  }

  // `total` is the sum over all threads that share the row.
  __device__ float lse_log2(float total) const { return offset + __log2f(total); }
};

}  // namespace attn
