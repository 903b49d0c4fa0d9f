// The warpgroup that decides what goes into each stage: an item's Q, and then at least one key tile.
#pragma once

#include "../common/signals.cuh"
#include "stage_writer.cuh"

namespace attn::mla {

template <int kDim>
class Gather {
  static constexpr int kPrefetchedTiles = 4;

  // A query's key tiles: those of the first pool, then those of the second.
  struct Tiles {
    int lengths[2];

    __device__ int of_pool(int pool) const { return (uint32_t(lengths[pool]) + kStageRows - 1) / kStageRows; }
    __device__ int pool(int tile) const { return tile >= of_pool(0); }
  };

 public:
  __device__ Gather(const Params& params, Memory<kDim>& shared) : p_(params), shared_(shared), writer_(shared) {}

  __device__ void run() {
    for (uint32_t number = blockIdx.x, turn = 0; number < p_.items; number += gridDim.x, ++turn) {
      const Item item = p_.item(number);
      const bool has_query = await(item.row);
      if (number + gridDim.x < p_.items) prefetch_start(p_.item(number + gridDim.x).row);
      copy_query(item, shared_.rotations[turn % Memory<kDim>::kTurns]);

      Tiles tiles{{uniform(p_.pools[0].length(item.row)), uniform(p_.pools[1].length(item.row))}};
      const uint32_t total = has_query ? tiles.of_pool(0) + tiles.of_pool(1) : 0;
      int share, longer;
      p_.splits(share, longer, total);
      int tile = item.split * share + min(item.split, longer);
      const int count = share + (item.split < longer), last = tile + max(count, 1) - 1;
      if (count == 0) tiles = {};

#pragma unroll 1
      for (int slot = slot_at(entry(item.row, tiles, tile)); tile <= last; ++tile) {
        const int next_slot = slot_at(entry(item.row, tiles, tile + 1));
        prefetch(entry(item.row, tiles, tile + kPrefetchedTiles));
        copy_keys(p_.pools[tiles.pool(tile)], slot, tile == last);
        slot = next_slot;
      }
    }
    writer_.drain();
  }

 private:
  __device__ static void prefetch(const void* address) {
    if (address) asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
  }

  template <class Question>
  __device__ bool ask_one_thread(Question question) {
    if (gather_thread() == 0) shared_.answer = question();
    meet<Meeting::kGather>();
    const bool answer = shared_.answer;
    meet<Meeting::kGather>();
    return answer;
  }

  // Whether the query became ready. Without it, an item selects nothing.
  __device__ bool await(int row) {
    if (!p_.signals.q_ready || row < p_.signals.ready_rows) return true;
    if (ask_one_thread([&] { return is_ready(p_.signals, row); })) return true;
    // The producer may in turn be waiting for earlier rows, so those must not be held up.
    writer_.drain();
    return ask_one_thread([&] { return await_query(p_.signals, row); });
  }

  // Asks for what the next item reads first. Acquiring its flag discards anything that came too early.
  __device__ void prefetch_start(int row) const {
    const int position = gather_thread() * kStageRows;
    if (position >= kPrefetchedTiles * kStageRows) return;
#pragma unroll
    for (const Pool& pool : p_.pools) {
      if (position < pool.width) prefetch(pool.indices + row * pool.index_stride + position);
      if (pool.lengths) prefetch(pool.length_of(row));
    }
    if (p_.q_rotation.positions) prefetch(p_.q_rotation.positions + row);
    if (p_.results.rotation.positions) prefetch(p_.results.rotation.positions + row);
  }

  __device__ void copy_query(const Item& item, typename Memory<kDim>::Rotations& rotations) {
#pragma unroll 1
    for (int half = 0; half <= has_second_half(p_, item); ++half) {
      writer_.claim();
      if (const uint32_t lane = gather_thread(); half == 0 && lane < 32) {
        const bool is_output = lane >= 16;
        const float* cos_sin = (is_output ? p_.results.rotation : p_.q_rotation).of(item.row);
        const int first = lane % 16 * 4;
        if (cos_sin) copy_async<16>((is_output ? rotations.out : rotations.q) + first, cos_sin + first, true);
        if (first == 0) (is_output ? rotations.has_out : rotations.has_q) = cos_sin;
      }
      const int head = item.first_head + half * kStageRows + gather_thread() / 4;
      const bool is_valid = head < p_.results.heads;
      writer_.copy_bf16(reinterpret_cast<const uint8_t*>(p_.q.at(item.row, is_valid ? head : 0)), is_valid);
      writer_.commit(false);
    }
  }

  // Where the index of this thread's row of a tile lies; null beyond the list.
  __device__ const int* entry(int row, const Tiles& tiles, int tile) const {
    const bool is_second = tiles.pool(tile);
    const Pool& pool = p_.pools[is_second];
    const uint32_t position = (tile - (is_second ? tiles.of_pool(0) : 0)) * kStageRows + gather_thread() / 4;
    const uint32_t length = is_second ? tiles.lengths[1] : tiles.lengths[0];
    return position < length ? pool.indices + row * pool.index_stride + position : nullptr;
  }

  __device__ static int slot_at(const int* entry) { return entry ? __ldca(entry) : -1; }

  __device__ void copy_keys(const Pool& pool, uint32_t slot, bool is_last) {
    const bool is_valid = slot < pool.slots;
    int page, row;
    pool.page_rows(page, row, is_valid ? slot : 0);
    // A row that is not valid is not read, but its address must still be one in global memory.
    const uint8_t* start = is_valid ? pool.cache + page * pool.page_bytes : reinterpret_cast<const uint8_t*>(p_.q.data);
    const uint8_t* source = start + row * pool.row_bytes;

    const uint32_t stage = writer_.claim(), valid = __ballot_sync(kWholeWarp, is_valid);
    const uint32_t thread = gather_thread();
    if (thread % 32 == 0) reinterpret_cast<uint32_t*>(&shared_.valid[stage])[thread / 32] = valid;
    if (thread == 0) shared_.is_last[stage] = is_last;
    if (pool.is_fp8) {
      const uint8_t* scales = kDim == 512 && is_valid ? start + pool.scales_offset + 8 * row : source + 512;
      writer_.copy_fp8(source, scales, is_valid);
    } else {
      writer_.copy_bf16(source, is_valid);
    }
    writer_.commit(pool.is_fp8);
  }

  const Params& p_;
  Memory<kDim>& shared_;
  StageWriter<kDim> writer_;
};

}  // namespace attn::mla
