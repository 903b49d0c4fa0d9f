// What the launchers hand to the attention kernels.
#pragma once

#include "common/params.cuh"

namespace attn::vsa {

// An item of work is one or two resident tiles, past which the tiles that they are paired with stream.
struct Operands {
  TileMaps streamed[2];  // k and v, or q and grad_out
  Strided resident[2];   // q and grad_out, or k and v; the forward has no second
  Tiling resident_tiles, streamed_tiles;
  int heads, heads_per_kv_head;
  float scale, scale_log2;
};

// The query tiles of every head make up the items. The lead tiles, whose lists are long, come first.
struct QuerySchedule {
  Lists lists;
  int flat_heads, lead_tiles;
  int* next_item;  // a zeroed counter that deals items to idle CTAs; null: round robin
};

struct KeySchedule {
  Tasks tasks;
  int dense_blocks;
};

struct ForwardParams {
  Operands operands;
  QuerySchedule schedule;
  Results results;
};

template <class Schedule>
struct GradientParams {
  Operands operands;
  Schedule schedule;
  const Statistics* statistics;  // [B, H, query tiles]
  Gradient gradients[2];         // of q alone, or of k and v
};

inline constexpr int kForwardBlocksPerSm = 2, kForwardTiles = 2;

template <class T, int kHeadDim>
void launch_forward(const Target& target, int blocks, const ForwardParams& params);
template <class T, int kHeadDim, class Schedule>
void launch_gradients(const Target& target, int blocks, const GradientParams<Schedule>& params);

}  // namespace attn::vsa
