// What the two sides of backward.cu share: the parameters, shared memory and their barriers.
#pragma once

#include "attn/sm90/barrier.cuh"
#include "sparse_mla/common/stage.cuh"

namespace attn::mla {

inline constexpr int kThreads = 384, kTile = 64;

struct BackwardParams {
  ByHead<const Bf16> q, out, grad_out;
  ByHead<Bf16> grad_q;
  const Bf16* rows;
  int64_t row_stride;
  const int *indices, *lengths;
  const float* denominators;  // [T, H]
  float *deltas, *sums;       // [T, H] and [N, D]
  Bf16* terms;                // [T, width, groups of heads, D], in place of the sums
  float scale;
  int heads, width, items;
  cutlass::FastDivmod head_groups;
  bool is_never;  // false. As ptxas cannot know that, an MMA that overwrites its sums seems to read them

  __device__ Item item(int number) const {
    int row, group;
    head_groups(row, group, number);
    return {row, group * kGroupHeads, min((group + 1) * kGroupHeads, heads)};
  }

  // A query without rows still has one.
  __device__ static int tiles(int length) { return max(1, (uniform(length) + kTile - 1) / kTile); }
  __device__ int length(int number) const { return lengths[item(min(number, items - 1)).row]; }

  __device__ int slot(int number, int column) const {
    return number < items && column < width ? __ldg(indices + int64_t{item(number).row} * width + column) : -1;
  }
};

template <int kDim>
struct BackwardMemory {
  struct {
    Panel<kTile> q, grad_out;  // the latter is 0 in the rotary channels
  } heads[kDim / 64];
  Panel<kTile> keys[kDim / 64], grad_scores;
  float4 statistics[kGroupHeads / 2];  // the denominators of two heads, and their deltas
  Barrier has_statistics;              // racecheck cannot follow a named barrier in its place
};

// What one side announces, or both await. They do so in different places, which the aligned forms forbid.
enum class Event { kLanded = 1, kGradScores, kHeadsAreFree, kKeysAreFree };

template <Event kEvent>
__device__ void announce() {
  asm volatile("barrier.arrive %0, %1;" ::"n"(int(kEvent)), "n"(kThreads) : "memory");
}

template <Event kEvent, int kCount = kThreads>
__device__ void await() {
  asm volatile("barrier.sync %0, %1;" ::"n"(int(kEvent)), "n"(kCount) : "memory");
}

}  // namespace attn::mla
