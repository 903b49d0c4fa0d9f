// The warp that walks the lists and issues TMA.
//
// It takes 32 tiles at a time, and queues their loads of 64, 32 and 16 rows in that order, so none straddles two
// halves. Tiles of a ragged grid then cost the tensor cores and the exponentials only the rows that are loaded. What
// remains of a half is filled by a load from outside the tensor, which reads nothing and gives zeros.
#pragma once

#include "memory.cuh"

#include <cute/arch/copy_sm90_tma.hpp>

namespace attn::vsa {

template <class Shared>
class Loader {
 public:
  __device__ Loader(const Operands& operands, const Statistics* statistics, Shared& shared)
      : o_(operands), statistics_(statistics), shared_(shared) {}

  template <class Schedule>
  __device__ void run(const Schedule& schedule) {
    for (Work<Schedule> work(o_, schedule); work.advance();) {
      prefetch_resident(work.item);
      announce(Message::kItem, work.item);
      for (int first = 0; first < work.positions; first += 32) {
        enqueue(work.locate(first + lane_id()));
        fill_to(first + 32 < work.positions ? kHalfPages : kStepPages);
        drain(work.item.batch);
      }
    }
    announce(Message::kStop, {});
  }

 private:
  __device__ void prefetch_resident(const Item& item) const {
    const Place place = o_.resident_tiles.place(item.tile);
    for (int i = lane_id(); i < kTile * Shared::kHeadDim / kPanel; i += 32) {
      const Row row = o_.resident_tiles.row(place, i % kTile);
      for (int operand = 0; operand < Shared::kGroups && row.valid; ++operand) {
        const auto* line = o_.resident[operand].row<uint16_t>(item.batch, item.head, row.token) + i / kTile * kPanel;
        asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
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

  __device__ void write_pages(int first, const Place& place, Source source, uint64_t valid) {
    const int count = 1 << place.shape.size();
    for (int i = 0; i < count; ++i) {
      shared_.pages[first + i] = {place, source, uint16_t(valid >> kPageRows * i), uint16_t(i ? 0 : count)};
    }
  }

  __device__ void enqueue(Source source) {
    const Place place = source.tile < 0 ? Place{} : o_.streamed_tiles.place(source.tile);
#pragma unroll 1
    for (int size = kSizeClasses - 1; size >= 0; --size) {
      const bool is_ours = place.shape.content() && place.shape.size() == size;
      const uint32_t lanes = __ballot_sync(kWholeWarp, is_ours), before = __popc(lanes & ((1u << lane_id()) - 1));
      if (is_ours) write_pages(queued_ + (before << size), place, source, o_.streamed_tiles.valid_rows(place.shape));
      queued_ += __popc(lanes) << size;
    }
  }

  __device__ void fill_to(int multiple) {
    while (queued_ % multiple) {
      const uint32_t size = __ffs(queued_ | kHalfPages) - 1;
      if (lane_id() == 0) write_pages(queued_, {Shape::of(0, size), -kTile, 0, size}, {0, -1}, 0);
      queued_ += 1 << size;
    }
    __syncwarp();
  }

  // Loads the whole steps. At most a half remains, and moves to the front.
  __device__ void drain(int batch) {
    int first = 0;
    for (; first + kStepPages <= queued_; first += kStepPages) {
      load_step(batch, lane_id() < kStepPages ? shared_.pages[first + lane_id()] : Page{});
    }
    queued_ -= first;
    if (first && lane_id() < queued_) shared_.pages[lane_id()] = shared_.pages[first + lane_id()];
    __syncwarp();
  }

  // The first lanes have a page each.
  __device__ void load_step(int batch, const Page& page) {
    const uint32_t index = claim_message(), row = lane_id() * kPageRows;
    Barrier& posted = shared_.posted[index];
    if (lane_id() == 0) shared_.messages[index].kind = Message::kStep;
    if (lane_id() < kStepPages) shared_.messages[index].valid[lane_id()] = page.valid;
    if (Shared::kStatistics && page.loaded_pages && page.source.tile >= 0) {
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
      if (lane_id() == 0) loaded.arrive_expecting(sizeof(Stage<Shared::kHeadDim>));
      __syncwarp();
      for (int panel = 0; panel < Shared::kHeadDim / kPanel && page.loaded_pages; ++panel) {
        const Place& place = page.place;
        cute::SM90_TMA_LOAD_5D::copy(&tensor.maps[place.map()], loaded.handle(),
                                     uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL),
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
  int queued_ = 0;
};

}  // namespace attn::vsa
