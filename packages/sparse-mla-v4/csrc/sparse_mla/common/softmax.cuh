// The softmax of a thread's two heads, a key tile at a time. Scores are in the accumulator's layout.
#pragma once

#include "results.cuh"
#include "stage.cuh"

namespace attn::mla {

// Sums the squares of Q's A operands, for the norm.
struct Squares {
  float of_head[2] = {};

  __device__ void add(const uint32_t* words, int count) {
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const float2 x = unpack<Bf16>(words[i]);
      of_head[i % 2] = fmaf(x.x, x.x, fmaf(x.y, x.y, of_head[i % 2]));
    }
  }
};

// The norm is not applied to Q, but to the scale of its scores. The floor keeps an all-zero head finite when eps is 0.
__device__ inline float norm_factor(float own_squares, int channels, const Params& p) {
  const float sum = quad_sum(own_squares), mean = p.q_norm ? fmaf(sum, 1.0f / channels, p.q_eps) : 1;
  return rsqrtf(fmaxf(mean, cuda::std::numeric_limits<float>::min()));
}

// Rotates the A operand of one step of the rotary channels.
__device__ inline void rotate_operand(uint32_t* words, const float* cos_sin, int step) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 x = rotated<1>(unpack<Bf16>(words[i]), cos_sin, 8 * step + i / 2 * 4 + lane_id() % 4);
    words[i] = pack<Bf16>(x.x, x.y);
  }
}

template <int kRows>
class OnlineSoftmax {
  static_assert(kRows == 32 || kRows == 64, "a tile's mask is one or two words");

  struct Head : SoftmaxRow {
    float scale;
    float excess;  // of the largest logit of this thread's columns over the offset
  };

 public:
  using Scores = float[kRows / 2];
  using Weights = uint32_t[kRows / 4];  // an A operand for each 16 rows
  using Mask = std::conditional_t<kRows == 32, uint32_t, uint64_t>;

  __device__ void reset(float scale_log2) { heads_[0] = heads_[1] = {{kNoOffset, 0}, scale_log2, -kInfinity}; }

  __device__ void normalise(const Squares& squares, int channels, const Params& p) {
#pragma unroll
    for (int half = 0; half < 2; ++half) heads_[half].scale *= norm_factor(squares.of_head[half], channels, p);
  }

  // Sets x to the logits less their offsets, and returns the factors for the sums so far.
  __device__ float2 to_exponents(const Scores& scores, Mask valid, bool is_first, Scores& x) {
    // Try the offsets as they are. They move only for a first tile, a masked one, or a logit beyond the headroom.
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) x[i] = fmaf(scores[i], of(i).scale, -of(i).offset);
    const float one = fmaxf(heads_[0].excess, largest_of(x, 0)), other = fmaxf(heads_[1].excess, largest_of(x, 1));
    if (__any_sync(kWholeWarp, is_first || ~valid || fmaxf(one, other) > SoftmaxRow::kHeadroom)) [[unlikely]] {
      const float2 factors = mask_and_move(scores, valid, x);
      return is_first ? float2{1, 1} : factors;
    }
    heads_[0].excess = one, heads_[1].excess = other;
    return {1, 1};
  }

  // P = exp2(x), added to the row sums and rounded to bf16.
  __device__ void weigh(const Scores& exponents, Weights& weights) {
#pragma unroll
    for (int i = 0; i < kRows / 2; i += 2) weights[i / 2] = of(i).template weigh<Bf16>(exponents[i], exponents[i + 1]);
  }

  // Reduces a head's statistics over the quad that shares its row.
  __device__ Softmax finish(int half) const {
    const Head& head = heads_[half];
    return {head.offset, quad_sum(head.sum), head.offset + quad_max(head.excess)};
  }

 private:
  __device__ Head& of(int element) { return heads_[element / 2 % 2]; }

  __device__ static float largest_of(const Scores& x, int half) {
    const auto pair = [&](int i) { return fmaxf(x[4 * i + 2 * half], x[4 * i + 2 * half + 1]); };
    const auto four = [&](int i) { return fmaxf(fmaxf(pair(i), pair(i + 1)), fmaxf(pair(i + 2), pair(i + 3))); };
    if constexpr (kRows > 32) return fmaxf(four(0), four(4));
    return four(0);
  }

  // The slow path of `to_exponents`.
  __device__ float2 mask_and_move(const Scores& scores, Mask valid, Scores& x) {
    // Mask the rows that hold no key.
    valid >>= lane_id() % 4 * 2;
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
      x[i] = valid >> wgmma::column_of(i) & 1 ? scores[i] * of(i).scale : -kInfinity;
    }

    // Move each head's offset to its largest logit so far.
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Head& head = heads_[half];
      const float largest = quad_max(fmaxf(head.offset + head.excess, largest_of(x, half)));
      factors[half] = head.move_to(fmaxf(largest, kNoOffset));
      head.excess = largest - head.offset;
    }
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) x[i] -= of(i).offset;
    return {factors[0], factors[1]};
  }

  Head heads_[2];
};

// Multiplies the two rows of an accumulator.
template <int kCount>
__device__ void rescale(float (&sum)[kCount], float2 factors) {
  if (__all_sync(kWholeWarp, factors.x == 1 && factors.y == 1)) [[likely]]
    return;
#pragma unroll
  for (int i = 0; i < kCount; ++i) sum[i] *= i / 2 % 2 ? factors.y : factors.x;
}

}  // namespace attn::mla
