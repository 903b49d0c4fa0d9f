// Sparse MLA, SM90, for prefill and decode. A persistent CTA takes items in a fixed order: up to 64 heads
// of one query, against its selected rows or a split of them. The heads are the M axis of both products.
//
// Registers hold Q and the output but not in one warpgroup, so each product has its own. Q and then the
// key tiles, 32 rows each, pass through one ring of stages. A stage serves as keys, and then as values.
//
//   Warps  Role    Regs  Work
//   0-3    score    160  Q in registers, but for its last channels: S = Q K^T, softmax, P to shared memory
//   4-11   value    160  256 channels a warpgroup: O += P V, and the write-out, while the next item starts
//   12-15  gather    32  waits for ready flags, copies rows asynchronously, widens FP8 rows in place
// At 576 channels, the gather warps take 8 of the score warps' registers.
//
//   Barrier           Signalled by     Awaited by  Arrivals  Meaning
//   filled[s]         gather           score       128       stage s holds bf16 rows
//   free[s]           value, or score  gather      256       its key tile, or its half of Q, has been read
//   weights_ready[i]  score            value       128       slot i holds a tile's P and factors
//   weights_free[i]   value            score       256       and they have been used
//
// Tensor cores:  S(j+1)   P V(j)    S(j+2)   P V(j+1)
// Score warps:            P(j+1)             P(j+2)
// P(j) is announced only once S(j+1) has been issued. Otherwise the two products would share the tensor
// cores and end together, which leaves those idle during the softmax.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "gather.cuh"
#include "score.cuh"
#include "value.cuh"

namespace attn::mla {

inline constexpr int kThreads = 4 * 128;

template <int kDim>
__global__ void __launch_bounds__(kThreads, 1) sparse_mla_attention(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Memory<kDim>*>(memory);
  shared.init();
  __syncthreads();

  constexpr int kScoreRegisters = kDim == 512 ? 160 : 152, kValueRegisters = 160;
  const uint32_t warpgroup = uniform(threadIdx.x / 128);
  if (warpgroup == 0) {
    cutlass::arch::warpgroup_reg_alloc<kScoreRegisters>();
    Score<kDim>(p, shared).run();
  } else if (warpgroup < 3) {
    cutlass::arch::warpgroup_reg_alloc<kValueRegisters>();
    Value<kDim>(p, shared, warpgroup - 1).run();
  } else {
    cutlass::arch::warpgroup_reg_dealloc<512 - 2 * kValueRegisters - kScoreRegisters>();
    Gather<kDim>(p, shared).run();
  }
}

template <int kDim>
void launch_attention(const Target& target, int blocks, const Params& params) {
  static_assert(sizeof(Memory<kDim>) <= 227 * 1024, "a Hopper block has 227 KiB of shared memory");
  launch<sparse_mla_attention<kDim>, kThreads, sizeof(Memory<kDim>)>(target, blocks, params);
}

}  // namespace attn::mla
