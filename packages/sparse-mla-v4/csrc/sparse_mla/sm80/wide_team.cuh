// The arithmetic of 32 heads, by a team of four warps. It reads each value from shared memory only once.
//
//   S = Q K^T   A pair of warps has 16 heads, and each of the two half of each panel.
//   Softmax     They swap parts, and each takes eight of the heads: one for each quad.
//   O += P V    They share their weights with the team. A warp has all 32 heads, and 128 channels.
#pragma once

#include "sparse_mla/common/team.cuh"

namespace attn::mla {

// For `barrier`, which 32 times kWarps threads use.
template <int kWarps>
__device__ void meet(uint32_t barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(32 * kWarps) : "memory");
}

// The warps with the same 16 heads of Q.
template <int kWarps>
__device__ void meet_on_query() {
  meet<kWarps>(1 + attn::fresh_thread() / 32 / kWarps);
}

template <int kDim>
class WideTeam {
  static constexpr uint32_t kFirstBarrier = 6;

 public:
  struct Exchange {
    float4 parts[2][128];
    alignas(16) uint32_t weights[4][128];  // 8 x 8 matrices, by eight rows and by warp
    alignas(16) float factors[2][8][4];    // for the sums so far, and for the finished ones; by quad and warp
  };

  // A warp's own eight heads come first in it.
  HalfQuery<kDim> q;

  __device__ explicit WideTeam(const Params& params) : p_(params) {}

  __device__ void start_softmax() { row_.reset(), scale_ = p_.scale_log2, largest_ = -kInfinity; }

  __device__ void finish_query(const Squares& squares, const float* cos_sin) {
    scale_ *= norm_factor(squares.of_head[0], kDim, p_);
    q.rotate(cos_sin);
  }

  __device__ void clear() {
#pragma unroll
    for (int i = 0; i < 128; ++i) sums_[i / 64][i % 64] = 0;
  }

  // Leaves the weights of the warp's heads in `shared`.
  __device__ void weigh(Panel<kStageRows>* stage, Exchange& shared, uint32_t valid, bool is_first) {
    // The logits.
    float sums[4][4] = {}, x[8];
    q.template multiply<4>(stage, 0, sums);
    const uint32_t thread = fresh_thread();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      shared.parts[i][thread ^ 32] = {sums[2 * i][2], sums[2 * i][3], sums[2 * i + 1][2], sums[2 * i + 1][3]};
    }
    meet_on_query<2>();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float4 others = shared.parts[i][thread];
#pragma unroll
      for (int j = 0; j < 4; ++j) x[4 * i + j] = (sums[2 * i + j / 2][j % 2] + (&others.x)[j]) * scale_;
    }
    if (all_agree(~valid)) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < 8; ++i) x[i] = valid >> (thread % 4 * 2 + i / 2 * 8 + i % 2) & 1 ? x[i] : -kInfinity;
    }

    // The weights.
    const auto four = [&](int i) { return fmaxf(fmaxf(x[i], x[i + 1]), fmaxf(x[i + 2], x[i + 3])); };
    largest_ = fmaxf(fmaxf(largest_, four(0)), four(4));
    float factor = 1;
    if (__any_sync(kWholeWarp, row_.is_outgrown_by(largest_))) [[unlikely]] {
      factor = row_.move_to(fmaxf(quad_max(largest_), kNoOffset));
    }
    if (thread % 4 == 0) shared.factors[0][thread % 32 / 4][thread / 32] = is_first ? 1 : factor;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      shared.weights[i][thread] = row_.weigh<Bf16>(x[2 * i] - row_.offset, x[2 * i + 1] - row_.offset);
    }
  }

  __device__ void add(Panel<kStageRows>* stage, Exchange& shared) {
    apply(shared.factors[0]);
    const uint32_t lane = fresh_thread() % 32;
    uint32_t weights[2][2][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t* row = shared.weights[i / 2 * 2 + lane / 16] + i % 2 * 64 + lane % 16 * 4;
      uint32_t* words = weights[i / 2][i % 2];
      cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(row), words[0], words[1], words[2],
                                    words[3]);
    }
    add_values(stage, sums_, [&](int block, int step) { return weights[step][block]; });
  }

  // Divides the sums by their total, and stores the statistics.
  __device__ void finish(const Item& item, int first_head, Exchange& shared) {
    const float sink = sink_of_item(p_, first_head + fresh_thread() / 4);
    const Softmax softmax{row_.offset, quad_sum(row_.sum), quad_max(largest_)};
    const uint32_t thread = fresh_thread();
    if (thread % 4 == 0) {
      shared.factors[1][thread % 32 / 4][thread / 32] = softmax.multiplier(sink);
      store_statistics(p_, item, first_head + thread / 4, softmax.statistics());
    }
    apply(shared.factors[1]);
  }

  __device__ void store(const Item& item, int first_head, const auto& rotations) {
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      Epilogue<64>{p_, item, first_head + 16 * block, int(fresh_thread() / 32 * 128), sums_[block]}.all(rotations);
    }
  }

 private:
  // Once all four warps have written theirs.
  __device__ void apply(const float (&factors)[8][4]) {
    meet<4>(kFirstBarrier + attn::fresh_thread() / 128);
    const float4 all = reinterpret_cast<const float4&>(factors[fresh_thread() % 32 / 4]);
    if (all_agree(all.x == 1 & all.y == 1 & all.z == 1 & all.w == 1)) [[likely]]
      return;
#pragma unroll
    for (int i = 0; i < 128; ++i) sums_[i / 64][i % 64] *= (&all.x)[i / 64 * 2 + i / 2 % 2];
  }

  const Params& p_;
  float sums_[2][64];
  SoftmaxRow row_;
  float scale_, largest_;  // the latter of this thread's columns
};

}  // namespace attn::mla
