// The ring of stages in shared memory through which Q and then the key tiles pass, 32 rows at a time.
//
//   Barrier    Signalled by                        Meaning
//   filled[s]  each gather thread, and its copies  stage s holds bf16 rows
//   free[s]    kReaders threads                    it may be overwritten
#pragma once

#include <cuda/ptx>

#include "../common/params.cuh"
#include "attn/barrier.cuh"
#include "attn/panel.cuh"
#include "attn/warp.cuh"

namespace attn::mla {

inline constexpr int kStageRows = 32;

enum class Meeting { kScore = 1, kValue, kGather };

template <Meeting kWho>
__device__ void meet() {
  asm volatile("bar.sync %0, %1;" ::"n"(int(kWho)), "n"(kWho == Meeting::kValue ? 256 : 128) : "memory");
}

// The thread's number in its warpgroup. It is read afresh each time, or else the compiler keeps every
// offset that derives from it in a register, where few are free.
__device__ inline uint32_t fresh_thread() {
  uint32_t thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread % 128;
}

// The row and chunk that a lane names for an A operand of 16 rows and 16 channels.
__device__ inline uint32_t operand_row(uint32_t lane = lane_id()) { return lane % 16; }
__device__ inline uint32_t operand_chunk(int step, uint32_t lane = lane_id()) { return 2 * step ^ lane / 16; }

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

// About a key tile.
struct alignas(8) Note {
  uint32_t valid;  // a bit for each row
  uint32_t is_last;
};

// An item's cosines and sines.
struct Rotations {
  alignas(16) float q[kRotaryDim], out[kRotaryDim];
  bool has_q, has_out;
};

template <int kDim_, uint32_t kStages_, int kStagePanels, int kReaders>
struct Ring {
  static constexpr int kDim = kDim_, kPanels = kDim / 64;
  static constexpr uint32_t kStages = kStages_;

  Panel<kStageRows> stages[kStages][kStagePanels];
  std::conditional_t<kDim == 512, uint2, uint4> scales[kStages][kStageRows];  // of FP8 rows
  Note notes[kStages];
  // An item takes at least two stages, which limits how far the gather warps get ahead of a write-out.
  Rotations turns[kStages / 2 + 2];
  uint32_t answer;  // from one gather thread to the others
  Barrier filled[kStages], free[kStages];

  __device__ Rotations& rotations(uint32_t turn) { return turns[turn % (kStages / 2 + 2)]; }

  // Called by the whole CTA.
  __device__ void init() {
    if (const uint32_t i = threadIdx.x; i < kStages) filled[i].init(2 * 128), free[i].init(kReaders);
  }
};

__device__ inline bool has_second_half(const Item& item) { return item.first_head + kStageRows < item.end_head; }

// Follows the barriers' initialisation. Until here, the previous kernel of the stream may still be running.
__device__ inline void start(const Params& p) {
  __syncthreads();
  cudaGridDependencySynchronize();
  // Only the merge is let in early. Another kernel might take the SMs that a bounded launch leaves free.
  if (p.partials.splits > 1) cudaTriggerProgrammaticLaunchCompletion();
}

}  // namespace attn::mla
