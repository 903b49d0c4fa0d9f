// Sparse MLA, SM90, for items of up to 64 heads, which are the M axis of both products. A persistent CTA takes
// items in a fixed order: heads of one query, against its selected rows or a split of them.
//
// Registers hold Q and the output but not in one warpgroup, so each product has its own. A stage of the ring
// serves as keys, then as values, and after an item's last tile as the way out.
//
//   Warps  Role    Regs  Work
//   0-3    score    152  Q in registers, but for its last channels: S = Q K^T, softmax, P to shared memory
//   4-11   value    160  256 channels a warpgroup: O += P V, and the write-out, while the next item starts
//   12-15  gather    40  waits for ready flags, copies rows asynchronously, widens FP8 rows in place
//
//   Barrier           Signalled by  Meaning
//   weights_ready[i]  score         slot i holds a tile's P and factors
//   weights_free[i]   value         and they have been used
//
// Tensor cores:  S(j+1)   P V(j)    S(j+2)   P V(j+1)
// Score warps:            P(j+1)             P(j+2)
// P(j) is announced only late in S(j+1). Otherwise the two products would share the tensor cores and end
// together, which leaves those idle during the softmax.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "../common/gather.cuh"
#include "score.cuh"
#include "value.cuh"

namespace attn::mla {

struct WideParams {
  CUtensorMap out;
  Params common;
};

template <int kDim>
__global__ void __launch_bounds__(512, 1) sparse_mla_wide(const __grid_constant__ WideParams params) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<WideMemory<kDim>*>(memory);
  const Params& p = params.common;
  shared.init();
  start(p);

  const uint32_t warpgroup = uniform(threadIdx.x / 128);
  if (warpgroup == 0) {
    cutlass::arch::warpgroup_reg_alloc<152>();
    Score<kDim>(p, shared).run();
  } else if (warpgroup < 3) {
    cutlass::arch::warpgroup_reg_alloc<160>();
    Value<kDim>(p, params.out, shared).run();
  } else {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    Gather(p, shared.ring).run();
  }
}

template <int kDim>
void launch_narrow(const Target& target, int blocks, const Params& params);

template <int kDim>
void launch_attention(const Target& target, int blocks, const Params& params) {
  if (params.group_heads <= 16) return launch_narrow<kDim>(target, blocks, params);
  static_assert(sizeof(WideMemory<kDim>) <= 227 * 1024, "a Hopper block has 227 KiB of shared memory");
  const WideParams wide{params.results.out.data ? output_map(params) : CUtensorMap{}, params};
  launch<sparse_mla_wide<kDim>, 512, sizeof(WideMemory<kDim>), Start::kEarly>(target, blocks, wide);
}

}  // namespace attn::mla
