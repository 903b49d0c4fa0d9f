// From a query's indices to the addresses of its rows.
#pragma once

#include "stage.cuh"

namespace attn::mla {

// A warp looks after eight rows of each stage, and can find them for four tiles at once: one row a lane.
inline constexpr int kBatchTiles = 4;
__device__ inline uint32_t row_of(uint32_t thread) { return thread / 32 * 8 + thread % 8; }

struct Rows {
  const uint8_t *data, *scales;  // of this lane's row; in global memory even if that is not valid
  uint32_t valid;                // a bit for each lane

  // An invalid slot gets a harmless address, and no bit in the mask.
  template <int kDim>
  __device__ static Rows of(const Params& p, const Pool& pool, uint32_t slot) {
    const bool is_valid = slot < pool.slots;
    int page, row;
    pool.page_rows(page, row, is_valid ? slot : 0);
    const uint8_t* start = is_valid ? pool.cache + page * pool.page_bytes : reinterpret_cast<const uint8_t*>(p.q.data);
    const uint8_t* data = start + pool.layout.data_of(row);
    const uint8_t* scales = kDim == 512 && is_valid ? start + pool.layout.scales_of(row) : data + 512;
    return {data, scales, __ballot_sync(kWholeWarp, is_valid)};
  }
};

// An item's key tiles. A query has those of the first pool and then those of the second, each in steps of kTogether.
template <uint32_t kTogether>
struct Tiles {
  int lengths[2], next, last;

  // This split's share of the query's steps. A split that gets none still has one, fully masked.
  __device__ static Tiles of(const Params& p, const Item& item, bool has_query = true) {
    Tiles tiles{{uniform(p.pools[0].length(item.row)), uniform(p.pools[1].length(item.row))}};
    const uint32_t total = has_query ? tiles.of_pool(0) + tiles.of_pool(1) : 0;
    int share, longer;
    p.splits(share, longer, total / kTogether);
    const int count = share + (item.split < longer);
    tiles.next = (item.split * share + min(item.split, longer)) * kTogether;
    tiles.last = tiles.next + max(count, 1) * int(kTogether) - 1;
    if (count == 0) tiles.lengths[0] = tiles.lengths[1] = 0;
    return tiles;
  }

  __device__ int of_pool(int pool) const {
    return (uint32_t(lengths[pool]) + kTogether * kStageRows - 1) / (kTogether * kStageRows) * kTogether;
  }
  __device__ int pool(int tile) const { return tile >= of_pool(0); }

  // Of this lane's row; -1 beyond the list.
  __device__ int slot(const Params& p, int row, int tile) const {
    const bool is_second = pool(tile);
    const Pool& pool = p.pools[is_second];
    const uint32_t position = (tile - (is_second ? of_pool(0) : 0)) * kStageRows + row_of(fresh_thread());
    const uint32_t length = is_second ? lengths[1] : lengths[0];
    return position < length ? __ldca(pool.indices + row * pool.index_stride + position) : -1;
  }
};

}  // namespace attn::mla
