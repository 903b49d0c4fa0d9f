// The thread that drives the tensor core: what its schedules are made of.
#pragma once

#include "memory.cuh"

namespace attn::vsa {

template <class T, class Shared>
class Products {
 public:
  __device__ explicit Products(Shared& shared) : shared_(shared), base_(shared.tensor_memory) {}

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
      tcgen05::multiply_halves<T, tcgen05::Major::K>(base_ + scores, base_ + resident + 8 * step,
                                                     shared_.stages[stage].channels(step), step > 0);
    }
  }

  // Each half's factors times its rows of the stage. Of 32 scores, the factors have replaced the first 16 columns.
  __device__ void accumulate(uint32_t sums, uint32_t factors, uint32_t stage, bool first) {
#pragma unroll
    for (int panel = 0; panel < Shared::kHeadDim / kPanel; ++panel) {
#pragma unroll
      for (int step = 0; step < kTile / 16; ++step) {
        tcgen05::multiply_halves<T, tcgen05::Major::MN>(base_ + sums + panel * kPanel,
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

}  // namespace attn::vsa
