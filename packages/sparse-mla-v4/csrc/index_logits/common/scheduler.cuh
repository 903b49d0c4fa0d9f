// Gives each CTA an equal share of the tiles that the queries really see, however unequal their ranges.
// The blocks of queries lie end to end, each as long as its tiles and the cost of starting it.
#pragma once

#include "params.cuh"

namespace attn::v4 {

// A block of queries, against some of its tiles of keys.
struct LogitsItem {
  int request, first_row, rows, first_tile, end_tile;
};

struct SchedulerMemory {
  uint64_t of_warps[16];
  uint2 start;  // the CTA's first block, and how much of it earlier CTAs take
};

template <int kBlock, int kTileKeys, int kThreads>
class TileScheduler {
  static constexpr int kStartTiles = 3;

 public:
  // By the whole CTA.
  __device__ TileScheduler(const LogitsParams& p, SchedulerMemory& shared) : p_(p) {
    const uint64_t total = p.blocks == 1 ? length(whole(0)) : find_start(shared);
    const uint2 start = p.blocks == 1 ? uint2{0, uint32_t(start_of(blockIdx.x, total))} : shared.start;
    block_ = uniform(start.x), skipped_ = uniform(start.y);
    left_ = uniform(uint32_t(start_of(blockIdx.x + 1, total) - start_of(blockIdx.x, total)));
  }

  __device__ bool has_more() const { return left_ && block_ < p_.blocks; }

  // By whole warps. The item may have no tiles.
  __device__ LogitsItem next() {
    LogitsItem item = whole(block_++);
    const int low = uniform(item.first_tile), taken = min(uniform(length(item)) - skipped_, left_);
    item.first_tile = low + max(int(skipped_) - kStartTiles, 0);
    item.end_tile = low + max(int(skipped_) + taken - kStartTiles, 0);
    left_ -= taken, skipped_ = 0;
    return item;
  }

 private:
  __device__ uint64_t start_of(uint32_t cta, uint64_t total) const {
    return cta < gridDim.x ? __umul64hi(total, cta * p_.share) : total;
  }

  // Returns the length of all blocks. Each thread measures a run of them.
  __device__ uint64_t find_start(SchedulerMemory& shared) const {
    const auto for_each_block = [&](auto visit) {
      const uint32_t run = (p_.blocks + kThreads - 1) / kThreads;
#pragma unroll 1
      for (uint32_t i = 0; i < run; ++i) {
        const uint32_t block = threadIdx.x * run + i;
        visit(block, length(whole(min(block, p_.blocks - 1))) * (block < p_.blocks));
      }
    };
    uint64_t mine = 0, total = 0;
    for_each_block([&](uint32_t, uint32_t length) { mine += length; });
    uint64_t before = inclusive_sum(mine) - mine;
    if (lane_id() == 31) shared.of_warps[threadIdx.x / 32] = before + mine;
    __syncthreads();
#pragma unroll
    for (int warp = 0; warp < kThreads / 32; total += shared.of_warps[warp++]) {
      if (warp == threadIdx.x / 32) before += total;
    }

    uint64_t skipped = start_of(blockIdx.x, total) - before;
    for_each_block([&](uint32_t block, uint32_t length) {
      if (skipped < length) shared.start = {block, uint32_t(skipped)};
      skipped -= length;
    });
    __syncthreads();
    return total;
  }

  __device__ static uint32_t length(const LogitsItem& item) { return kStartTiles + item.end_tile - item.first_tile; }

  // With every tile that one of the block's rows sees.
  __device__ LogitsItem whole(uint32_t number) const {
    int request, block, low = INT32_MAX, high = 0;
    p_.request_blocks(request, block, number);
    const int first_row = request * p_.tokens + block * kBlock, rows = min(kBlock, p_.tokens - block * kBlock);
#pragma unroll
    for (int i = 0; i < kBlock; ++i) {
      const int row = first_row + min(i, rows - 1), from = p_.start(row), to = p_.end(row);
      if (from < to) low = min(low, from), high = max(high, to);
    }
    return {request, first_row, rows, min(low, high) / kTileKeys, int((uint32_t(high) + kTileKeys - 1) / kTileKeys)};
  }

  const LogitsParams& p_;
  uint32_t block_, skipped_, left_;
};

}  // namespace attn::v4
