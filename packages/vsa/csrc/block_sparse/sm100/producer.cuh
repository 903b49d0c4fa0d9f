// The warp that walks the lists and issues TMA.
#pragma once

#include "attn/common/cache_hints.cuh"
#include "pipeline.cuh"

#include <cute/arch/copy_sm90_tma.hpp>

namespace attn::vsa {

// It takes 32 tiles at a time, and queues their loads of 64, 32 and 16 rows in that order, so none straddles two
// halves. Tiles of a ragged grid then cost the tensor cores and the exponentials only the rows that are loaded. What
// remains of a half is filled by a load from outside the tensor, which reads nothing and gives zeros.
class PageQueue {
 public:
  __device__ explicit PageQueue(Page* pages) : pages_(pages) {}

  __device__ int halves() const { return (end_ - first_) / kHalfPages; }

  // Each lane brings a tile, or none. Before, at most one half may be left.
  __device__ void add(const Tiling& tiles, Source source, bool belongs) {
    __syncwarp();
    if (first_ && lane_id() < end_ - first_) pages_[lane_id()] = pages_[first_ + lane_id()];
    end_ -= first_, first_ = 0;
    __syncwarp();

    const Place place = belongs && source.tile >= 0 ? tiles.place(source.tile) : Place{};
#pragma unroll 1
    for (int size = kSizeClasses - 1; size >= 0; --size) {
      const bool is_ours = place.shape.content() && place.shape.size() == size;
      const uint32_t lanes = __ballot_sync(kWholeWarp, is_ours), before = __popc(lanes & ((1u << lane_id()) - 1));
      if (is_ours) write(end_ + (before << size), place, source, tiles.valid_rows(place.shape));
      end_ += __popc(lanes) << size;
    }
    while (end_ % kHalfPages) {
      const uint32_t size = __ffs(end_) - 1;
      if (lane_id() == 0) write(end_, nowhere(size), {0, -1}, 0);
      end_ += 1 << size;
    }
    __syncwarp();
  }

  // A lane's page of the next half, which is all zeros if there is none.
  __device__ Page take() {
    const int number = lane_id() % kHalfPages;
    if (first_ == end_) return {nowhere(kSizeClasses - 1), {0, -1}, 0, uint16_t(number ? 0 : kHalfPages)};
    first_ += kHalfPages;
    return pages_[first_ - kHalfPages + number];
  }

 private:
  __device__ static Place nowhere(uint32_t size) { return {Shape::of(0, size), -kTile, 0, size}; }

  __device__ void write(int first, const Place& place, Source source, uint64_t valid) {
    const int count = 1 << place.shape.size();
    for (int i = 0; i < count; ++i) {
      pages_[first + i] = {place, source, uint16_t(valid >> kPageRows * i), uint16_t(i ? 0 : count)};
    }
  }

  Page* pages_;
  int first_ = 0, end_ = 0;
};

template <class Shared>
class Producer {
 public:
  __device__ Producer(const Operands& operands, const Statistics* statistics, Shared& shared)
      : o_(operands), statistics_(statistics), shared_(shared) {}

  template <class Schedule>
  __device__ void run(const Schedule& schedule) {
    for (TileScheduler<Schedule, Shared::kTiles> work(o_, schedule); work.advance();) {
      prefetch_resident(work.item);
      announce(Message::kItem, work.item);
      if constexpr (Shared::kTiles == 1) {
        stream_list(work);
      } else {
        stream_both_lists(work);
      }
    }
    announce(Message::kStop, {});
  }

 private:
  __device__ void stream_list(const auto& work) {
    PageQueue queue(shared_.pages[0]);
    for (int first = 0; first < work.positions; first += 32) {
      queue.add(o_.streamed_tiles, work.locate(first + lane_id()), true);
      while (queue.halves() > (first + 32 < work.positions)) load_halves(work.item.batch, queue, queue);
    }
  }

  // A list is read on whenever its half of the lanes has nothing left. Common tiles are loaded as the first meets them.
  __device__ void stream_both_lists(const auto& work) {
    shared_.common.find(
        o_.streamed_tiles.tiles, work.positions, [&](int i) { return work.locate(i, 0).tile; },
        [&](int i) { return work.locate(i, 1).tile; });
    PageQueue of_first(shared_.pages[0]), of_second(shared_.pages[1]), of_both(shared_.pages[2]);
    for (int first = 0, second = 0;;) {
      if (!of_first.halves() && first < work.positions) {
        const Source source = work.locate(first + lane_id(), 0);
        const bool is_common = shared_.common.first_shares(source.tile);
        of_first.add(o_.streamed_tiles, source, !is_common), of_both.add(o_.streamed_tiles, source, is_common);
        while (of_both.halves()) load_step(work.item.batch, of_both.take(), true);
        first += 32;
      } else if (!of_second.halves() && second < work.positions) {
        const Source source = work.locate(second + lane_id(), 1);
        of_second.add(o_.streamed_tiles, source, !shared_.common.second_shares(source.tile));
        second += 32;
      } else if (of_first.halves() || of_second.halves()) {
        load_halves(work.item.batch, of_first, of_second);
      } else {
        return;
      }
    }
  }

  __device__ void load_halves(int batch, PageQueue& of_lower, PageQueue& of_upper) {
    const Page lower = of_lower.take(), upper = of_upper.take();
    load_step(batch, lane_id() < kHalfPages ? lower : upper, false);
  }

  // Two operands of one tile, or one of two.
  __device__ void prefetch_resident(const Item& item) const {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int tile = item.tile + which % Shared::kTiles;
      if (tile >= o_.resident_tiles.tiles) return;
      const Place place = o_.resident_tiles.place(tile);
      for (int i = lane_id(); i < kTile * Shared::kHeadDim / kPanel; i += 32) {
        const Row row = o_.resident_tiles.row(place, i % kTile);
        const auto* start =
            o_.resident[which / Shared::kTiles].template row<uint16_t>(item.batch, item.head, row.token);
        if (row.valid) asm volatile("prefetch.global.L2 [%0];" ::"l"(start + i / kTile * kPanel));
      }
    }
  }

  __device__ uint32_t claim_message() {
    const auto message = messages_.take();
    shared_.read[message.index].wait(message.parity ^ 1);
    return message.index;
  }

  __device__ void announce(Message::Kind kind, const Item& item) {
    const uint32_t index = claim_message();
    if (lane_id() == 0) shared_.messages[index].kind = kind, shared_.messages[index].item = item;
    shared_.posted[index].arrive();
  }

  // The first lanes have a page each.
  __device__ void load_step(int batch, const Page& page, bool is_common) {
    const int pages = is_common ? kHalfPages : kStepPages;
    const bool loads = lane_id() < pages && page.loaded_pages;
    const uint32_t index = claim_message(), row = lane_id() * kPageRows;
    Barrier& posted = shared_.posted[index];
    if (lane_id() == 0) shared_.messages[index].kind = Message::kStep, shared_.messages[index].is_common = is_common;
    if (lane_id() < kStepPages) shared_.messages[index].valid[lane_id()] = page.valid;
    if (Shared::kStatistics && loads && page.source.tile >= 0) {
      const int64_t flat_head = batch * o_.heads + page.source.head;
      const Statistics& theirs = statistics_[flat_head * o_.streamed_tiles.tiles + page.source.tile];
      StepStatistics& ours = shared_.statistics[index];
      const uint32_t bytes = page.loaded_pages * kPageRows * sizeof(float);
      posted.arrive_expecting(2 * bytes);
      cute::SM90_BULK_COPY_G2S::copy(theirs.lse_log2, posted.handle(), ours.lse_log2 + row, bytes);
      cute::SM90_BULK_COPY_G2S::copy(theirs.delta, posted.handle(), ours.delta + row, bytes);
    } else {
      posted.arrive();
    }

#pragma unroll
    for (const TileMaps& tensor : o_.streamed) {
      const auto stage = stages_.take();
      Barrier& loaded = shared_.loaded[stage.index];
      shared_.free[stage.index].wait(stage.parity ^ 1);
      __syncwarp();
      if (lane_id() == 0) loaded.arrive_expecting(sizeof(Stage<Shared::kHeadDim>) / kStepPages * pages);
      __syncwarp();
      for (int panel = 0; panel < Shared::kHeadDim / kPanel && loads; ++panel) {
        const Place& place = page.place;
        cute::SM90_TMA_LOAD_5D::copy(&tensor.maps[place.map()], loaded.handle(), kEvictNormal,
                                     shared_.stages[stage.index].panels[panel][row], panel * kPanel, place.x, place.y,
                                     place.z(), tensor.plane(batch, page.source.head));
      }
    }
    __syncwarp();
  }

  const Operands& o_;
  const Statistics* statistics_;
  Shared& shared_;
  Cursor<kMessages> messages_;
  Cursor<Shared::kStages> stages_;
};

}  // namespace attn::vsa
