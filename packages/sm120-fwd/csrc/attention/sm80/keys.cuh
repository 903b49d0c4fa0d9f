// A CTA's keys: which tiles it visits, how they reach shared memory, and which of their cells are visible.
#pragma once

#include "attn/sm80/async_copy.cuh"
#include "tiling.cuh"

namespace attn::fwd {

struct KeyTile {
  int number;
  bool is_full;
};

// One for the CTA, in shared memory: the warps have no registers to spare for it.
template <class Shape>
class Keys {
  static constexpr int kKeys = Shape::kKeys, kChunks = Shape::kDim / 8, kRowsAtOnce = Shape::kThreads / kChunks;

 public:
  const Item item;

  __device__ explicit Keys(const Params& p) : item(p, Shape::kRows) {
    // The key tiles that the band of the CTA's queries touches, and this split's share of them.
    const int top = p.pack.div(item.tile * Shape::kRows);
    const int bottom = min(p.pack.div((item.tile + 1) * Shape::kRows - 1), item.queries - 1);
    const int first = low(p, top) / kKeys, last = top > bottom ? 0 : (max(high(p, bottom), 0) + kKeys - 1) / kKeys;
    int share, longer;
    p.splits(share, longer, max(last - first, 0));
    begin_ = first + item.split * share + min(item.split, longer), end_ = begin_ + share + (item.split < longer);

    // The tiles that lie inside every query's band.
    full_begin_ = (low(p, bottom) + kKeys - 1) / kKeys, full_end_ = p.page_table ? 0 : max(high(p, top), 0) / kKeys;

    // Where the sequence's K and V start. With pages, each row is looked up instead.
    const int head = p.units_per_kv_head.div(item.unit);
    const auto start = [&](const Heads& x) {
      const int64_t sequence = p.page_table ? 0 : item.sequence * x.batch_stride + item.first_key * x.token_stride;
      return x.data + sequence + head * x.head_stride;
    };
    k_ = start(p.k), v_ = start(p.v);

    // The tiles that load without bounds checks, and those of them that also need no mask, softcap or ALiBi.
    whole_end_ = p.page_table || p.results.dim < Shape::kDim ? 0 : item.keys / kKeys;
    run_end_ = p.softcap > 0 || p.slopes ? 0 : min(min(end_, full_end_), whole_end_);
    pages_ = p.page_table + item.sequence * p.table_stride;
    words_ = p.plan.of_tile(item.sequence, item.unit, item.tile);
  }

  __device__ KeyTile first(const Params& p) const { return from(p, begin_); }
  __device__ KeyTile after(const Params& p, KeyTile tile) const { return from(p, tile.number + 1); }
  __device__ bool exists(KeyTile tile) const { return all_agree(tile.number < end_); }

  // Up to there, the tiles from this one are full and whole, and their scores need no change.
  __device__ int end_of_run(const Params& p, KeyTile tile) const {
    uint32_t full = ~0u;
    if (p.plan.words) full = words_[tile.number / 32].y >> tile.number % 32;
    const int end = min(run_end_, p.plan.words ? tile.number + __clz(__brev(~full)) : INT32_MAX);
    return tile.is_full ? end : 0;
  }

  using Tile = sm80::SwizzledTile<kKeys, Shape::kDim>;

  __device__ void load_whole_k(const Params& p, int tile, Tile& rows) const { load_whole(p.k, k_, tile, rows); }
  __device__ void load_whole_v(const Params& p, int tile, Tile& rows) const { load_whole(p.v, v_, tile, rows); }
  __device__ void load_k(const Params& p, KeyTile tile, Tile& rows) const { load(p, p.k, k_, tile.number, rows); }
  __device__ void load_v(const Params& p, KeyTile tile, Tile& rows) const { load(p, p.v, v_, tile.number, rows); }

  // The keys that the warp's row of this lane's number sees.
  __device__ void visible(const Params& p, KeyTile tile, uint32_t (&words)[Shape::kWords]) const {
    const int row = item.tile * Shape::kRows + fresh_thread() / 32 * Shape::kWarpRows + lane_id() % Shape::kWarpRows;
    const int query = min(p.pack.div(row), item.queries - 1), first = tile.number * kKeys;
#pragma unroll
    for (uint32_t& word : words) word = p.mask.kind == Mask::kNone ? ~0u : 0;

    // Slices: the union of those that contain the lane's query.
    if (p.mask.kind == Mask::kSlices) {
      const Span queries{__shfl_sync(kWholeWarp, query, 0), __shfl_sync(kWholeWarp, query, 31)};
      p.mask.for_each_slice(queries, {first, first + kKeys - 1}, [&](const Slice& slice) {
        if (query < slice.q0 || query >= slice.q1) return;
#pragma unroll
        for (int i = 0; i < Shape::kWords; ++i)
          words[i] |= range_bits(slice.low(query), slice.high(query), first + 32 * i);
      });
    }

    // Other masks give their bits. The band and missing pages then take bits away.
#pragma unroll
    for (int i = 0; i < Shape::kWords; ++i) {
      const int key = first + 32 * i;
      if (p.mask.kind != Mask::kNone && p.mask.kind != Mask::kSlices)
        words[i] = p.mask.bits(item.sequence, item.unit, query, key);
      words[i] &= range_bits(low(p, query), high(p, query), key);
      if (p.page_table) words[i] &= __ballot_sync(kWholeWarp, find(p, key + lane_id()).x >= 0);
    }
  }

 private:
  // The band of keys that `causal` and the window leave to a query.
  __device__ int low(const Params& p, int query) const { return max(query + item.keys - item.queries - p.left, 0); }
  __device__ int high(const Params& p, int query) const {
    return min(query + item.keys - item.queries + p.right + 1, item.keys);
  }

  // The first tile from this number on that is not empty.
  __device__ KeyTile from(const Params& p, int number) const {
    uint32_t found = 2 * number + 1;  // with whether it is full in the lowest bit
    if (p.plan.words) {
#pragma unroll 1
      do {
        // Each lane searches one word of the plan, so the warp covers 1024 tiles at once.
        const int word = number / 32 + lane_id();
        const uint2 mine = words_[min(word, p.plan.count - 1)];
        const uint32_t left = mine.x & ~0u << (lane_id() ? 0 : number % 32), bit = (__ffs(left) - 1) % 32u;
        found = __reduce_min_sync(kWholeWarp, left ? (32 * word + bit) * 2 + (mine.y >> bit & 1) : INT32_MAX);
        number = (number / 32 + 32) * 32;
      } while (all_agree((found == INT32_MAX) & (number < end_)));
    }
    number = found / 2;
    return {number, all_agree(found % 2 & (number >= full_begin_) & (number < full_end_))};
  }

  // A key's page, or -1 if there is no such key, and its row there.
  __device__ int2 find(const Params& p, int key) const {
    int page = 0, row = key;
    if (p.page_table) {
      p.page_rows(page, row, item.first_key + min(key, item.keys - 1));
      page = pages_[page];
    }
    return {(key < item.keys) & (uint32_t(page) < p.pages) ? page : -1, row};
  }

  __device__ static void load_whole(const Heads& x, const uint16_t* start, int tile, Tile& rows) {
    const int first = fresh_thread() / kChunks, chunk = fresh_thread() % kChunks;
    const uint32_t stride = x.token_stride;
    const uint16_t* source = start + uint64_t{stride} * uint32_t(tile * kKeys + first) + 8 * chunk;
#pragma unroll
    for (uint32_t row = 0; row < kKeys; row += kRowsAtOnce) {
      copy_async<16>(rows.chunk(first + row % 8, chunk) + row / 8 * 8 * kChunks, source + uint64_t{stride} * row, true);
    }
  }

  // What does not exist arrives as zeros.
  __device__ void load(const Params& p, const Heads& x, const uint16_t* start, int tile, Tile& rows) const {
    const int first = fresh_thread() / kChunks, chunk = fresh_thread() % kChunks;
    if (all_agree(tile < whole_end_)) {
      load_whole(x, start, tile, rows);
    } else {
#pragma unroll 1
      for (int i = 0; i < kKeys; i += kRowsAtOnce) {
        const int row = first + i;
        const auto [page, token] = find(p, tile * kKeys + row);
        const bool exists = page >= 0 && 8 * chunk < p.results.dim;
        const uint16_t* source = start + page * x.batch_stride + token * x.token_stride + 8 * chunk;
        copy_async<16>(rows.chunk(row, chunk), exists ? source : x.data, exists);
      }
    }
  }

  const uint16_t *k_, *v_;
  const int* pages_;
  const uint2* words_;
  int begin_, end_, full_begin_, full_end_, whole_end_, run_end_;
};

}  // namespace attn::fwd
