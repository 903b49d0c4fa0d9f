// The arithmetic of 16 heads, by a team of two or four warps with warp-level MMAs.
//
// For S = Q K^T, a warp takes half of each panel, and all of a tile's rows or 16 of them. The warps swap these parts
// through a panel of shared memory, and each computes the whole softmax. For O += P V, they share out the channels.
#pragma once

#include "attn/sm80/mma.cuh"
#include "epilogue.cuh"
#include "softmax.cuh"

namespace attn::mla {

template <int kDim, int kWarps>
class Team {
  static constexpr int kPanels = kDim / 64, kCount = kValueDim / 2 / kWarps, kEights = 8 / kWarps;
  using Scores = OnlineSoftmax<kStageRows>::Scores;

 public:
  using Weights = OnlineSoftmax<kStageRows>::Weights;

  // The warp's half of each panel, as two A operands.
  uint32_t q[8 * kPanels];

  __device__ explicit Team(const Params& params) : p_(params) {}

  __device__ static uint32_t side() { return fresh_thread() / 32 % 2; }

  __device__ void start_softmax() { softmax_.reset(p_.scale_log2); }

  // The fused q step: the norm goes into the softmax's scale, and the rotary channels turn in registers.
  __device__ void finish_query(const Squares& squares, const float* cos_sin) {
    softmax_.normalise(squares, kDim, p_);
#pragma unroll
    for (int i = 0; i < 2; ++i) rotate_operand(q + 8 * (kPanels - 1) + 4 * i, cos_sin, 2 * side() + i);
  }

  __device__ void clear() {
#pragma unroll
    for (float& x : sum_) x = 0;
  }

  // The warp's part of S = Q K^T. `parts` may be the stage's ninth panel.
  __device__ void score(Panel<kStageRows>* stage, Panel<kStageRows>& parts) const {
    // Four MMAs are under way: for each eight rows, and with few of those for each step.
    const uint32_t thread = fresh_thread(), row = thread / 32 % kWarps / 2 * 16 + thread % 8, chunk = thread % 64 / 8;
    float sums[4][4] = {};
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
#pragma unroll
      for (int eight = 0; eight < kEights; ++eight) {
        uint32_t keys[4];
        stage[panel].load(row, chunk, keys, eight);
#pragma unroll
        for (int step = 0; step < 2; ++step)
          sm80::mma<Bf16>(sums[(eight + kEights * step) % 4], q + 8 * panel + 4 * step, keys[2 * step],
                          keys[2 * step + 1]);
      }
    }
    // If the panel holds keys, a warp overwrites only those that it alone has read.
    __syncwarp();
#pragma unroll
    for (int eight = 0; eight < kEights; ++eight) {
      float* x = sums[eight];
#pragma unroll
      for (int i = 0; i < 4 * (kEights < 4); ++i) x[i] += sums[(eight + 2) % 4][i];
      part(parts, row, chunk, eight) = {x[0], x[1], x[2], x[3]};
    }
  }

  // Once the team has met: each warp adds up the halves, and takes the softmax of the whole tile.
  __device__ void weigh(Panel<kStageRows>& parts, uint32_t valid, bool is_first, Weights& weights) {
    const uint32_t lane = fresh_thread() % 32;
    Scores scores, exponents;
#pragma unroll
    for (int eight = 0; eight < kStageRows / 8; ++eight) {
      const float4 a = part(parts, lane % 8, lane / 8, eight), b = part(parts, lane % 8, lane / 8 + 4, eight);
      float* x = scores + 4 * eight;
      x[0] = a.x + b.x, x[1] = a.y + b.y, x[2] = a.z + b.z, x[3] = a.w + b.w;
    }
    rescale(sum_, softmax_.to_exponents(scores, valid, is_first, exponents));
    softmax_.weigh(exponents, weights);
  }

  // O += P V.
  __device__ void add(Panel<kStageRows>* stage, const Weights& weights) {
    const uint32_t thread = fresh_thread(), lane = thread % 32;
    stage += thread / 32 % kWarps * (kCount / 32);
#pragma unroll
    for (int step = 0; step < 2; ++step) {
#pragma unroll
      for (int i = 0; i < kCount / 8; ++i) {
        uint32_t values[4];
        stage[i / 4].template load<cute::SM75_U16x8_LDSM_T>(operand_row(lane), operand_chunk(i % 4, lane), values,
                                                            2 * step);
#pragma unroll
        for (int half = 0; half < 2; ++half)
          sm80::mma<Bf16>(sum_ + 8 * i + 4 * half, weights + 4 * step, values[2 * half], values[2 * half + 1]);
      }
    }
  }

  // Those of the thread's two heads.
  __device__ float2 sinks(int first_head) const {
    const int head = first_head + fresh_thread() % 32 / 4;
    return {sink_of_item(p_, head), sink_of_item(p_, head + 8)};
  }

  // Normalises, and stores the statistics and the output.
  __device__ void store(const Item& item, int first_head, float2 sinks, const auto& rotations) {
    const Softmax one = softmax_.finish(0), other = softmax_.finish(1);
    rescale(sum_, {one.multiplier(sinks.x), other.multiplier(sinks.y)});
    const uint32_t thread = fresh_thread(), warp = thread / 32 % kWarps;
    if (warp < 2 && thread % 4 == 0) {
      store_statistics(p_, item, first_head + 8 * warp + thread % 32 / 4, (warp ? other : one).statistics());
    }
    Epilogue<kCount>{p_, item, first_head, int(2 * kCount * warp), sum_}.all(rotations);
  }

 private:
  __device__ static float4& part(Panel<kStageRows>& parts, uint32_t row, uint32_t chunk, int eights) {
    return *reinterpret_cast<float4*>(parts.chunk(row, chunk) + 64 * eights);
  }

  const Params& p_;
  float sum_[kCount];
  OnlineSoftmax<kStageRows> softmax_;
};

}  // namespace attn::mla
