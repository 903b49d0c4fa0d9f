// The frame of the three attention kernels for SM100 and SM103. A persistent CTA takes one 64-row tile at a time and
// keeps it in tensor memory, while the tiles that it is paired with stream past, 128 rows a step. A product of 64 rows
// would use half of the tensor core, so each half of the lanes works on its own 64 of those rows, and the halves'
// sums are merged at the end. No sum's order depends on timing.
//
//   Warps       Role      Work
//   4 a group   math      a thread has one row of one half: it turns scores into factors, and writes the results
//   next        products  one thread issues tcgen05.mma; the warp owns tensor memory
//   last        loader    takes items, walks their lists, posts messages and issues TMA
//
//   Barrier             Signalled by   Awaited by      Arrivals     Meaning
//   posted[m]           loader         math, products  32 + bytes   message m, and a step's statistics, are there
//   read[m]             math, products loader          threads + 1  message m is no longer needed
//   loaded[s]           loader         products        1 + bytes    stage s holds an operand of a step
//   free[s]             commit         loader          1            its last product is complete
//   resident_ready      math           products        threads      the tile is in place, and the last sums are read
//   scores_ready        commit         math            1            S is there, and all earlier products are complete
//   weights_ready       math           products        threads      S is read, and P has taken its place
//   grad_weights_ready  commit         math            1            dP is there
//   grad_scores_ready   math           products        threads      dS has taken its place
//   sums_ready          commit         math            1            the item's products are complete
//
// A product may overwrite the factors of an earlier one with no barrier between, since they run in order.
#pragma once

#include "lane.cuh"
#include "loader.cuh"
#include "products.cuh"

#include <cute/arch/cluster_sm90.hpp>

namespace attn::vsa {

template <class Kernel, class Params>
__device__ void run_frame(const Params& p, const Statistics* statistics) {
  using Shared = Kernel::Shared;
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  const int helper = uniform(threadIdx.x / 32) - Shared::kMathThreads / 32;

  if (threadIdx.x == 0) shared.init();
  if (helper == 0) tcgen05::allocate<Kernel::kColumns>(shared.tensor_memory);
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  tcgen05::before_barrier();
  __syncthreads();
  tcgen05::after_barrier();

  if (helper < 0) {
    typename Kernel::Math(p, shared).run();
  } else if (helper == 1) {
    Loader<Shared>(p.operands, statistics, shared).run(p.schedule);
  } else if (cute::elect_one_sync()) {
    typename Kernel::Schedule(shared).run();
  }

  __syncwarp();
  tcgen05::before_barrier();
  __syncthreads();
  tcgen05::after_barrier();
  if (helper == 0) tcgen05::free<Kernel::kColumns>(shared.tensor_memory);
}

}  // namespace attn::vsa
