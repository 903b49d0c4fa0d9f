// Sparse MLA, SM100 and SM103. A persistent CTA takes items in a fixed order: 64 heads of one query, against its
// selected rows or a split of them, 64 rows a step. For 128 heads two CTAs form a pair, and each gathers half of
// the channels.
//
// Q, the scores and the sums stay in tensor memory. 64 heads would fill half of the tensor core, so each half of the
// lanes takes other channels: in S = Q K^T as a part of the sum, and in O += P V as its own output.
//
//   Warps  Role      Regs  Work
//   0-3    score      192  Q to tensor memory; softmax; P to shared memory; rarely, rescales the sums
//   4-7    output     176  the write-out, while the next item starts
//   8-11   gather      88  as on Hopper: waits for ready flags, copies rows, widens FP8 rows in place
//   12     products    56  one thread issues tcgen05.mma; the warp owns tensor memory
//
//   Barrier         Signalled by     Awaited by     Meaning
//   q_ready         score            products       Q is in tensor memory, so its steps are free
//   peer_filled[i]  the second CTA   products       it has its side of a step
//   scores_ready    commit           score          S is there
//   scores_read     score of both    products       and has been loaded
//   weights_ready   score of both    products       P is there, and the sums are rescaled
//   weights_used    commit           score          the product with P is complete
//   ended[i]        score            output         an item's multipliers and statistics are there
//   sums_ready      commit           output         and so are its sums
//   sums_read       output of both   products       they have been loaded
//
// Tensor core:  S(j+1)  P V(j)  S(j+2)  P V(j+1)
// Score warps:          P(j+1)          P(j+2)
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "../common/gather.cuh"
#include "output.cuh"
#include "products.cuh"
#include "score.cuh"

#include <cute/arch/cluster_sm90.hpp>

namespace attn::mla {

inline constexpr int kThreads = 512, kProductWarp = 12;

template <int kCtas>
__device__ void meet_all() {
  tcgen05::before_barrier();
  __syncthreads();
  if (kCtas > 1) cute::cluster_sync();
  tcgen05::after_barrier();
}

template <int kDim, int kCtas>
__global__ void __launch_bounds__(kThreads, 1) sparse_mla_sm100(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Memory<kDim, kCtas>*>(memory);
  const uint32_t warp = uniform(threadIdx.x / 32), role = warp / 4;
  shared.init();
  // Both CTAs of a pair must be running when they allocate.
  if (kCtas > 1) cute::cluster_sync();
  if (warp == kProductWarp) tcgen05::allocate<kColumns, kCtas>(shared.tensor_memory);
  meet_all<kCtas>();
  start(p);

  if (role == 0) {
    cutlass::arch::warpgroup_reg_alloc<192>();
    Score(p, shared).run();
  } else if (role == 1) {
    cutlass::arch::warpgroup_reg_alloc<176>();
    write_results(p, shared);
  } else if (role == 2) {
    cutlass::arch::warpgroup_reg_dealloc<88>();
    Gather(p, shared.ring).run();
  } else {
    cutlass::arch::warpgroup_reg_dealloc<56>();
    if (warp == kProductWarp && cute::elect_one_sync()) Products(p, shared).run();
  }

  __syncwarp();
  meet_all<kCtas>();
  if (warp == kProductWarp) tcgen05::free<kColumns, kCtas>(shared.tensor_memory);
}

template <int kDim>
void launch_attention(const Target& target, int blocks, const Params& params) {
  const auto run = [&]<int kCtas>() {
    constexpr int kBytes = sizeof(Memory<kDim, kCtas>);
    static_assert(kBytes <= 227 * 1024, "a block has 227 KiB of shared memory");
    launch<sparse_mla_sm100<kDim, kCtas>, kThreads, kBytes, Start::kEarly, kCtas>(target, blocks, params);
  };
  params.group_heads > kGroupHeads ? run.template operator()<2>() : run.template operator()<1>();
}

}  // namespace attn::mla
