// The mainloop of the three attention kernels for SM100 and SM103. A persistent CTA takes one 64-row tile at a time and
// keeps it in tensor memory, while the tiles that it is paired with stream past, 128 rows a step. An MMA of 64 rows
// would use half of the tensor core, so each half of the lanes works on its own 64 of those rows, and the halves'
// sums are merged at the end. No sum's order depends on timing.
//
//   Warps      Role      Work
//   4 a group  consumer  a thread has one row of one half: it turns scores into factors, and writes the results
//   next       MMA       one thread issues tcgen05.mma; the warp owns tensor memory
//   last       producer  takes items, walks their lists, posts messages and issues TMA
//
//   Barrier             Signalled by   Awaited by     Arrivals     Meaning
//   posted[m]           producer       consumer, MMA  32 + bytes   message m, and a step's statistics, are there
//   read[m]             consumer, MMA  producer       threads + 1  message m is no longer needed
//   loaded[s]           producer       MMA            1 + bytes    stage s holds an operand of a step
//   free[s]             commit         producer       1            its last MMA is complete
//   resident_ready      consumer       MMA            threads      the tile is in place, and the last sums are read
//   scores_ready        commit         consumer       1            S is there, and all earlier MMAs are complete
//   weights_ready       consumer       MMA            threads      S is read, and P has taken its place
//   grad_weights_ready  commit         consumer       1            dP is there
//   grad_scores_ready   consumer       MMA            threads      dS has taken its place
//   sums_ready          commit         consumer       1            the item's MMAs are complete
//
// An MMA may overwrite the factors of an earlier one with no barrier between, since they run in order.
#pragma once

#include <cuda/ptx>

#include "attn/common/floats.cuh"
#include "attn/sm100/tcgen05.cuh"
#include "tile_scheduler.cuh"

#include <cute/arch/copy_sm90_tma.hpp>
#include <cute/arch/cluster_sm90.hpp>

namespace attn::vsa {

// A step takes 128 streamed rows, 64 for each half of tensor memory's lanes. Tiles are packed into it by pages.
inline constexpr int kStepRows = 2 * kTile, kPageRows = 16, kStepPages = kStepRows / kPageRows,
                     kHalfPages = kStepPages / 2;
inline constexpr int kMessages = 4, kGroupThreads = 128;

// A place in a ring, and the parity of the phase that fills it.
template <int kSize>
struct Cursor {
  uint32_t index = 0, parity = 0;

  __device__ Cursor take() {
    const Cursor present = *this;
    if (++index == kSize) index = 0, parity ^= 1;
    return present;
  }
};

// One operand's rows of a step, in panels of kPanel channels with the 128-byte swizzle.
template <int kHeadDim>
struct alignas(1024) Stage {
  uint8_t panels[kHeadDim / kPanel][kStepRows][2 * kPanel];

  // As B of the step-th MMA of a sum over the channels, or over each half's rows.
  __device__ uint64_t channels(int step) const { return tcgen05::descriptor(&panels[step / 4][0][step % 4 * 32]); }
  __device__ uint64_t rows(int panel, int step) const {
    return tcgen05::descriptor(panels[panel][step * 16], kTile * 2 * kPanel);
  }
};

// What the producer tells the other warps.
struct alignas(16) Message {
  enum Kind { kStep, kItem, kStop };  // the last two also end the item before

  uint16_t valid[kStepPages];  // a bit for each row of a step
  Item item;
  Kind kind;
};

// In the producer's queue. A tile's load belongs to its first page.
struct alignas(16) Page {
  Place place;
  Source source;
  uint16_t valid, loaded_pages;
};

// Those of a step's query rows, in the order of `Statistics::slot`.
struct alignas(16) StepStatistics {
  float lse_log2[kStepRows], delta[kStepRows];
};

template <int kHeadDim_, int kRingBytes, int kGroups_, bool kStatistics_>
struct Memory {
  static constexpr int kHeadDim = kHeadDim_, kGroups = kGroups_, kStages = kRingBytes / sizeof(Stage<kHeadDim>);
  static constexpr int kConsumerThreads = kGroups * kGroupThreads, kThreads = kConsumerThreads + 64;
  static constexpr bool kStatistics = kStatistics_;

  Stage<kHeadDim> stages[kStages];
  float4 exchange[kGroups][4][kGroupThreads];
  StepStatistics statistics[kStatistics ? kMessages : 1];
  Page pages[32 * kHalfPages + kStepPages];
  Message messages[kMessages];
  Barrier posted[kMessages], read[kMessages], loaded[kStages], free[kStages];
  Barrier resident_ready, scores_ready, weights_ready, grad_weights_ready, grad_scores_ready, sums_ready;
  uint32_t tensor_memory;

  __device__ void init() {
    for (int i = 0; i < kMessages; ++i) posted[i].init(32), read[i].init(kConsumerThreads + 1);
    for (int i = 0; i < kStages; ++i) loaded[i].init(1), free[i].init(1);
    resident_ready.init(kConsumerThreads), weights_ready.init(kConsumerThreads),
        grad_scores_ready.init(kConsumerThreads);
    scores_ready.init(1), grad_weights_ready.init(1), sums_ready.init(1);
  }
};

// The warp that walks the lists and issues TMA.
//
// It takes 32 tiles at a time, and queues their loads of 64, 32 and 16 rows in that order, so none straddles two
// halves. Tiles of a ragged grid then cost the tensor cores and the exponentials only the rows that are loaded. What
// remains of a half is filled by a load from outside the tensor, which reads nothing and gives zeros.
template <class Shared>
class Producer {
 public:
  __device__ Producer(const Operands& operands, const Statistics* statistics, Shared& shared)
      : o_(operands), statistics_(statistics), shared_(shared) {}

  template <class Schedule>
  __device__ void run(const Schedule& schedule) {
    for (TileScheduler<Schedule> work(o_, schedule); work.advance();) {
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

// The thread that drives the tensor core: what its schedules are made of.
template <class T, class Shared>
class MmaIssuer {
 public:
  __device__ explicit MmaIssuer(Shared& shared) : shared_(shared), base_(shared.tensor_memory) {}

  // For each item `schedule.step(first)` for each of its steps, and then `schedule.flush()` if it had any.
  template <class Schedule>
  __device__ void run(Schedule& schedule) {
    Message::Kind kind = next_message();
    for (uint32_t parity = 0; kind == Message::kItem; parity ^= 1) {
      tcgen05::wait(shared_.resident_ready, parity);
      bool first = true;
      for (; (kind = next_message()) == Message::kStep; first = false) schedule.step(first);
      if (!first) schedule.flush();
      tcgen05::commit(shared_.sums_ready);
    }
  }

  // The next stage, once it is loaded.
  __device__ uint32_t next_stage() {
    const auto stage = stages_.take();
    tcgen05::wait(shared_.loaded[stage.index], stage.parity);
    return stage.index;
  }

  __device__ void release(uint32_t stage) { tcgen05::commit(shared_.free[stage]); }

  // The resident tile, of which each half of the lanes has a copy, times the transposed stage: 64 columns.
  __device__ void score(uint32_t scores, uint32_t resident, uint32_t stage) {
#pragma unroll
    for (int step = 0; step < Shared::kHeadDim / 16; ++step) {
      tcgen05::mma_halves<T, tcgen05::Major::K>(base_ + scores, base_ + resident + 8 * step,
                                                shared_.stages[stage].channels(step), step > 0);
    }
  }

  // Each half's factors times its rows of the stage. Of 32 scores, the factors have replaced the first 16 columns.
  __device__ void accumulate(uint32_t sums, uint32_t factors, uint32_t stage, bool first) {
#pragma unroll
    for (int panel = 0; panel < Shared::kHeadDim / kPanel; ++panel) {
#pragma unroll
      for (int step = 0; step < kTile / 16; ++step) {
        tcgen05::mma_halves<T, tcgen05::Major::MN>(base_ + sums + panel * kPanel,
                                                   base_ + factors + step / 2 * 32 + step % 2 * 8,
                                                   shared_.stages[stage].rows(panel, step), step > 0 || !first);
      }
    }
  }

 private:
  __device__ Message::Kind next_message() {
    const auto message = messages_.take();
    shared_.posted[message.index].wait(message.parity);
    const Message::Kind kind = shared_.messages[message.index].kind;
    shared_.read[message.index].arrive();
    return kind;
  }

  Shared& shared_;
  const uint32_t base_;
  Cursor<kMessages> messages_;
  Cursor<Shared::kStages> stages_;
};

// A consumer thread's end of the pipeline. It has one lane of tensor memory: a row of the resident tile, against one
// half of each step.
template <class Shared>
class Lane {
 public:
  __device__ Lane(const Operands& operands, Shared& shared)
      : o_(operands), shared_(shared), base_(shared.tensor_memory + (threadIdx.x % kGroupThreads / 32 * 32 << 16)) {}

  __device__ static int group() { return Shared::kGroups > 1 ? threadIdx.x / kGroupThreads : 0; }
  __device__ static int half() { return threadIdx.x / kTile % 2; }

  // For each item: `consumer.begin`, then `consumer.step` for each step, then `consumer.epilogue`.
  // The lane's row of its group's resident operand goes to the columns from `resident` on.
  template <class Consumer>
  __device__ void run(Consumer& consumer, uint32_t resident) {
    const Message* message = next_message();
    uint32_t step_parity = 0;
    for (uint32_t parity = 0; message->kind == Message::kItem; parity ^= 1) {
      const Item item = message->item;
      const Row row = o_.resident_tiles.row(o_.resident_tiles.place(item.tile), threadIdx.x % kTile);
      release(message);
      consumer.begin(item);
      store_resident(resident, item, row);
      tcgen05::publish(shared_.resident_ready);
      for (has_sums_ = false; (message = next_message())->kind == Message::kStep; has_sums_ = true) {
        consumer.step(reinterpret_cast<const uint64_t*>(message->valid)[half()], message - shared_.messages,
                      step_parity);
        release(message);
        step_parity ^= 1;
      }
      wait(shared_.sums_ready, parity);
      consumer.epilogue(item, row);
    }
  }

  // Accesses to tensor memory need the whole warp.
  __device__ static void wait(Barrier& barrier, uint32_t parity) {
    tcgen05::wait(barrier, parity);
    __syncwarp();
  }

  __device__ bool has_sums() const { return has_sums_; }
  __device__ void load(uint32_t column, float* x) const { tcgen05::load(base_ + column, x); }
  __device__ void store(uint32_t column, const uint32_t* x) const { tcgen05::store(base_ + column, x); }

  // Trades with the other half's thread of this row.
  template <int kCount>
  __device__ void trade(float4 (&x)[kCount]) const {
    auto& exchange = shared_.exchange[group()];
    for (int i = 0; i < kCount; ++i) exchange[i][threadIdx.x % kGroupThreads] = x[i];
    sync_group();
    for (int i = 0; i < kCount; ++i) x[i] = exchange[i][threadIdx.x % kGroupThreads ^ kTile];
    sync_group();
  }

  // Adds the two halves' sums in 32 columns, each times its own factor. Half h gets those from 16 h on.
  __device__ void merge(uint32_t column, float factor, Floats8 (&merged)[2]) const {
    float x[32] = {};
    __syncwarp();
    if (has_sums_) load(column, x);
    float given[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) given[i] = (half() ? x[i] : x[16 + i]) * factor;
    float4 traded[4];
    memcpy(traded, given, sizeof(given));
    trade(traded);
    memcpy(given, traded, sizeof(given));
#pragma unroll
    for (int i = 0; i < 16; ++i) merged[i / 8].values[i % 8] = fmaf(half() ? x[16 + i] : x[i], factor, given[i]);
  }

 private:
  __device__ static void sync_group() {
    group() ? __barrier_sync_count(2, kGroupThreads) : __barrier_sync_count(1, kGroupThreads);
  }

  __device__ const Message* next_message() {
    const auto message = messages_.take();
    shared_.posted[message.index].wait(message.parity);
    return shared_.messages + message.index;
  }

  __device__ void release(const Message* message) {
    // Without this fence the arrival can overtake the reads of the statistics, which TMA then overwrites.
    if (Shared::kStatistics) cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    shared_.read[message - shared_.messages].arrive();
  }

  __device__ void store_resident(uint32_t column, const Item& item, const Row& row) const {
    const auto* source =
        reinterpret_cast<const uint4*>(o_.resident[group()].template row<uint16_t>(item.batch, item.head, row.token));
    uint32_t words[Shared::kHeadDim / 2];
#pragma unroll
    for (int i = 0; i < Shared::kHeadDim / 8; ++i) {
      const uint4 run = row.valid ? __ldg(source + i) : uint4{};
      memcpy(words + 4 * i, &run, sizeof(run));
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < Shared::kHeadDim / 2; i += 16) store(column + i, words + i);
  }

  const Operands& o_;
  Shared& shared_;
  const uint32_t base_;
  Cursor<kMessages> messages_;
  bool has_sums_;
};

template <class Kernel, class Params>
__device__ void run_mainloop(const Params& p, const Statistics* statistics) {
  using Shared = Kernel::Shared;
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  const int helper = uniform(threadIdx.x / 32) - Shared::kConsumerThreads / 32;

  // Initialise the barriers, and allocate tensor memory.
  if (threadIdx.x == 0) shared.init();
  if (helper == 0) tcgen05::allocate<Kernel::kColumns>(shared.tensor_memory);
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  tcgen05::before_barrier();
  __syncthreads();
  tcgen05::after_barrier();

  // Specialise the warps.
  if (helper < 0) {
    typename Kernel::Consumer(p, shared).run();
  } else if (helper == 1) {
    Producer<Shared>(p.operands, statistics, shared).run(p.schedule);
  } else if (cute::elect_one_sync()) {
    typename Kernel::Schedule(shared).run();
  }

  // Free tensor memory once every role has ended.
  __syncwarp();
  tcgen05::before_barrier();
  __syncthreads();
  tcgen05::after_barrier();
  if (helper == 0) tcgen05::free<Kernel::kColumns>(shared.tensor_memory);
}

}  // namespace attn::vsa
