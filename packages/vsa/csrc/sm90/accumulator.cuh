// The online softmax and output of one query tile, held in a warpgroup's registers.
// `attn/wgmma.cuh` gives the layout: each thread has a slice of two rows.
#pragma once

#include <cuda/std/limits>

#include "attn/warp.cuh"
#include "attn/wgmma.cuh"

namespace attn::vsa {

template <class T, int kHeadDim>
struct Accumulator {
  static constexpr float kInfinity = cuda::std::numeric_limits<float>::infinity();
  // A logit may exceed the offset by this much, 8.0f, before the offset is raised. The weight of
  // 256 is far inside fp16's range. Any logit exceeds kNoOffsetYet.
  static constexpr int kHeadroom = 0x41000000, kNoOffsetYet = cuda::std::numeric_limits<int>::min();

  float out[kHeadDim / 2];
  float offset[2];  // the row's largest base-2 logit when the offset was last set
  float sum[2];     // of this thread's weights only
  int limit;        // kHeadroom or kNoOffsetYet

  __device__ void reset() {
#pragma unroll
    for (float& x : out) x = 0;
    offset[0] = offset[1] = sum[0] = sum[1] = 0;
    limit = kNoOffsetYet;
  }

  // Turns scores into base-2 logits less the offset. Columns whose bit of `valid` is 0 become -inf.
  //
  // The offset rarely has to move, so the rows' maxima are not taken. Floats compare with a positive
  // limit as their bit patterns do, and Hopper takes the largest of three integers in one instruction.
  template <int kCount>
  __device__ void to_logits(float (&x)[kCount], float scale_log2, uint64_t valid) {
    int largest[2] = {kNoOffsetYet, kNoOffsetYet};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int row = i / 2 % 2;
      x[i] = fmaf(x[i], scale_log2, valid >> wgmma::column_of(i) & 1 ? -offset[row] : -kInfinity);
      if (i % 2) largest[row] = __vimax3_s32(largest[row], __float_as_int(x[i - 1]), __float_as_int(x[i]));
    }
    if (__builtin_expect(__any_sync(kWholeWarp, max(largest[0], largest[1]) >= limit), false)) move_offset(x);
  }

  template <int kCount>
  __device__ void move_offset(float (&x)[kCount]) {
    const bool first_tile = limit == kNoOffsetYet;
    limit = kHeadroom;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float top = first_tile ? cuda::std::numeric_limits<float>::lowest() : 0;
#pragma unroll
      for (int i = 2 * row; i < kCount; i += 4) top = fmaxf(top, fmaxf(x[i], x[i + 1]));
      const float moved = offset[row] + quad_max(top), step = moved - offset[row];
      const float factor = first_tile ? 0 : fast_exp2(-step);
      offset[row] = moved;
      sum[row] *= factor;
#pragma unroll
      for (int i = 2 * row; i < kCount; i += 4) x[i] -= step, x[i + 1] -= step;
#pragma unroll
      for (int i = 2 * row; i < kHeadDim / 2; i += 4) out[i] *= factor, out[i + 1] *= factor;
    }
  }

  // Exponentiates the logits into the A operand of P V.
  template <int kWords>
  __device__ void to_weights(const float* x, uint32_t (&weights)[kWords]) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const float first = fast_exp2(x[2 * i]), second = fast_exp2(x[2 * i + 1]);
      sum[i % 2] += first + second;
      weights[i] = pack<T>(first, second);
    }
  }
};

}  // namespace attn::vsa
