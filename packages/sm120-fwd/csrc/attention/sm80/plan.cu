// Classes each tile as empty, full or partial. A warp takes a tile of queries, and each lane a tile of keys.
// A tile that only several slices fill together counts as partial, which costs time and nothing else.
#include "masks.cuh"

namespace attn::fwd {
namespace {

constexpr int kThreads = 128;

struct Params {
  Mask mask;
  Plan plan;
  int64_t items;
  int heads, tiles, queries, keys, tile_rows, tile_keys, pack;
};

__global__ void __launch_bounds__(kThreads) attention_plan(const __grid_constant__ Params p) {
  const int64_t item = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / 32, flat_tile = item / p.plan.count;
  if (item >= p.items) return;
  const int word = item % p.plan.count, tile = flat_tile % p.tiles;
  const int head = flat_tile / p.tiles % p.heads, batch = flat_tile / p.tiles / p.heads;
  const Span queries{tile * p.tile_rows / p.pack, min(((tile + 1) * p.tile_rows - 1) / p.pack, p.queries - 1)};
  const int first = (32 * word + lane_id()) * p.tile_keys, end = min(first + p.tile_keys, p.keys);

  bool sees_any = false, sees_all = p.mask.kind != Mask::kSlices;
  if (p.mask.kind == Mask::kSlices) {
    // A slice is convex, so its corners decide.
    const Span keys{32 * word * p.tile_keys, 32 * (word + 1) * p.tile_keys - 1};
    p.mask.for_each_slice(queries, keys, [&](const Slice& slice) {
      const int top = max(queries.first, slice.q0), bottom = min(queries.last, slice.q1 - 1);
      sees_any |= top <= bottom && slice.low(top) < end && slice.high(bottom) > first;
      sees_all |=
          top == queries.first && bottom == queries.last && slice.low(bottom) <= first && slice.high(top) >= end;
    });
  } else {
    // Other masks are read 32 keys at a time, for one query of each block.
    const int step = p.mask.block_queries.divisor;
    for (int query = queries.first / step * step; query <= queries.last; query += step) {
      for (int key = first; key < end; key += 32) {
        const uint32_t there = range_bits(0, end, key), seen = p.mask.bits(batch, head, query, key) & there;
        sees_any |= seen != 0, sees_all &= seen == there;
      }
    }
  }

  // A word of the plan has a bit for each tile that is not empty, and one for each that is full.
  const uint32_t any = __ballot_sync(kWholeWarp, sees_any && first < end), all = __ballot_sync(kWholeWarp, sees_all);
  if (lane_id() == 0) p.plan.of_tile(batch, head, tile)[word] = {any, any & all};
}

// A tile has `tile_rows` pairs of a query and one of `pack` heads.
void plan(Tensor mask, Tensor words, int kind, int block_queries, int block_keys, int queries, int keys, int tile_rows,
          int tile_keys, int pack) {
  const int64_t items = words.size(0) * words.size(1) * words.size(2) * (words.size(3) / 2);
  const Params params{Mask::of(kind, mask, block_queries, block_keys),
                      Plan::of(words),
                      items,
                      int(words.size(1)),
                      int(words.size(2)),
                      queries,
                      keys,
                      tile_rows,
                      tile_keys,
                      pack};
  launch<attention_plan, kThreads, 0>(Target(words), divide_up(items, kThreads / 32), params);
}

}  // namespace
}  // namespace attn::fwd

TVM_FFI_DLL_EXPORT_TYPED_FUNC(plan, attn::fwd::plan);
