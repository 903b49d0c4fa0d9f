// The mainloop of the three attention kernels for SM100 and SM103. A persistent CTA keeps resident tiles of 64 rows in
// tensor memory, while the tiles that they are paired with stream past. An MMA of 64 rows would use half of the tensor
// core, so in a step each half of the lanes works on 64 streamed rows of its own.
//
// In the backward both halves hold the same tile, and their sums are merged at the end. In the forward they hold two
// neighbours. Rows that both of those list are loaded once, and multiplied by all 128 lanes. No sum's order depends on
// timing.
//
//   Warps      Role      Work
//   4 a group  consumer  a thread has one row of one half: it turns scores into factors, and writes the results
//   next       MMA       one thread issues tcgen05.mma; the warp owns tensor memory
//   last       producer  takes items, walks their lists, posts messages and issues TMA
//
// pipeline.cuh has their barriers.
#pragma once

#include <cuda/ptx>

#include "attn/common/floats.cuh"
#include "attn/sm100/tcgen05.cuh"
#include "producer.cuh"

#include <cute/arch/cluster_sm90.hpp>

namespace attn::vsa {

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

  // Each half's resident tile times its transposed rows of the stage: 64 columns.
  __device__ void score(uint32_t scores, uint32_t resident, uint32_t stage) {
#pragma unroll
    for (int step = 0; step < Shared::kHeadDim / 16; ++step) {
      multiply<tcgen05::Major::K>(scores, resident + 8 * step, shared_.stages[stage].channels(step), step > 0);
    }
  }

  // Each half's factors times its rows of the stage. Of 32 scores, the factors have replaced the first 16 columns.
  __device__ void accumulate(uint32_t sums, uint32_t factors, uint32_t stage, bool first) {
#pragma unroll
    for (int panel = 0; panel < Shared::kHeadDim / kPanel; ++panel) {
#pragma unroll
      for (int step = 0; step < kTile / 16; ++step) {
        multiply<tcgen05::Major::MN>(sums + panel * kPanel, factors + step / 2 * 32 + step % 2 * 8,
                                     shared_.stages[stage].rows(panel, step), step > 0 || !first);
      }
    }
  }

 private:
  template <tcgen05::Major kMajorOfB>
  __device__ void multiply(uint32_t sums, uint32_t a, uint64_t b, bool accumulates) const {
    if (Shared::kTiles > 1 && is_common_) {
      tcgen05::mma_whole<T, kMajorOfB, kTile>(base_ + sums, base_ + a, b, accumulates);
    } else {
      tcgen05::mma_halves<T, kMajorOfB>(base_ + sums, base_ + a, b, accumulates);
    }
  }

  __device__ Message::Kind next_message() {
    const auto message = messages_.take();
    shared_.posted[message.index].wait(message.parity);
    const Message::Kind kind = shared_.messages[message.index].kind;
    is_common_ = shared_.messages[message.index].is_common;
    shared_.read[message.index].arrive();
    return kind;
  }

  Shared& shared_;
  const uint32_t base_;
  Cursor<kMessages> messages_;
  Cursor<Shared::kStages> stages_;
  bool is_common_;
};

// A consumer thread's end of the pipeline. It has one lane of tensor memory: a row of a resident tile, against one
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
      Item item = message->item;
      item.tile += half() % Shared::kTiles;
      const Tiling& tiles = o_.resident_tiles;
      const Row row = item.tile < tiles.tiles ? tiles.row(tiles.place(item.tile), threadIdx.x % kTile) : Row{};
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

  // Trades with the other half's thread of this row.
  __device__ void trade(float4 (&x)[4]) const {
    auto& exchange = shared_.exchange[group()];
    for (int i = 0; i < 4; ++i) exchange[i][threadIdx.x % kGroupThreads] = x[i];
    sync_group();
    for (int i = 0; i < 4; ++i) x[i] = exchange[i][threadIdx.x % kGroupThreads ^ kTile];
    sync_group();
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
