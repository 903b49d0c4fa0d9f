// The shared memory of all three kernels.
#pragma once

#include "attn/tcgen05.cuh"
#include "work.cuh"

namespace attn::vsa {

// A step takes 128 streamed rows, 64 for each half of tensor memory's lanes. Tiles are packed into it by pages.
inline constexpr int kStepRows = 2 * kTile, kPageRows = 16, kStepPages = kStepRows / kPageRows,
                     kHalfPages = kStepPages / 2;
inline constexpr int kMessages = 4, kGroupThreads = 128;

// A place in a ring, and the parity of the phase that fills it.
template <int kSize>
struct Cursor {
  uint32_t index = 0, parity = 0;

  __device__ Cursor take() {
    const Cursor present = *this;
    if (++index == kSize) index = 0, parity ^= 1;
    return present;
  }
};

// One operand's rows of a step, in panels of kPanel channels with the 128-byte swizzle.
template <int kHeadDim>
struct alignas(1024) Stage {
  uint8_t panels[kHeadDim / kPanel][kStepRows][2 * kPanel];

  // As B of the step-th product of a sum over the channels, or over each half's rows.
  __device__ uint64_t channels(int step) const { return tcgen05::descriptor(&panels[step / 4][0][step % 4 * 32]); }
  __device__ uint64_t rows(int panel, int step) const {
    return tcgen05::descriptor(panels[panel][step * 16], kTile * 2 * kPanel);
  }
};

// What the loader tells the other warps.
struct alignas(16) Message {
  enum Kind { kStep, kItem, kStop };  // the last two also end the item before

  uint16_t valid[kStepPages];  // a bit for each row of a step
  Item item;
  Kind kind;
};

// In the loader's queue. A tile's load belongs to its first page.
struct alignas(16) Page {
  Place place;
  Source source;
  uint16_t valid, loaded_pages;
};

// Those of a step's query rows, in the order of `Statistics::slot`.
struct alignas(16) StepStatistics {
  float lse_log2[kStepRows], delta[kStepRows];
};

template <int kHeadDim_, int kRingBytes, int kGroups_, bool kStatistics_>
struct Memory {
  static constexpr int kHeadDim = kHeadDim_, kGroups = kGroups_, kStages = kRingBytes / sizeof(Stage<kHeadDim>);
  static constexpr int kMathThreads = kGroups * kGroupThreads, kThreads = kMathThreads + 64;
  static constexpr bool kStatistics = kStatistics_;

  Stage<kHeadDim> stages[kStages];
  float4 exchange[kGroups][4][kGroupThreads];
  StepStatistics statistics[kStatistics ? kMessages : 1];
  Page pages[32 * kHalfPages + kStepPages];
  Message messages[kMessages];
  Barrier posted[kMessages], read[kMessages], loaded[kStages], free[kStages];
  Barrier resident_ready, scores_ready, weights_ready, grad_weights_ready, grad_scores_ready, sums_ready;
  uint32_t tensor_memory;

  __device__ void init() {
    for (int i = 0; i < kMessages; ++i) posted[i].init(32), read[i].init(kMathThreads + 1);
    for (int i = 0; i < kStages; ++i) loaded[i].init(1), free[i].init(1);
    resident_ready.init(kMathThreads), weights_ready.init(kMathThreads), grad_scores_ready.init(kMathThreads);
    scores_ready.init(1), grad_weights_ready.init(1), sums_ready.init(1);
  }
};

}  // namespace attn::vsa
