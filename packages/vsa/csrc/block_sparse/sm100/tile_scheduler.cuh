// The producer warp's two sources of work. Each takes one item at a time, and says which tiles stream past it.
#pragma once

#include "attn/common/warp.cuh"
#include "params.cuh"

namespace attn::vsa {

struct Item {
  int batch, head, tile;
  int piece, pieces, first_partial;  // as in Task
};

struct Source {
  int head;
  int tile;  // -1: none
};

// A CTA's first number is its own, and a counter deals the later ones.
__device__ inline int fetch_next(int* counter) {
  return gridDim.x + uniform(lane_id() == 0 ? atomicAdd(counter, 1) : 0);
}

// The tile at a position of a list of blocks, given the block there.
__device__ inline int tile_at(const Tiling& tiling, uint32_t block, int position) {
  const int tile = (block << tiling.tile_shift) + (position & ((1 << tiling.tile_shift) - 1));
  return block < uint32_t(tiling.blocks()) && tile < tiling.tiles ? tile : -1;
}

template <class Schedule, int kTiles>
class TileScheduler;

// For the forward and dQ: an item is kTiles tiles of queries, and the key tiles of their lists stream past.
template <int kTiles>
class TileScheduler<QuerySchedule, kTiles> {
 public:
  __device__ TileScheduler(const Operands& operands, const QuerySchedule& schedule) : o_(operands), s_(schedule) {}

  __device__ bool advance() {
    number_ = number_ < 0 ? blockIdx.x : s_.next_item ? fetch_next(s_.next_item) : number_ + gridDim.x;
    const int runs = (o_.resident_tiles.tiles + kTiles - 1) / kTiles, lead_runs = (s_.lead_tiles + kTiles - 1) / kTiles;
    if (number_ >= s_.flat_heads * runs) return false;

    // The lead tiles see every key and take longest, so those of all heads come first.
    const bool is_lead = number_ < s_.flat_heads * lead_runs;
    const int number = is_lead ? number_ : number_ - s_.flat_heads * lead_runs;
    const int per_head = is_lead ? lead_runs : runs - lead_runs, flat_head = number / per_head;
    const int run = number % per_head + (is_lead ? 0 : lead_runs);
    item = {flat_head / o_.heads, flat_head % o_.heads, kTiles * run, 0, 1, 0};

    positions = 0;
#pragma unroll
    for (int i = 0; i < kTiles; ++i)
      lists_[i] = list_of(item.tile + i), positions = max(positions, lists_[i].positions);
    return true;
  }

  // In the list of one of the item's tiles.
  __device__ Source locate(int position, int which = 0) const {
    const List& list = lists_[which];
    if (position >= list.positions) return {0, -1};
    const int entry = position >> o_.streamed_tiles.tile_shift;
    const int block = list.entries ? __ldg(list.entries + entry) : entry;
    return {item.head / o_.heads_per_kv_head, tile_at(o_.streamed_tiles, block, position)};
  }

  Item item;
  int positions;

 private:
  struct List {
    const int* entries;  // null: every block
    int positions;
  };

  // A tile without tokens streams nothing.
  __device__ List list_of(int tile) const {
    const Tiling &queries = o_.resident_tiles, &keys = o_.streamed_tiles;
    if (tile >= queries.tiles || !queries.place(tile).shape.content()) return {};
    if (tile < s_.lead_tiles) return {nullptr, keys.blocks() << keys.tile_shift};
    const int block = tile >> queries.tile_shift;
    return {s_.lists.entries(item.batch, item.head, block), max(0, s_.lists.count(item.batch, item.head, block))
                                                                << keys.tile_shift};
  }

  const Operands& o_;
  const QuerySchedule& s_;
  List lists_[kTiles];
  int number_ = -1;
};

// For dK and dV: an item is a tile of keys, and the query tiles that read it stream past.
template <>
class TileScheduler<KeySchedule, 1> {
 public:
  __device__ TileScheduler(const Operands& operands, const KeySchedule& schedule) : o_(operands), s_(schedule) {}

  __device__ bool advance() {
    const Tasks& tasks = s_.tasks;
    const int heavy = tasks.counters->heavy, kv_heads = o_.heads / o_.heads_per_kv_head;

    // Heavy tasks come first. A task without a tile is skipped.
    Task task;
    do {
      number_ = number_ < 0 ? blockIdx.x : fetch_next(&tasks.counters->next_task);
      if (number_ - heavy >= tasks.regular_count) return false;
      task = number_ < heavy ? tasks.heavy[number_] : tasks.regular[number_ - heavy];
    } while (task.tile < 0);
    item = {task.row / kv_heads, task.row % kv_heads, task.tile, task.piece, task.pieces, task.first_partial};
    readers_ = tasks.readers + task.row * tasks.readers_per_row + task.readers_start, first_ = task.first;
    positions = o_.resident_tiles.place(item.tile).shape.content() ? task.count << o_.streamed_tiles.tile_shift : 0;
    return true;
  }

  __device__ Source locate(int position) const {
    if (position >= positions) return {0, -1};

    // The dense blocks read every key, and come before the listed readers.
    const int number = first_ + (position >> o_.streamed_tiles.tile_shift);
    const int listed = number - o_.heads_per_kv_head * s_.dense_blocks;
    const int reader = listed < 0 ? number : __ldg(readers_ + listed);
    const int per_head = listed < 0 ? s_.dense_blocks : o_.streamed_tiles.blocks();
    return {item.head * o_.heads_per_kv_head + reader / per_head,
            tile_at(o_.streamed_tiles, reader % per_head, position)};
  }

  Item item;
  int positions;

 private:
  const Operands& o_;
  const KeySchedule& s_;
  const int* readers_;
  int first_, number_ = -1;
};

}  // namespace attn::vsa
