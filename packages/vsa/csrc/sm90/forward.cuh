// Block-sparse attention forward, SM90. A persistent CTA computes three neighbouring 64-row query
// tiles of one head at a time, its members. The kernel is bound by L2 traffic, so it loads a key tile
// once for all members that list it, and only its valid rows. An empty list yields out = 0, lse = -inf.
//
//   Warps  Role      Regs  Work
//   0-11   math       160  a member per warpgroup, Q in registers: S = Q K^T, softmax, O += P V, store
//   12     planner     32  merges the members' lists into batches of loads
//   13     K loader    32  one thread issues TMA for the Q and K tiles
//   14     V loader    32  one thread issues TMA for the V tiles
//
//   Barrier          Signalled by   Awaited by     Arrivals   Meaning
//   batch_ready[i]   planner        loaders, math  32         batch i is written
//   batch_free[i]    loaders, math  planner        2 + 384    all are done with batch i
//   loaded[K|V][n]   loader         its members    1 + bytes  load n of the sequence has arrived
//   free[K|V][s]     its members    loader         384        stage s has been read; the loader arrives
//                                                             for the members that do not take it
//
// Shared memory at D = 128: 7 K and 6 V stages of 16 KiB, and 15 KiB for the plan.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "math.cuh"
#include "planner.cuh"

#include <cute/arch/cluster_sm90.hpp>

namespace attn::vsa {

inline constexpr int kThreads = (kMembers + 1) * 128;

template <int kHeadDim>
struct Shared {
  Tile<kHeadDim> k[kStages<kKeys>], v[kStages<kValues>];  // first: the swizzle needs 1024-byte alignment
  Pipeline pipeline;
  Planner::State planner;
};

template <class T, int kHeadDim>
__global__ void __launch_bounds__(kThreads, 1) block_sparse_forward(const __grid_constant__ ForwardParams p) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<kHeadDim>*>(memory);
  const int warp = uniform(threadIdx.x / 32);

  if (warp == 15 && lane_id() < 3) {
    cute::prefetch_tma_descriptor(lane_id() == 0 ? &p.q : &(lane_id() == 1 ? p.k : p.v)[kSizeClasses - 1]);
  }
  shared.pipeline.init();
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  __syncthreads();

  if (warp < 4 * kMembers) {
    cutlass::arch::warpgroup_reg_alloc<160>();
    Math<T, kHeadDim>(p, shared.pipeline, shared.k, shared.v, warp / 4).run();
  } else {
    cutlass::arch::warpgroup_reg_dealloc<32>();
    if (warp == 12) {
      Planner(p, shared.pipeline, shared.planner).run();
    } else if (warp == 13 && cute::elect_one_sync()) {
      Loader<kKeys, kHeadDim>(p, shared.pipeline, shared.k).run();
    } else if (warp == 14 && cute::elect_one_sync()) {
      Loader<kValues, kHeadDim>(p, shared.pipeline, shared.v).run();
    }
  }
}

template <class T, int kHeadDim>
void launch_forward(const Target& target, int blocks, const ForwardParams& params) {
  static_assert(sizeof(Shared<kHeadDim>) <= 227 * 1024, "a Hopper block has 227 KiB of shared memory");
  launch<block_sparse_forward<T, kHeadDim>, kThreads, sizeof(Shared<kHeadDim>)>(target, blocks, params);
}

}  // namespace attn::vsa
