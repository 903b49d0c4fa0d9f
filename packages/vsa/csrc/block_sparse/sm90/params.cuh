// What the launchers hand to the attention kernels.
#pragma once

#include <cutlass/fast_math.h>

#include "common/params.cuh"

namespace attn::vsa {

// Query tiles that a CTA computes at once, one for each consumer warpgroup.
inline constexpr int kMostConsumers = 3, kForwardConsumers = 3, kQueryGradientConsumers = 2;

// How the query tiles of all heads are cut into work items, none of which spans two heads. The lead
// tiles of every head, whose lists are long, come first. The first `wide_items` after those have a
// tile for every consumer; the others have `tail_width`, so that the last wave fills every SM.
// `attn_vsa._backends.cuda.sm90_scheduler` chooses the numbers.
struct Schedule {
  int items;
  int lead_tiles, lead_items;
  int wide_items;
  int tail_width;
  int tail_start;  // the first narrow item's number, had all but the lead tiles been cut at `tail_width`
  cutlass::FastDivmod lead_items_per_head, wide_items_per_head, tail_items_per_head;
};

// Query tiles stay put while the key tiles that they list stream past.
struct Mainloop {
  TileMaps q, k, v;
  Tiling queries, keys;
  Lists lists;
  Schedule schedule;
  int* next_item;  // a zeroed counter that deals items to idle CTAs; null: round robin
  cutlass::FastDivmod heads, heads_per_kv_head, q_tiles;
  float scale_log2;    // softmax scale times log2(e)
  Strided key_scales;  // of INT8 keys: four floats for each tile, of which the first counts
};

struct ForwardParams {
  Mainloop mainloop;
  Results results;
};

struct Int8Params : ForwardParams {
  Strided q;
  Strided order;    // optional: the token that stands in each token's place, in q and in the results. Negative: none
  Strided factors;  // fp32, a row for each KV head: they multiply q's channels before it is quantised
};

// Rows of a query or key tile in the kernel for large blocks.
inline constexpr int kWideTile = 128;

struct WideParams {
  TileMaps q, k, v;
  Lists lists;
  Results results;
  const int* block_lengths;
  int* next_item;
  int items, queries, keys, key_blocks;
  int tile_shift;  // log2 of the tiles in a block
  cutlass::FastDivmod heads, heads_per_kv_head, q_tiles;
  float scale_log2;
};

struct QueryGradientParams {
  Mainloop mainloop;
  TileMaps grad_out;
  const Statistics* statistics;  // [B, H, query tiles]
  Gradient grad_q;
  float scale;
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

// The fp32 sums of dq. A slab holds one warp's rows of an accumulator, as the threads hold them.
inline constexpr int kSlabRows = 16;
struct QuerySums {
  float* slabs;      // [B, H, slabs_per_head, kSlabRows * head_dim], zeroed
  int* first_slabs;  // of each query tile. A partial tile has fewer than four.
  int slabs_per_head;
};

struct BackwardParams : KeyGradientParams {
  QuerySums sums;
  Gradient grad_q;
};

template <class T, int kHeadDim>
void launch_backward(const Target& target, int blocks, int flat_heads, const BackwardParams& params);
template <class T, int kHeadDim>
void launch_forward(const Target& target, int blocks, const ForwardParams& params);
template <class T, int kHeadDim>
void launch_int8(const Target& target, int blocks, const Int8Params& params);
template <class T>
void launch_wide(const Target& target, int blocks, const WideParams& params);
template <class T, int kHeadDim>
void launch_query_gradient(const Target& target, int blocks, const QueryGradientParams& params);
template <class T, int kHeadDim>
void launch_key_gradients(const Target& target, int blocks, const KeyGradientParams& params);

}  // namespace attn::vsa
