// The shared memory of the key-gradient kernel. key_gradients.cuh says who waits for whom.
#pragma once

#include <cuda/ptx>

#include "params.cuh"
#include "tile.cuh"

namespace attn::vsa {

// A place in the endless sequence of steps. Even ones go to one warpgroup and odd ones to the other.
class Step {
 public:
  static constexpr uint32_t kStages = 5;
  // Each warpgroup sees only every other lap of a stage, so a stage has a `loaded` barrier for each.
  static constexpr uint32_t kBarriers = 2 * kStages;
  static constexpr uint32_t kEnd = kSizeClasses;  // instead of a size class: the task is over

  __device__ explicit Step(uint32_t first) : barrier_(first) {}

  __device__ void advance(uint32_t steps) {
    barrier_ += steps;
    if (barrier_ >= kBarriers) barrier_ -= kBarriers, parity_ ^= 1;
  }
  __device__ uint32_t barrier() const { return barrier_; }
  __device__ uint32_t barrier_parity() const { return parity_; }
  __device__ uint32_t stage() const { return barrier_ - kStages * stage_parity(); }
  __device__ uint32_t stage_parity() const { return barrier_ >= kStages; }

 private:
  uint32_t barrier_, parity_ = 0;
};

template <int kHeadDim>
struct KeyMemory {
  struct Keys {
    Tile<kHeadDim> k, v;
  };
  union Stage {
    struct {
      Tile<kHeadDim> q, grad_out;
    };
    float4 sum[kHeadDim / 8][128];
  };

  Keys keys[2];
  Stage stages[Step::kStages];
  Statistics statistics[Step::kStages];
  Task tasks[2];
  Shape key_shapes[2];
  uint32_t sizes[Step::kStages];
  uint32_t handed_over[2];  // the stage in which each warpgroup has left a sum
  Barrier keys_loaded[2], keys_free[2], loaded[Step::kBarriers], free[Step::kStages];

  // Called by the whole CTA.
  __device__ void init() {
    const uint32_t i = threadIdx.x;
    if (i < 2) keys_loaded[i].init(1), keys_free[i].init(256);
    if (i < Step::kBarriers) loaded[i].init(1);
    if (i < Step::kStages) free[i].init(128);
  }
};

}  // namespace attn::vsa
