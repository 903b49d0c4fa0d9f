// The parts of the kernels' parameters that all architectures share.
#pragma once

#include "attn/common/launch.cuh"
#include "tiling.cuh"

namespace attn::vsa {

// The key blocks of each query block.
struct Lists {
  Strided indices;  // of the query blocks from `dense_blocks` on
  Strided counts;   // absent: every list has `max_count` entries
  int max_count;
  int dense_blocks;  // so many leading query blocks list every key block

  __device__ const int* entries(int batch, int head, int block) const {
    return indices.row<const int>(batch, head, block - dense_blocks);
  }
  __device__ int count(int batch, int head, int block) const {
    return counts.data ? min(max_count, __ldg(counts.row<const int>(batch, head, block - dense_blocks))) : max_count;
  }
};

// What the forward writes.
struct Results {
  Strided out;
  Strided lse;     // optional
  Strided coarse;  // optional, fp32, a row per block: it is added to `out`
  Strided gate;    // optional: multiplies `coarse`
  Strided fine;    // optional: receives the result without `coarse`
};

// What the backward needs to know of a query tile's rows. An invalid row has an lse of +inf.
struct alignas(16) Statistics {
  float lse_log2[kTile];
  float delta[kTile];  // grad . fine

  // Where a row's values lie: those of a thread's accumulator columns are then adjacent in fours.
  __device__ static int slot(int row) { return (row & 0x31) | (row & 6) << 1 | (row & 8) >> 2; }
};

struct Gradient {
  Strided tokens;
  Strided blocks;  // optional, fp32, a row per block: it is added to all of the block's tokens
};

// A key tile or a pair of them, and a stretch of the query blocks that read it.
struct alignas(16) Task {
  int row;   // batch * KV heads + KV head
  int tile;  // or pair. -1: nothing to do
  int readers_start;
  int first, count;  // of the key block's readers; the dense ones come before those from `readers_start`
  int piece, pieces;
  int first_partial;  // with several pieces, they meet in the partial sums from this one on
};

// The inverted lists, as the tasks of the key gradients.
struct Tasks {
  // Zeroed before the lists are inverted.
  struct Counters {
    unsigned long long entries;
    int heavy, partials, next_task;
  };
  static constexpr int kWarps = 8;

  // [rows, readers_per_row]. A reader is (head within the group) * query blocks + block. Where two key blocks share a
  // task, one more bit at the end says which of them it reads.
  int* readers;
  int64_t readers_per_row;
  Task* heavy;    // `counters->heavy` long tasks, which go first
  Task* regular;  // [rows, tasks of a row]
  int regular_count;
  Counters* counters;
  int* arrivals;     // [partial sums, kWarps], zeroed
  float4* partials;  // [partial sums, dK and dV of a task]
};

}  // namespace attn::vsa
