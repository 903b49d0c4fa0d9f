// The shared memory of the wide kernel. wide.cuh says who waits for whom.
#pragma once

#include "../common/ring.cuh"

namespace attn::mla {

template <int kDim>
struct WideMemory {
  static constexpr int kPanels = kDim / 64, kRegisterPanels = 6;

  // What the value warps need besides P.
  struct Slot {
    float2 factors[32];  // for the sum so far, by quad
    // After the last tile:
    float2 multipliers[32];
    float2 statistics[kGroupHeads];
  };

  Panel<kGroupHeads> q_tail[kPanels - kRegisterPanels];
  Panel<kGroupHeads> weights;  // the two slots' P side by side
  Ring<kDim, kDim == 512 ? 6 : 5, kPanels, 256> ring;
  float sinks[kGroupHeads];
  Slot slots[2];
  Barrier weights_ready[2], weights_free[2];

  // Called by the whole CTA.
  __device__ void init() {
    ring.init();
    if (const uint32_t i = threadIdx.x; i < 2) weights_ready[i].init(128), weights_free[i].init(256);
  }
};

}  // namespace attn::mla
