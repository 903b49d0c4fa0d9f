// Sparse MLA, SM90, for items of up to 16 heads, which would leave most of a warpgroup MMA empty.
//
// One team of four warps does all the arithmetic, and four more warps gather. An SM runs two such CTAs,
// which hide each other's waits.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "sparse_mla/common/gather.cuh"
#include "sparse_mla/common/team.cuh"

namespace attn::mla {

template <int kDim>
using NarrowRing = Ring<kDim, 3, 9, 128>;

template <int kDim>
class Narrow {
  static constexpr int kPanels = kDim / 64;
  using Stage = Panel<kStageRows>[9];
  static_assert(kPanels <= 9, "a stage holds a key");

 public:
  __device__ Narrow(const Params& params, NarrowRing<kDim>& ring) : p_(params), ring_(ring), team_(params) {}

  __device__ void run() {
    for (uint32_t number = blockIdx.x, turn = 0; number < p_.items; number += gridDim.x, ++turn) {
      // Prologue: Q arrives through the ring, and moves to registers.
      const Item item = p_.item(number);
      const float2 sinks = team_.sinks(item.first_head);
      take_query(wait_stage(), ring_.rotations(turn));
      release_stage();
      team_.clear();

      // Mainloop.
      for (bool is_first = true, is_last = false; !is_last; is_first = false) {
        Stage& stage = wait_stage();
        const TileInfo info = ring_.infos[next_.index()];
        typename Team<kDim>::Weights weights;
        team_.score(stage, stage[8]);
        sync<NamedBarrier::kScore>();
        team_.weigh(stage[8], info.valid, is_first, weights);
        team_.add(stage, weights);
        is_last = __any_sync(kWholeWarp, info.is_last);
        release_stage();
      }

      // Epilogue. A waiting kernel is told once all four warps have stored.
      team_.finish(item, item.first_head, sinks);
      team_.store(item, item.first_head, ring_.rotations(turn));
      if (p_.signals.o_ready) {
        sync<NamedBarrier::kScore>();
        if (threadIdx.x == 0) announce(p_, item);
      }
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

  __device__ void take_query(Stage& stage, const Rotations& rotations) {
#pragma unroll
    for (int i = 0; i < 2 * kPanels; ++i)
      stage[i / 2].load(operand_row(), operand_chunk(2 * team_.q.side() + i % 2), team_.q.words + 4 * i);
    team_.start_softmax();
    if (!uniform(rotations.has_q)) return;

    Squares squares;
#pragma unroll 8
    for (int step = 0; step < 4 * kPanels; ++step) {
      uint32_t words[4];
      stage[step / 4].load(operand_row(), operand_chunk(step % 4), words);
      squares.add(words, 4);
    }
    team_.finish_query(squares, rotations.q);
  }

  const Params& p_;
  NarrowRing<kDim>& ring_;
  Cursor<NarrowRing<kDim>::kStages> next_;
  Team<kDim> team_;
};

template <int kDim, class... Formats>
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
    gather<Formats...>(p, ring);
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
  with_family<kDim>(params.formats, [&]<class... Formats>() {
    launch<sparse_mla_narrow<kDim, Formats...>, 256, kHalfSm + 1024, Start::kEarly>(target, blocks, params, bytes);
  });
}

}  // namespace attn::mla
