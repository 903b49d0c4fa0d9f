// The ring of stages in shared memory through which Q and then the key tiles pass, 32 rows at a time.
// Its readers take a step at once, which is one stage or two, each with a gather warpgroup of its own.
// Each CTA of a pair holds one side of the channels.
//
//   Barrier    Signalled by                        Meaning
//   filled[s]  each gather thread, and its copies  step s holds bf16 rows
//   free[s]    kReaders arrivals                   it may be overwritten
#pragma once

#include <cuda/ptx>

#include "attn/sm90/barrier.cuh"
#include "stage.cuh"

namespace attn::mla {

enum class NamedBarrier { kScore = 1, kValue, kGather, kOutput, kPartners };

template <NamedBarrier kBarrier, int kWarpgroups = kBarrier == NamedBarrier::kValue ? 2 : 1>
__device__ void sync() {
  asm volatile("bar.sync %0, %1;" ::"n"(int(kBarrier)), "n"(128 * kWarpgroups) : "memory");
}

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
struct alignas(8) TileInfo {
  uint32_t valid;  // a bit for each row
  uint32_t is_last;
};

// An item's cosines and sines.
struct Rotations {
  alignas(16) float q[kRotaryDim], out[kRotaryDim];
  bool has_q, has_out;
};

template <int kDim_, uint32_t kSteps_, int kStepPanels, int kReaders, uint32_t kStepStages_ = 1, uint32_t kCtas_ = 1>
struct Ring {
  static constexpr uint32_t kSteps = kSteps_, kStepStages = kStepStages_, kCtas = kCtas_;
  static constexpr uint32_t kStages = kSteps * kStepStages;
  // A side has 256 channels. Those beyond 512 are in both.
  static constexpr int kDim = kDim_, kPanels = kDim / 64 - 4 * (kCtas - 1);

  Panel<kStepStages * kStageRows> steps[kSteps][kStepPanels];
  TileInfo infos[kStages];
  // An item takes at least two steps, which limits how far the gather warps get ahead of an epilogue.
  Rotations turns[kStages / 2 + 2];
  uint32_t answer;                // from one gather thread to the others
  uint32_t votes[2 * kCtas - 1];  // and from that of the other CTA
  Barrier filled[kSteps], free[kSteps];

  __device__ static uint32_t side() { return blockIdx.x % kCtas; }
  __device__ static uint32_t gather_group() { return kStepStages > 1 ? attn::fresh_thread() / 128 % 2 : 0; }
  __device__ static uint32_t first_item() { return blockIdx.x / kCtas; }
  __device__ static uint32_t item_stride() { return gridDim.x / kCtas; }

  // This CTA's heads of an item. The second of a pair may have none.
  __device__ static Item item(const Params& p, uint32_t number) {
    Item item = p.item(number);
    item.first_head += kGroupHeads * side();
    if (kCtas > 1) item.end_head = min(item.end_head, item.first_head + kGroupHeads);
    return item;
  }

  __device__ uint4* chunk(uint32_t stage, int panel, uint32_t row, uint32_t number) {
    return steps[stage / kStepStages][panel].chunk(stage % kStepStages * kStageRows + row, number);
  }

  __device__ Rotations& rotations(uint32_t turn) { return turns[turn % (kStages / 2 + 2)]; }

  // Called by the whole CTA.
  __device__ void init() {
    if (const uint32_t i = threadIdx.x; i < kSteps) filled[i].init(2 * 128 * kStepStages), free[i].init(kReaders);
    if (kCtas > 1 && threadIdx.x < 2) votes[threadIdx.x] = 0;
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
