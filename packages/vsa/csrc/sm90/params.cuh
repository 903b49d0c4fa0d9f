// What the launchers hand to the attention kernels.
#pragma once

#include <cutlass/fast_math.h>

#include "attn/launch.cuh"
#include "tiling.cuh"

namespace attn::vsa {

// The key blocks of each query block.
struct Lists {
  Strided indices;   // of the query blocks from `dense_blocks` on
  Strided counts;    // absent: every list has `max_count` entries
  int max_count;
  int dense_blocks;  // so many leading query blocks list every key block

  __device__ const int* entries(int batch, int head, int block) const {
    return indices.row<const int>(batch, head, block - dense_blocks);
  }
  __device__ int count(int batch, int head, int block) const {
    return counts.data ? min(max_count, __ldg(counts.row<const int>(batch, head, block - dense_blocks))) : max_count;
  }
};

// Query tiles that a CTA computes at once, one per math warpgroup: its members.
inline constexpr int kMostMembers = 3, kForwardMembers = 3, kQueryGradientMembers = 2;

// How the query tiles of all heads are cut into work items, none of which spans two heads. The lead
// tiles of every head, whose lists are long, come first. The first `wide_items` after those have a
// tile for every member; the others have `tail_width`, so that the last wave fills every SM.
// `attn_vsa.backends.sm90.schedule` chooses the numbers.
struct Schedule {
  int items;
  int lead_tiles, lead_items;
  int wide_items;
  int tail_width;
  int tail_start;  // the first narrow item's number, had all but the lead tiles been cut at `tail_width`
  cutlass::FastDivmod lead_items_per_head, wide_items_per_head, tail_items_per_head;
};

// Query tiles stay put while the key tiles that they list stream past.
struct Sweep {
  TileMaps q, k, v;
  Tiling queries, keys;
  Lists lists;
  Schedule schedule;
  int* next_item;  // a zeroed counter that deals items to idle CTAs; null: round robin
  cutlass::FastDivmod heads, heads_per_kv_head, q_tiles;
  float scale_log2;  // softmax scale times log2(e)
};

struct ForwardParams {
  Sweep sweep;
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

struct QueryGradientParams {
  Sweep sweep;
  TileMaps grad_out;
  const Statistics* statistics;  // [B, H, query tiles]
  Gradient grad_q;
  float scale;
};

// A key tile, and a stretch of the query blocks that read it.
struct alignas(16) Task {
  int row;   // batch * KV heads + KV head
  int tile;  // -1: nothing to do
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

  int* readers;  // [rows, readers_per_row]; a reader is (head within the group) * query blocks + block
  int64_t readers_per_row;
  Task* heavy;    // `counters->heavy` long tasks, which go first
  Task* regular;  // [rows, key tiles]
  int regular_count;
  Counters* counters;
  int* arrivals;     // [partial sums, kWarps], zeroed
  float4* partials;  // [partial sums, 2 * kTile * head_dim / 4]
};

struct KeyGradientParams {
  TileMaps q, k, v, grad_out;
  Tiling queries, keys;
  const Statistics* statistics;
  Tasks tasks;
  Gradient grad_k, grad_v;
  cutlass::FastDivmod kv_heads, q_blocks, dense_blocks;
  int heads_per_kv_head;
  int dense_readers;  // of every key block
  float scale, scale_log2;
};

template <class T, int kHeadDim>
void launch_forward(const Target& target, int blocks, const ForwardParams& params);
template <class T, int kHeadDim>
void launch_query_gradient(const Target& target, int blocks, const QueryGradientParams& params);
template <class T, int kHeadDim>
void launch_key_gradients(const Target& target, int blocks, const KeyGradientParams& params);

}  // namespace attn::vsa
