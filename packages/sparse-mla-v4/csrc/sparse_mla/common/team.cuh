// The arithmetic of 16 heads, by a team of four warps with warp-level MMAs.
//
// For S = Q K^T, a warp takes half of each panel, and 16 of a tile's rows. The warps swap these parts
// through a panel of shared memory, and each computes the whole softmax. For O += P V, they share out the channels.
#pragma once

#include "attn/sm80/mma.cuh"
#include "epilogue.cuh"
#include "softmax.cuh"

namespace attn::mla {

// A warp's half of each panel of 16 heads, as two A operands.
template <int kDim>
struct HalfQuery {
  static constexpr int kPanels = kDim / 64;

  uint32_t words[8 * kPanels];

  __device__ static uint32_t side() { return fresh_thread() / 32 % 2; }

  __device__ void rotate(const float* cos_sin) {
#pragma unroll
    for (int i = 0; i < 2; ++i) rotate_operand(words + 8 * (kPanels - 1) + 4 * i, cos_sin, 2 * side() + i);
  }

  // Its products with 16 or 32 rows. Four MMAs are under way: for each eight rows, and with 16 rows for each step.
  template <int kEights>
  __device__ void multiply(Panel<kStageRows>* stage, uint32_t first_row, float (&sums)[4][4]) const {
    const uint32_t thread = fresh_thread();
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
#pragma unroll
      for (int eight = 0; eight < kEights; ++eight) {
        uint32_t keys[4];
        stage[panel].load(first_row + thread % 8, thread % 64 / 8, keys, eight);
#pragma unroll
        for (int step = 0; step < 2; ++step)
          sm80::mma<Bf16>(sums[(eight + kEights * step) % 4], words + 8 * panel + 4 * step, keys[2 * step],
                          keys[2 * step + 1]);
      }
    }
  }
};

// O += P V for a warp's 128 channels, and some blocks of 16 heads. `weights_of(block, step)` gives an A operand.
template <int kBlocks>
__device__ void add_values(Panel<kStageRows>* stage, float (&sums)[kBlocks][64], auto weights_of) {
  const uint32_t thread = fresh_thread(), lane = thread % 32;
  stage += thread / 32 * 2;
#pragma unroll
  for (int step = 0; step < 2; ++step) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      uint32_t values[4];
      stage[i / 4].template load<cute::SM75_U16x8_LDSM_T>(operand_row(lane), operand_chunk(i % 4, lane), values,
                                                          2 * step);
#pragma unroll
      for (int j = 0; j < 2 * kBlocks; ++j) {
        sm80::mma<Bf16>(sums[j / 2] + 8 * i + j % 2 * 4, weights_of(j / 2, step), values[j % 2 * 2],
                        values[j % 2 * 2 + 1]);
      }
    }
  }
}

template <int kDim>
class Team {
  using Scores = OnlineSoftmax<kStageRows>::Scores;

 public:
  using Weights = OnlineSoftmax<kStageRows>::Weights;

  HalfQuery<kDim> q;

  __device__ explicit Team(const Params& params) : p_(params) {}

  __device__ void start_softmax() { softmax_.reset(p_.scale_log2); }

  // The fused q step: the norm goes into the softmax's scale, and the rotary channels turn in registers.
  __device__ void finish_query(const Squares& squares, const float* cos_sin) {
    softmax_.normalise(squares, kDim, p_);
    q.rotate(cos_sin);
  }

  __device__ void clear() {
#pragma unroll
    for (float& x : sum_[0]) x = 0;
  }

  // The warp's part of S = Q K^T. `parts` may be the stage's ninth panel.
  __device__ void score(Panel<kStageRows>* stage, Panel<kStageRows>& parts) const {
    const uint32_t thread = fresh_thread(), first_row = thread / 64 * 16;
    float sums[4][4] = {};
    q.template multiply<2>(stage, first_row, sums);
    // If the panel holds keys, a warp overwrites only those that it alone has read.
    __syncwarp();
#pragma unroll
    for (int eight = 0; eight < 2; ++eight) {
      const float *x = sums[eight], *y = sums[eight + 2];
      part(parts, first_row + thread % 8, thread % 64 / 8, eight) = {x[0] + y[0], x[1] + y[1], x[2] + y[2],
                                                                     x[3] + y[3]};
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
    rescale(sum_[0], softmax_.to_exponents(scores, valid, is_first, exponents));
    softmax_.weigh(exponents, weights);
  }

  __device__ void add(Panel<kStageRows>* stage, const Weights& weights) {
    add_values(stage, sum_, [&](int, int step) { return weights + 4 * step; });
  }

  // Those of the thread's two heads.
  __device__ float2 sinks(int first_head) const {
    const int head = first_head + fresh_thread() % 32 / 4;
    return {sink_of_item(p_, head), sink_of_item(p_, head + 8)};
  }

  // Divides the sums by their total, and stores the statistics.
  __device__ void finish(const Item& item, int first_head, float2 sinks) {
    const Softmax one = softmax_.finish(0), other = softmax_.finish(1);
    rescale(sum_[0], {one.multiplier(sinks.x), other.multiplier(sinks.y)});
    const uint32_t thread = fresh_thread(), warp = thread / 32;
    if (warp < 2 && thread % 4 == 0) {
      store_statistics(p_, item, first_head + 8 * warp + thread % 32 / 4, (warp ? other : one).statistics());
    }
  }

  __device__ void store(const Item& item, int first_head, const auto& rotations) {
    Epilogue<64>{p_, item, first_head, int(fresh_thread() / 32 * 128), sum_[0]}.all(rotations);
  }

 private:
  __device__ static float4& part(Panel<kStageRows>& parts, uint32_t row, uint32_t chunk, int eights) {
    return *reinterpret_cast<float4*>(parts.chunk(row, chunk) + 64 * eights);
  }

  const Params& p_;
  float sum_[1][64];
  OnlineSoftmax<kStageRows> softmax_;
};

}  // namespace attn::mla
