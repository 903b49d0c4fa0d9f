// Merges the block lists of up to three query tiles into one sequence of loads, on one warp.
//
// A key tile that several consumers list is loaded once. The plain ascending union would starve one
// consumer while another works through a run of its own tiles, so the loads are dealt in rounds that
// give every consumer one tile:
//
//   1. Each consumer's list becomes a bitmap. That also sorts it.
//   2. The bitmaps become four ascending buckets: the shared tiles, and each consumer's own.
//   3. A round takes at most one shared tile, and one own tile for each consumer that does not list it.
//      The rounds with a shared tile are spread evenly among the others.
//
// All four buckets so drain at an even pace. Every CTA sweeps a head's keys in nearly ascending order,
// which keeps them in L2. No step is serial in the entries: beside three busy consumer warps, this warp
// issues only about one instruction in twelve clocks.
#pragma once

#include "pipeline.cuh"

namespace attn::vsa {

// In shared memory. The item is there too, because the scheduler may have only 32 registers.
struct SchedulerState {
  // Key tiles planned at once. Longer sequences take several passes over the lists.
  static constexpr int kWindowBits = 12, kWindow = 1 << kWindowBits, kWords = kWindow / 32;

  alignas(16) uint32_t bitmaps[kMostConsumers][kWords];
  uint16_t buckets[kWindow];  // end to end; consumers << kWindowBits | tile within the window
  Item item;
};

template <int kConsumers>
class TileScheduler {
  static constexpr int kWindowBits = SchedulerState::kWindowBits, kWindow = SchedulerState::kWindow;
  static constexpr int kBuckets = 1 + kMostConsumers;  // bucket 0 is the shared one
  static constexpr int kRoundsPerBatch = 32 / kBuckets;
  static_assert(kWindowBits + kMostConsumers <= 16, "an entry of a bucket has 16 bits");
  static_assert(kBuckets == 4, "the lanes form an 8 x 4 grid");

 public:
  __device__ TileScheduler(const Mainloop& mainloop, Pipeline& pipeline, SchedulerState& state)
      : p_(mainloop), writer_(pipeline), s_(state) {}

  __device__ void run() {
    for (int number = blockIdx.x; number < p_.schedule.items; number = next_number()) {
      __syncwarp();
      if (lane_id() == 0) s_.item = locate(number);
      __syncwarp();
      prefetch_lists();
      push_queries();
#pragma unroll 1
      for (int window = 0; window < p_.keys.tiles; window += kWindow) {
        mark_lists(window);
        distribute(window);
      }
    }
    writer_.push(s_.item, {Shape::of(kStop, 0)}, lane_id() == 0 ? (1 << kConsumers) - 1 : 0);
  }

 private:
  __device__ int next_number() const {
    if (!p_.next_item) return gridDim.x + s_.item.number;
    return gridDim.x + uniform(lane_id() == 0 ? atomicAdd(p_.next_item, 1) : 0);
  }

  __device__ Item locate(int number) const {
    const Schedule& schedule = p_.schedule;
    const int after_lead = number - schedule.lead_items;
    const int width = after_lead < schedule.wide_items ? kConsumers : schedule.tail_width;
    int flat_head, cut, batch, head;
    if (after_lead < 0) {
      schedule.lead_items_per_head(flat_head, cut, number);
    } else if (after_lead < schedule.wide_items) {
      schedule.wide_items_per_head(flat_head, cut, after_lead);
    } else {
      schedule.tail_items_per_head(flat_head, cut, after_lead - schedule.wide_items + schedule.tail_start);
    }
    p_.heads(batch, head, flat_head);
    const int first_tile = cut * width + (after_lead < 0 ? 0 : schedule.lead_tiles);
    return {.number = number,
            .batch = batch,
            .head = head,
            .kv_head = p_.heads_per_kv_head.div(head),
            .first_tile = first_tile,
            .width = min(width, (after_lead < 0 ? schedule.lead_tiles : p_.queries.tiles) - first_tile)};
  }

  __device__ int block_of(int consumer) const { return (s_.item.first_tile + consumer) >> p_.queries.tile_shift; }

  // Asks for the start of everything that the item reads, so that the latencies overlap.
  __device__ void prefetch_lists() const {
    const auto prefetch = [](const int* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); };
    const int consumer = lane_id() / 8, entry = lane_id() % 8 * 8;
    const Lists& lists = p_.lists;
    if (consumer >= s_.item.width) {
      if (p_.keys.block_lengths && entry < p_.keys.blocks()) prefetch(p_.keys.block_lengths + entry);
    } else if (const int row = block_of(consumer) - lists.dense_blocks; row >= 0) {
      if (entry < lists.max_count) prefetch(lists.indices.row<int>(s_.item.batch, s_.item.head, row) + entry);
      if (lists.counts.data) prefetch(lists.counts.row<int>(s_.item.batch, s_.item.head, row));
    }
  }

  __device__ void push_queries() {
    const int consumer = lane_id();
    Place place = consumer < s_.item.width ? p_.queries.place(s_.item.first_tile + consumer) : Place{};
    const uint32_t consumers = __ballot_sync(kWholeWarp, place.shape.content());
    if (consumer == 0) s_.item.consumers = consumers;
    __syncwarp();
    place.shape = Shape::of(kQuery, place.shape.size());
    writer_.push(s_.item, place, consumers & 1 << consumer);
  }

  // Pushes one key tile per lane, except where `consumers` is empty or the tile has no valid row.
  __device__ void push_keys(uint32_t consumers, int tile) {
    const Place place = consumers && tile < p_.keys.tiles ? p_.keys.place(tile) : Place{};
    writer_.push(s_.item, place, place.shape.content() ? consumers : 0);
  }

  __device__ void mark_lists(int window) {
#pragma unroll
    for (int consumer = 0; consumer < kMostConsumers; ++consumer) {
      static_assert(SchedulerState::kWords == 4 * 32);
      reinterpret_cast<uint4*>(s_.bitmaps[consumer])[lane_id()] = {};
    }
    __syncwarp();
#pragma unroll 1
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      if (!(s_.item.consumers >> consumer & 1)) continue;
      if (block_of(consumer) < p_.lists.dense_blocks) {
        mark_all(consumer, window);
        continue;
      }
      const int* list = p_.lists.entries(s_.item.batch, s_.item.head, block_of(consumer));
      const int count = p_.lists.count(s_.item.batch, s_.item.head, block_of(consumer));
      const auto entry = [&](int start) { return start + lane_id() < count ? __ldg(list + start + lane_id()) : -1; };
      int block = entry(0), ahead = entry(32);
#pragma unroll 1
      for (int start = 0; start < count; start += 32) {
        const int fetched = entry(start + 64);
        mark(consumer, block, window);
        block = ahead, ahead = fetched;
      }
    }
    __syncwarp();
  }

  __device__ void mark_all(int consumer, int window) {
    const int tiles = min(kWindow, p_.keys.tiles - window);
#pragma unroll 1
    for (int word = lane_id(); 32 * word < tiles; word += 32) {
      s_.bitmaps[consumer][word] = ~0u >> max(0, 32 * (word + 1) - tiles);
    }
  }

  // Marks one block per lane. A block that is marked already counts again, so it goes out at once.
  __device__ void mark(int consumer, uint32_t block, int window) {
    const uint32_t offset = (block << p_.keys.tile_shift) - window;
    const int tiles = 1 << p_.keys.tile_shift;
    bool repeated = false;
    if (block < uint32_t(p_.keys.blocks()) && offset < kWindow) {
      const uint32_t bits = ((1u << tiles) - 1) << offset % 32;
      repeated = atomicOr(&s_.bitmaps[consumer][offset / 32], bits) & bits;
    }
    if (__any_sync(kWholeWarp, repeated)) {
#pragma unroll 1
      for (int i = 0; i < tiles; ++i) push_keys(repeated << consumer, window + offset + i);
    }
  }

  // The tiles of one bitmap word that belong in this bucket.
  __device__ uint32_t bucket_bits(int bucket, int word) const {
    const uint32_t a = s_.bitmaps[0][word], b = s_.bitmaps[1][word], c = s_.bitmaps[2][word];
    const uint32_t shared = (a & b) | (a & c) | (b & c);
    return bucket == 0 ? shared : (bucket == 1 ? a : bucket == 2 ? b : c) & ~shared;
  }

  // The lanes form an 8 x 4 grid. A column works on one bucket; a row on one part of the window while
  // the buckets are filled, and on one round while they are dealt.
  __device__ void distribute(int window) {
    const int bucket = lane_id() % kBuckets, row = lane_id() / kBuckets;
    const int words_per_row =
        (min(kWindow, p_.keys.tiles - window) + 32 * kRoundsPerBatch - 1) / (32 * kRoundsPerBatch);
    const int first_word = row * words_per_row, last_word = first_word + words_per_row;

    // Count each bucket's tiles, and take prefix sums down the columns.
    int mine = 0, listed = 0;
#pragma unroll 1
    for (int word = first_word; word < last_word; ++word) {
      mine += __popc(bucket_bits(bucket, word));
      listed += __popc(bucket == 0 ? bucket_bits(0, word) : s_.bitmaps[bucket - 1][word]);
    }
    int up_to_mine = mine;
#pragma unroll
    for (int distance = kBuckets; distance < 32; distance *= 2) {
      const int above = __shfl_up_sync(kWholeWarp, up_to_mine, distance);
      if (lane_id() >= distance) up_to_mine += above;
      listed += __shfl_xor_sync(kWholeWarp, listed, distance);
    }
    // The longest list, or the shared bucket if that is longer.
    const uint32_t rounds = __reduce_max_sync(kWholeWarp, listed);
    const uint32_t shared_tiles = __shfl_sync(kWholeWarp, up_to_mine, 32 - kBuckets);
    int next = 0, end = 0;  // what is left of this column's bucket
#pragma unroll
    for (int other = 0; other < kBuckets; ++other) {
      const int size = __shfl_sync(kWholeWarp, up_to_mine, 32 - kBuckets + other);
      if (other < bucket) next += size;
      if (other <= bucket) end += size;
    }

    // Write the buckets end to end.
    fill_bucket(bucket, first_word, last_word, next + up_to_mine - mine);
    __syncwarp();

    // Emit eight rounds at a time.
    const uint32_t column = 0x11111111u << bucket;
#pragma unroll 1
    for (uint32_t round = row; round - row < rounds; round += kRoundsPerBatch) {
      const uint32_t shared_rank = round * shared_tiles / rounds;
      const bool has_shared = round < rounds && (round + 1) * shared_tiles >= (shared_rank + 1) * rounds;
      const uint32_t shared_consumers = has_shared ? s_.buckets[shared_rank] >> kWindowBits : 0;
      const bool takes = bucket == 0 ? has_shared : !(shared_consumers >> (bucket - 1) & 1);
      const uint32_t takers = __ballot_sync(kWholeWarp, takes) & column;
      const int at = next + __popc(takers & cuda::ptx::get_sreg_lanemask_lt());
      const uint32_t entry = takes && at < end ? s_.buckets[at] : 0;
      next += __popc(takers);
      push_keys(entry >> kWindowBits, window + entry % kWindow);
    }
  }

  __device__ void fill_bucket(int bucket, int first_word, int last_word, int at) {
#pragma unroll 1
    for (int word = first_word; word < last_word; ++word) {
      const uint32_t a = s_.bitmaps[0][word], b = s_.bitmaps[1][word], c = s_.bitmaps[2][word];
      for (uint32_t bits = bucket_bits(bucket, word); bits; bits &= bits - 1) {
        const int bit = __ffs(bits) - 1;
        const uint32_t consumers = (a >> bit & 1) | (b >> bit & 1) << 1 | (c >> bit & 1) << 2;
        s_.buckets[at++] = consumers << kWindowBits | word * 32 + bit;
      }
    }
  }

  const Mainloop& p_;
  Pipeline::Writer<kConsumers> writer_;
  SchedulerState& s_;
};

}  // namespace attn::vsa
