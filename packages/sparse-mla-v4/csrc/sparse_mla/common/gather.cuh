// The warpgroup that decides what goes into each stage: an item's Q, and then at least one step of key tiles.
#pragma once

#include "signals.cuh"
#include "stage_writer.cuh"

namespace attn::mla {

// `Formats` are the quantised ones that it can meet.
template <class Ring, class... Formats>
class Gather {
  static constexpr uint32_t kTogether = Ring::kStepStages;

 public:
  __device__ Gather(const Params& params, Ring& ring) : p_(params), ring_(ring), writer_(ring) {}

  __device__ __forceinline__ void run() {
    for (uint32_t number = Ring::first_item(), turn = 0;; number += Ring::item_stride(), ++turn) {
      // A late query's producer may in turn be waiting for earlier rows, so those must not be held up.
      const Item item = Ring::item(p_, number);
      const bool goes_on = number < p_.items && has_arrived(item.row);
      if (!goes_on) writer_.drain();
      if (number >= p_.items) return;

      // An item whose query never comes selects nothing.
      auto tiles = Tiles<kTogether>::of(p_, item, goes_on || arrives_in_time(item.row));
      const auto of_lane = [](int first_tile) { return first_tile + int(fresh_thread() % 32 / 8); };

      // Loads return in order, so each is asked for before the copies that would hold it up.
      int &tile = tiles.next, last = tiles.last, slot = tiles.slot(p_, item.row, of_lane(tile));
      copy_query(item, ring_.rotations(turn));
#pragma unroll 1
      while (tile <= last) {
        const Rows rows = Rows::of<Ring::kDim>(p_, p_.pools[tiles.pool(of_lane(tile))], slot);
        slot = tiles.slot(p_, item.row, of_lane(tile + kBatchTiles));
        const uint32_t next = number + Ring::item_stride();
        if (tile + kBatchTiles > last && next < p_.items) prefetch_indices(p_.item(next).row);
#pragma unroll 1
        for (int of_batch = 0; of_batch < kBatchTiles && tile <= last; ++of_batch, ++tile) {
          if (of_batch % kTogether != Ring::gather_group()) continue;
          copy_keys(rows, of_batch, p_.pools[tiles.pool(tile)].layout.format, tile == last);
        }
      }
    }
  }

 private:
  // Whether both CTAs of a pair say yes. They must, or they would disagree on an item's steps.
  __device__ bool both_say(bool is_yes) {
    if constexpr (Ring::kCtas > 1) {
      volatile uint32_t* vote = &ring_.votes[++questions_ % 2];
      *static_cast<volatile uint32_t*>(__cluster_map_shared_rank(const_cast<uint32_t*>(vote), 1 - Ring::side())) =
          2 * questions_ + is_yes;
      while (*vote >> 1 != (questions_ & INT32_MAX)) __nanosleep(100);
      return is_yes && *vote % 2;
    }
    return is_yes;
  }

  // One thread answers for all that gather.
  template <class Question>
  __device__ bool ask_one_thread(Question question) {
    if (fresh_thread() == 0 && Ring::gather_group() == 0) ring_.answer = both_say(question());
    sync<NamedBarrier::kGather, kTogether>();
    const bool answer = ring_.answer;
    sync<NamedBarrier::kGather, kTogether>();
    return answer;
  }

  __device__ bool has_arrived(int row) {
    if (!p_.signals.q_ready || row < p_.signals.ready_rows) return true;
    return ask_one_thread([&] { return is_ready(p_.signals, row); });
  }

  __device__ bool arrives_in_time(int row) {
    return ask_one_thread([&] { return await_query(p_.signals, row); });
  }

  // Brings a query's first 2048 indices into L2, for each pool.
  __device__ void prefetch_indices(int row) const {
    const int thread = fresh_thread(), position = thread % 64 * 32;
    const Pool& pool = p_.pools[thread / 64];
    const int* line = pool.indices + row * pool.index_stride + position;
    if (position < pool.width) asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
  }

  // Each CTA of a pair needs both sides of its heads.
  __device__ void copy_query(const Item& item, Rotations& rotations) {
    const int head = item.first_head + fresh_thread() % 32 / 8 * kStageRows + row_of(fresh_thread());
    const bool is_valid = head < item.end_head;
    const Rows rows{.data = reinterpret_cast<const uint8_t*>(p_.q.at(item.row, is_valid ? head : 0)),
                    .valid = __ballot_sync(kWholeWarp, is_valid)};
#pragma unroll 1
    for (int stage = Ring::gather_group(); stage < (kTogether > 1 ? 2 * int(Ring::kCtas) : 1 + has_second_half(item));
         stage += kTogether) {
      writer_.claim();
      if (const uint32_t lane = fresh_thread(); stage == 0 && lane < 32) {
        const bool is_output = lane >= 16;
        const float* cos_sin = (is_output ? p_.results.rotation : p_.q_rotation).of(item.row);
        const int first = lane % 16 * 4;
        if (cos_sin) copy_async<16>((is_output ? rotations.out : rotations.q) + first, cos_sin + first, true);
        if (first == 0) (is_output ? rotations.has_out : rotations.has_q) = cos_sin;
      }
      Ring::kCtas > 1 ? writer_.copier().copy_bf16(rows, stage % 2, stage / 2)
                      : writer_.copier().copy_bf16(rows, stage);
      writer_.commit(Format::kBf16);
    }
  }

  // Fills the next stage with a tile of keys, its mask, and whether it ends the item.
  __device__ void copy_keys(const Rows& rows, int of_batch, Format format, bool is_last) {
    TileInfo& info = ring_.infos[writer_.claim()];
    const uint32_t thread = fresh_thread();
    if (thread % 32 == 0) reinterpret_cast<uint8_t*>(&info.valid)[thread / 32] = rows.valid >> 8 * of_batch;
    if (thread == 0) info.is_last = is_last;
    writer_.copier().copy(rows, of_batch, format);
    writer_.commit(format);
  }

  const Params& p_;
  Ring& ring_;
  StageWriter<Ring, Formats...> writer_;
  uint32_t questions_ = 0;
};

template <class... Formats, class Ring>
__device__ __forceinline__ void gather(const Params& p, Ring& ring) {
  Gather<Ring, Formats...>(p, ring).run();
}

}  // namespace attn::mla
