// How a gather warpgroup fills its stages of the ring: the same one of each step.
// The warp that copied a row's codes widens them kLag steps later.
#pragma once

#include "pipeline.cuh"
#include "row_copier.cuh"

namespace attn::mla {

template <class Ring, class... Formats>
class StageWriter {
  using Copier = RowCopier<Ring, Formats...>;
  static constexpr int kLag = Ring::kSteps > 3 && Ring::kStepStages == 1 ? 2 : 1;
  static_assert(Ring::kStages <= 16, "a pending stage's number shares a byte with its format");

 public:
  __device__ explicit StageWriter(Ring& ring) : ring_(ring) {}

  // Waits until the next stage may be written, and returns its number.
  __device__ uint32_t claim() {
    ring_.free[next_.index()].wait(next_.parity() ^ 1);
    return stage();
  }

  __device__ Copier copier() { return {ring_, stage()}; }

  // Ends the copies into the claimed stage.
  __device__ void commit(Format format) {
    if (format == Format::kBf16) {
      filled(stage()).arrive_after_copies();
      filled(stage()).arrive();
    }
    shift(16 * uint32_t(format) | stage());
    next_.advance();
  }

  // Completes every stage that is under way.
  __device__ void drain() {
#pragma unroll 1
    for (int i = 0; i < kLag; ++i) shift(0);
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

 private:
  __device__ uint32_t stage() const { return next_.index() * Ring::kStepStages + Ring::gather_group(); }
  __device__ Barrier& filled(uint32_t stage) { return ring_.filled[stage / Ring::kStepStages]; }

  __device__ void shift(uint32_t newest) {
    commit_copies();
    const uint32_t oldest = pending_ & 255;
    pending_ = pending_ >> 8 | newest << 8 * (kLag - 1);
    if (Format(oldest / 16) == Format::kBf16) return;
    await_copies<kLag>();
    __syncwarp();
    Copier(ring_, oldest % 16).widen(Format(oldest / 16));
    filled(oldest % 16).arrive(2);
  }

  Ring& ring_;
  Cursor<Ring::kSteps> next_;
  uint32_t pending_ = 0;  // a byte for each of the last kLag commits, the oldest lowest
};

}  // namespace attn::mla
