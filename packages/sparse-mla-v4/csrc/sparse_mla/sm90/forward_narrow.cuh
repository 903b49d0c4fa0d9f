// Sparse MLA, SM90, for items of up to 16 heads, which would leave most of a warpgroup MMA empty.
//
// Four warps do all the arithmetic with warp-level MMAs, and four more gather. An SM runs two such CTAs,
// which hide each other's waits. For S = Q K^T, a warp takes 16 of a tile's rows and half of each panel.
// The warps swap these parts through the stage's ninth panel, and each computes the whole softmax.
// For O += P V, a warp takes 128 channels.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "sparse_mla/common/gather.cuh"
#include "sparse_mla/common/softmax.cuh"
#include "sparse_mla/common/epilogue.cuh"
#include "attn/sm80/mma.cuh"

namespace attn::mla {

template <int kDim>
using NarrowRing = Ring<kDim, 3, 9, 128>;

template <int kDim>
class Narrow {
  static constexpr int kPanels = kDim / 64, kCount = 64;
  using Scores = OnlineSoftmax<kStageRows>::Scores;
  using Weights = OnlineSoftmax<kStageRows>::Weights;
  using Stage = Panel<kStageRows>[9];
  static_assert(kPanels <= 9 && 4 * 2 * kCount == kValueDim, "a stage holds a key, and four warps share the output");

 public:
  __device__ Narrow(const Params& params, NarrowRing<kDim>& ring)
      : p_(params), ring_(ring), warp_(uniform(threadIdx.x / 32)) {}

  __device__ void run() {
    for (uint32_t number = blockIdx.x, turn = 0; number < p_.items; number += gridDim.x, ++turn) {
      // Prologue: Q arrives through the ring, and moves to registers.
      const Item item = p_.item(number);
      const int head = item.first_head + lane_id() / 4;
      const float2 sinks{sink_of_item(p_, head), sink_of_item(p_, head + 8)};
      take_query(wait_stage(), ring_.rotations(turn));
      release_stage();
#pragma unroll
      for (float& x : sum_) x = 0;

      // Mainloop.
      for (bool is_first = true, is_last = false; !is_last; is_first = false) {
        Stage& stage = wait_stage();
        const TileInfo info = ring_.infos[next_.index()];
        add_tile(stage, info.valid, is_first);
        is_last = __any_sync(kWholeWarp, info.is_last);
        release_stage();
      }
      epilogue(item, sinks, ring_.rotations(turn));
    }
  }

 private:
  __device__ Stage& wait_stage() {
    ring_.filled[next_.index()].wait(next_.parity());
    return ring_.steps[next_.index()];
  }

  __device__ void release_stage() {
    ring_.free[next_.index()].arrive();
    next_.advance();
  }

  // Which half of each panel the warp multiplies.
  __device__ uint32_t side() const { return warp_ % 2; }

  __device__ void take_query(Stage& stage, const Rotations& rotations) {
    // Load the warp's half of each panel as A operands.
#pragma unroll
    for (int i = 0; i < 2 * kPanels; ++i)
      stage[i / 2].load(operand_row(), operand_chunk(2 * side() + i % 2), q_ + 4 * i);
    softmax_.reset(p_.scale_log2);
    if (!uniform(rotations.has_q)) return;

    // The fused q step: the norm goes into the softmax's scale, and the rotary channels turn in registers.
    Squares squares;
#pragma unroll 8
    for (int step = 0; step < 4 * kPanels; ++step) {
      uint32_t words[4];
      stage[step / 4].load(operand_row(), operand_chunk(step % 4), words);
      squares.add(words, 4);
    }
    softmax_.normalise(squares, kDim, p_);
#pragma unroll
    for (int i = 0; i < 2; ++i) rotate_operand(q_ + 8 * (kPanels - 1) + 4 * i, rotations.q, 2 * side() + i);
  }

  __device__ void score(Stage& stage, Scores& scores) const {
    // The warp's part of S = Q K^T: 16 keys, over half of the channels.
    const uint32_t row = warp_ / 2 * 16 + lane_id() % 8, chunk = 4 * side() + lane_id() / 8;
    float parts[2][2][4] = {};  // by eight rows, and by step, so that four MMAs are under way
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
#pragma unroll
      for (int eight = 0; eight < 2; ++eight) {
        uint32_t keys[4];
        stage[panel].load(row + 8 * eight, chunk, keys);
#pragma unroll
        for (int step = 0; step < 2; ++step)
          sm80::mma<Bf16>(parts[eight][step], q_ + 8 * panel + 4 * step, keys[2 * step], keys[2 * step + 1]);
      }
    }
    // At 576 channels the panel holds keys, but a warp overwrites only those that it alone has read.
    const auto place = [&](uint32_t row, uint32_t chunk) {
      return reinterpret_cast<float4*>(stage[8].chunk(row, chunk));
    };
    __syncwarp();
#pragma unroll
    for (int eight = 0; eight < 2; ++eight) {
      const auto& [a, b] = parts[eight];
      *place(row + 8 * eight, chunk) = {a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]};
    }

    // Each warp adds up the halves, and so has the scores of the whole tile.
    sync<NamedBarrier::kScore>();
#pragma unroll
    for (int eight = 0; eight < kStageRows / 8; ++eight) {
      const float4 a = *place(8 * eight + row % 8, chunk % 4), b = *place(8 * eight + row % 8, chunk % 4 + 4);
      float* x = scores + 4 * eight;
      x[0] = a.x + b.x, x[1] = a.y + b.y, x[2] = a.z + b.z, x[3] = a.w + b.w;
    }
  }

  __device__ void add_tile(Stage& stage, uint32_t valid, bool is_first) {
    Scores scores, exponents;
    Weights weights;

    // S = Q K^T, and the softmax.
    score(stage, scores);
    rescale(sum_, softmax_.to_exponents(scores, valid, is_first, exponents));
    softmax_.weigh(exponents, weights);

    // O += P V.
#pragma unroll
    for (int step = 0; step < 2; ++step) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        uint32_t values[4];
        stage[2 * warp_ + i / 4].template load<cute::SM75_U16x8_LDSM_T>(16 * step + operand_row(), operand_chunk(i % 4),
                                                                        values);
#pragma unroll
        for (int half = 0; half < 2; ++half)
          sm80::mma<Bf16>(sum_ + 8 * i + 4 * half, weights + 4 * step, values[2 * half], values[2 * half + 1]);
      }
    }
  }

  __device__ void epilogue(const Item& item, float2 sinks, const Rotations& rotations) {
    // Normalise, with the sinks, and store the statistics and the output.
    const Softmax one = softmax_.finish(0), other = softmax_.finish(1);
    rescale(sum_, {one.multiplier(sinks.x), other.multiplier(sinks.y)});
    if (warp_ < 2 && lane_id() % 4 == 0) {
      store_statistics(p_, item, item.first_head + 8 * warp_ + lane_id() / 4, (warp_ ? other : one).statistics());
    }
    Epilogue<kCount>{p_, item, item.first_head, int(128 * warp_), sum_}.all(rotations);

    // Tell a waiting kernel, once all four warps have stored.
    if (p_.signals.o_ready) {
      sync<NamedBarrier::kScore>();
      if (threadIdx.x == 0) announce(p_, item);
    }
  }

  const Params& p_;
  NarrowRing<kDim>& ring_;
  uint32_t warp_;
  Cursor<NarrowRing<kDim>::kStages> next_;
  uint32_t q_[8 * kPanels];
  float sum_[kCount];
  OnlineSoftmax<kStageRows> softmax_;
};

template <int kDim>
__global__ void __launch_bounds__(256, 2) sparse_mla_narrow(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& ring = *reinterpret_cast<NarrowRing<kDim>*>(memory);
  ring.init();
  start(p);
  if (uniform(threadIdx.x / 128) == 0) {
    cutlass::arch::warpgroup_reg_alloc<200>();
    Narrow<kDim>(p, ring).run();
  } else {
    cutlass::arch::warpgroup_reg_dealloc<56>();
    gather(p, ring);
  }
}

template <int kDim>
void launch_narrow(const Target& target, int blocks, const Params& params) {
  constexpr int kHalfSm = 113 * 1024;  // of 228 KiB, where each CTA costs 1 KiB more
  static_assert(sizeof(NarrowRing<kDim>) <= kHalfSm);
  // CTAs that start early would pair up on the first SMs to be free, and leave the others empty.
  int multiprocessors;
  check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, target.device), "counting SMs");
  const int bytes = blocks <= multiprocessors ? kHalfSm + 1024 : kHalfSm;
  launch<sparse_mla_narrow<kDim>, 256, kHalfSm + 1024, Start::kEarly>(target, blocks, params, bytes);
}

}  // namespace attn::mla
