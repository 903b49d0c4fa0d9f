// A math thread's end of the pipeline. It has one lane of tensor memory: a row of the resident tile, against one half
// of each step.
#pragma once

#include <cuda/ptx>

#include "attn/floats.cuh"
#include "memory.cuh"

namespace attn::vsa {

template <class Shared>
class Lane {
 public:
  __device__ Lane(const Operands& operands, Shared& shared)
      : o_(operands), shared_(shared), base_(shared.tensor_memory + (threadIdx.x % kGroupThreads / 32 * 32 << 16)) {}

  __device__ static int group() { return Shared::kGroups > 1 ? threadIdx.x / kGroupThreads : 0; }
  __device__ static int half() { return threadIdx.x / kTile % 2; }

  // For each item: `math.begin`, then `math.step` for each step, then `math.finish`.
  // The lane's row of its group's resident operand goes to the columns from `resident` on.
  template <class Math>
  __device__ void run(Math& math, uint32_t resident) {
    const Message* message = next_message();
    uint32_t step_parity = 0;
    for (uint32_t parity = 0; message->kind == Message::kItem; parity ^= 1) {
      const Item item = message->item;
      const Row row = o_.resident_tiles.row(o_.resident_tiles.place(item.tile), threadIdx.x % kTile);
      release(message);
      math.begin(item);
      store_resident(resident, item, row);
      tcgen05::publish(shared_.resident_ready);
      for (has_sums_ = false; (message = next_message())->kind == Message::kStep; has_sums_ = true) {
        math.step(reinterpret_cast<const uint64_t*>(message->valid)[half()], message - shared_.messages, step_parity);
        release(message);
        step_parity ^= 1;
      }
      wait(shared_.sums_ready, parity);
      math.finish(item, row);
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

}  // namespace attn::vsa
