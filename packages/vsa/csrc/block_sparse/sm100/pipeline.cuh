// The shared memory and the barriers of mainloop.cuh.
//
//   Barrier             Signalled by   Awaited by     Arrivals     Meaning
//   posted[m]           producer       consumer, MMA  32 + bytes   message m, and a step's statistics, are there
//   read[m]             consumer, MMA  producer       threads + 1  message m is no longer needed
//   loaded[s]           producer       MMA            1 + bytes    stage s holds an operand of a step
//   free[s]             commit         producer       1            its last MMA is complete
//   resident_ready      consumer       MMA            threads      the tile is in place, and the last sums are read
//   scores_ready        commit         consumer       1            S is there, and all earlier MMAs are complete
//   weights_ready       consumer       MMA            threads      S is read, and P has taken its place
//   grad_weights_ready  commit         consumer       1            dP is there
//   grad_scores_ready   consumer       MMA            threads      dS has taken its place
//   sums_ready          commit         consumer       1            the item's MMAs are complete
//
// An MMA may overwrite the factors of an earlier one with no barrier between, since they run in order.
#pragma once

#include "attn/sm100/tcgen05.cuh"
#include "block_sparse/common/cursor.cuh"
#include "common_tiles.cuh"
#include "tile_scheduler.cuh"

namespace attn::vsa {

// A step takes 128 streamed rows, 64 for each half of tensor memory's lanes. Tiles are packed into it by pages.
inline constexpr int kStepRows = 2 * kTile, kPageRows = 16, kStepPages = kStepRows / kPageRows,
                     kHalfPages = kStepPages / 2;
inline constexpr int kMessages = 4, kGroupThreads = 128;

// One operand's rows of a step, in panels of kPanel channels with the 128-byte swizzle.
template <int kHeadDim>
struct alignas(1024) Stage {
  uint8_t panels[kHeadDim / kPanel][kStepRows][2 * kPanel];

  // As B of the step-th MMA of a sum over the channels, or over each half's rows.
  __device__ uint64_t channels(int step) const { return tcgen05::descriptor(&panels[step / 4][0][step % 4 * 32]); }
  __device__ uint64_t rows(int panel, int step) const {
    return tcgen05::descriptor(panels[panel][step * 16], kTile * 2 * kPanel);
  }
};

// What the producer tells the other warps.
struct alignas(16) Message {
  enum Kind { kStep, kItem, kStop };  // the last two also end the item before

  uint16_t valid[kStepPages];  // a bit for each row of a step
  Item item;
  Kind kind;
  bool is_common;  // both halves take the first 64 rows of the step
};

// In the producer's queue. A tile's load belongs to its first page.
struct alignas(16) Page {
  Place place;
  Source source;
  uint16_t valid, loaded_pages;
};

// Those of a step's query rows, in the order of `Statistics::slot`.
struct alignas(16) StepStatistics {
  float lse_log2[kStepRows], delta[kStepRows];
};

// With two resident tiles a CTA has one group of consumers and half of an SM. With one it has two, and all of the SM.
template <int kHeadDim_, int kTiles_, bool kStatistics_>
struct Memory {
  static constexpr int kHeadDim = kHeadDim_, kTiles = kTiles_, kGroups = 2 / kTiles;
  static constexpr int kStages = kGroups * 96 * 1024 / sizeof(Stage<kHeadDim>);
  static constexpr int kConsumerThreads = kGroups * kGroupThreads, kThreads = kConsumerThreads + 64;
  static constexpr bool kStatistics = kStatistics_;

  Stage<kHeadDim> stages[kStages];
  union {
    float4 exchange[kGroups][4][kTiles == 1 ? kGroupThreads : 1];
    CommonTiles common;
  };
  StepStatistics statistics[kStatistics ? kMessages : 1];
  Page pages[2 * kTiles - 1][32 * kHalfPages + kHalfPages * kGroups];  // of each tile, and of both
  Message messages[kMessages];
  Barrier posted[kMessages], read[kMessages], loaded[kStages], free[kStages];
  Barrier resident_ready, scores_ready, weights_ready, grad_weights_ready, grad_scores_ready, sums_ready;
  uint32_t tensor_memory;

  __device__ void init() {
    for (int i = 0; i < kMessages; ++i) posted[i].init(32), read[i].init(kConsumerThreads + 1);
    for (int i = 0; i < kStages; ++i) loaded[i].init(1), free[i].init(1);
    resident_ready.init(kConsumerThreads), weights_ready.init(kConsumerThreads),
        grad_scores_ready.init(kConsumerThreads);
    scores_ready.init(1), grad_weights_ready.init(1), sums_ready.init(1);
  }
};

}  // namespace attn::vsa
