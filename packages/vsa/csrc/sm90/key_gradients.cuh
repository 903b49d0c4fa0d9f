// The gradients of k and v, SM90. A persistent CTA takes one task at a time: a key tile, which stays put
// while the query tiles that list it stream past in ascending order. Two math warpgroups take those in
// turn and add their sums at the end, so the bits do not depend on timing.
//
//   Warps  Role    Regs  Work
//   0-7    math     240  S' = K Q^T, dP' = V dO^T, dV += P' dO, dS' = P' (dP' - delta), dK += dS' Q
//   8      loader    24  takes tasks, walks their readers, and issues TMA
//
//   Barrier         Signalled by       Awaited by     Arrivals   Meaning
//   keys_loaded[i]  loader             math           1 + bytes  buffer i holds a task, its K and its V
//   keys_free[i]    math               loader         256        the task is done
//   loaded[n]       loader             one warpgroup  1 + bytes  step n has its Q, dO and statistics
//   free[s]         one warpgroup      loader         128        stage s has been read
//
// A task ends with an empty step for each warpgroup, through whose stage it hands the other one a sum.
// Shared memory at D = 128: 2 key buffers and 5 stages of 32 KiB each.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "key_loader.cuh"
#include "key_math.cuh"

namespace attn::vsa {

inline constexpr int kKeyGradientThreads = 3 * 128;

template <class T, int kHeadDim>
__global__ void __launch_bounds__(kKeyGradientThreads, 1)
    block_sparse_key_gradients(const __grid_constant__ KeyGradientParams p) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<KeyMemory<kHeadDim>*>(memory);
  const int warp = uniform(threadIdx.x / 32);

  shared.init();
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  __syncthreads();

  if (warp < 8) {
    cutlass::arch::warpgroup_reg_alloc<240>();
    KeyMath<T, kHeadDim>(p, shared, warp / 4).run();
  } else {
    cutlass::arch::warpgroup_reg_dealloc<24>();
    if (warp == 8) KeyLoader<kHeadDim>(p, shared).run();
  }
}

template <class T, int kHeadDim>
void launch_key_gradients(const Target& target, int blocks, const KeyGradientParams& params) {
  static_assert(sizeof(KeyMemory<kHeadDim>) <= 227 * 1024, "a Hopper block has 227 KiB of shared memory");
  launch<block_sparse_key_gradients<T, kHeadDim>, kKeyGradientThreads, sizeof(KeyMemory<kHeadDim>)>(target, blocks,
                                                                                                  params);
}

}  // namespace attn::vsa
