// The shared memory of the attention kernel. attention.cuh says who waits for whom.
#pragma once

#include <cuda/ptx>

#include "../common/params.cuh"
#include "attn/barrier.cuh"
#include "attn/warp.cuh"
#include "attn/wgmma.cuh"

#include <cute/arch/util.hpp>

namespace attn::mla {

inline constexpr int kStageRows = 32;

enum class Meeting { kScore = 1, kValue, kGather };

template <Meeting kWho>
__device__ void meet() {
  asm volatile("bar.sync %0, %1;" ::"n"(int(kWho)), "n"(kWho == Meeting::kValue ? 256 : 128) : "memory");
}

// 64 channels of some rows, with the 128-byte swizzle.
template <int kRows>
struct alignas(1024) Panel {
  uint4 chunks[kRows][8];

  __device__ uint4* chunk(uint32_t row, uint32_t number) { return &chunks[row][number ^ row % 8]; }

  // As an operand of a sum over the channels, or over the rows; then the following panels extend N.
  __device__ uint64_t channels(int step) const { return wgmma::advance(descriptor(), step * 32); }
  __device__ uint64_t rows(int step) const { return wgmma::advance(descriptor(), step * 16 * sizeof(chunks[0])); }

 private:
  __device__ uint64_t descriptor() const { return wgmma::descriptor(cute::cast_smem_ptr_to_uint(this), sizeof(Panel)); }
};

// A place in a ring, and the parity of its lap.
template <uint32_t kSize>
class Cursor {
 public:
  __device__ uint32_t index() const { return number_ - kSize * parity(); }
  __device__ uint32_t parity() const { return number_ >= kSize; }
  __device__ void advance() { number_ = number_ == 2 * kSize - 1 ? 0 : number_ + 1; }

 private:
  uint32_t number_ = 0;
};

template <int kDim>
struct Memory {
  static constexpr int kPanels = kDim / 64, kRegisterPanels = kDim == 512 ? 7 : 6;
  static constexpr uint32_t kStages = kDim == 512 ? 6 : 5;
  // An item takes at least two stages, so the gather warps are at most four items ahead of a write-out.
  static constexpr uint32_t kTurns = 8;

  struct Rotations {
    alignas(16) float q[kRotaryDim], out[kRotaryDim];
    bool has_q, has_out;
  };
  // What the value warps need besides P, by head.
  struct Slot {
    float factors[kGroupHeads];      // for the sum so far
    float multipliers[kGroupHeads];  // after the last tile: for the whole sum
    uint32_t stage, is_last;
  };

  Panel<kStageRows> stages[kStages][kPanels];
  Panel<kGroupHeads> q_tail[kPanels - kRegisterPanels];
  Panel<kGroupHeads> weights;  // the two slots' P side by side
  uint4 scales[kStages][kStageRows];
  uint4 valid[kStages];  // a ballot of each gather warp, which has four lanes a row
  uint32_t is_last[kStages];
  Rotations rotations[kTurns];
  Slot slots[2];
  uint32_t answer;  // from one gather thread to the others
  Barrier filled[kStages], free[kStages], weights_ready[2], weights_free[2];

  // Called by the whole CTA.
  __device__ void init() {
    const uint32_t i = threadIdx.x;
    if (i < kStages) filled[i].init(128), free[i].init(256);
    if (i < 2) weights_ready[i].init(128), weights_free[i].init(256);
  }
};

__device__ inline bool has_second_half(const Params& p, const Item& item) {
  return item.first_head + kStageRows < p.results.heads;
}

}  // namespace attn::mla
