// What the launcher hands to the forward kernel.
#pragma once

#include <cuda.h>
#include <cutlass/fast_math.h>

#include <cstdint>

#include "attn/launch.cuh"

namespace attn::vsa {

inline constexpr int kTile = 64;    // rows of a query or key tile; a block is 1, 2 or 4 tiles
inline constexpr int kPanel = 64;   // channels in one 128-byte row of shared memory
inline constexpr int kMembers = 3;  // query tiles that a CTA computes at once, one per math warpgroup

// A key tile is loaded and multiplied as the smallest of 16, 32 and 64 rows that holds its valid rows.
inline constexpr int kSizeClasses = 3;
__device__ inline int size_class(int valid_rows) { return (valid_rows > 16) + (valid_rows > 32); }
__host__ __device__ constexpr int rows_of_class(int size_class) { return 16 << size_class; }

struct Strides {
  int64_t batch, head, block;

  __device__ int64_t offset(int b, int h, int n) const { return b * batch + h * head + n * block; }
};

// How the query tiles of all heads, in order, are cut into work items. The first `wide_items` hold
// kMembers tiles each; the others hold `tail_width`, so that the last wave fills every SM.
// No item spans two heads. `attn_vsa.backends.sm90_schedule` chooses the numbers.
struct Schedule {
  int items;
  int wide_items;
  int tail_width;
  int tail_start;  // the first narrow item's number, had all tiles been cut at `tail_width`
};

struct ForwardParams {
  // Axes: channel, row, tile, head, batch; q has all its rows in one tile. k and v load 16, 32 or
  // 64 rows at a time, by `size_class`; the first two are set only if some tile can be partial.
  CUtensorMap q, k[kSizeClasses], v[kSizeClasses];
  void* out;            // [B, Sq, H, D], contiguous
  float* lse;           // [B, Sq, H], contiguous; null: not wanted
  const int* indices;
  const int* counts;         // null: every list has `max_count` entries
  const int* block_lengths;  // null: every block is full
  int* next_item;            // a zeroed counter that deals items to idle CTAs; null: round robin
  Strides index_strides, count_strides;
  Schedule schedule;
  cutlass::FastDivmod heads, heads_per_kv_head, q_tiles, wide_items_per_head, tail_items_per_head;
  int q_length, k_length, k_tiles;
  int max_count;
  int tile_shift;    // log2 of the tiles in a block
  float scale_log2;  // softmax scale times log2(e)
};

template <class T, int kHeadDim>
void launch_forward(const Target& target, int blocks, const ForwardParams& params);

}  // namespace attn::vsa
