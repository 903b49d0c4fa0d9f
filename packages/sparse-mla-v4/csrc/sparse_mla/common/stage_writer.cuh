// How the gather warpgroup fills the ring.
//
// Copies are asynchronous. The codes of two panels of an FP8 row land in the first of those panels, and the
// warp that copied them widens them in place, kLag stages later. So they need no other room.
#pragma once

#include "attn/sm80/async_copy.cuh"
#include "common/fp8.cuh"
#include "pipeline.cuh"

namespace attn::mla {

// A warp looks after eight rows of each stage, and finds them for four tiles at once: one row a lane.
inline constexpr int kBatchTiles = 4;
__device__ inline uint32_t row_of(uint32_t thread) { return thread / 32 * 8 + thread % 8; }

struct Rows {
  const uint8_t *data, *scales;  // of this lane's row; in global memory even if that is not valid
  uint32_t valid;                // a bit for each lane
};

template <class Ring>
class StageWriter {
  static constexpr int kPanels = Ring::kPanels, kLag = Ring::kStages > 3 ? 2 : 1;
  static constexpr bool kIsV4 = Ring::kDim == 512;
  static constexpr int kRotaryOffset = kIsV4 ? 448 : 528;
  static constexpr uint32_t kIsPending = 16;
  // The last panel of an FP8 row is rotary and not coded, but for the first side of a V4 row.
  static constexpr bool kMayAllBeCoded = kIsV4 && Ring::kCtas > 1;
  static constexpr int kMostCoded = kPanels - !kMayAllBeCoded;

  __device__ static int coded_panels() { return kPanels - (!kMayAllBeCoded || Ring::side()); }

 public:
  __device__ explicit StageWriter(Ring& ring) : ring_(ring) {}

  // Waits until the next stage may be written, and returns its number.
  __device__ uint32_t claim() {
    ring_.free[next_.index() / Ring::kStepStages].wait(next_.parity() ^ 1);
    return next_.index();
  }

  __device__ void copy_bf16(const Rows& rows, uint32_t tile, uint32_t side = Ring::side()) {
    for_each_chunk(rows, tile, [&](auto copy) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        copy(panel, 128 * (panel + 4 * (panel < 4 ? side : Ring::kCtas - 1)));
      }
    });
  }

  __device__ void copy_fp8(const Rows& rows, uint32_t tile) {
    const uint32_t thread = fresh_thread();
    for_each_chunk(rows, tile, [&](auto copy) {
#pragma unroll
      for (int panel = 0; panel < kMostCoded; panel += 2) {
        if (panel + 1 < coded_panels() || thread % 8 < 4) copy(panel, 256 * Ring::side() + 64 * panel);
      }
      if (coded_panels() < kPanels) copy(kPanels - 1, kRotaryOffset);
    });
    auto& scales = ring_.scales[next_.index()][row_of(thread)];
    if (thread % 32 / 8 == tile) {
      copy_async<sizeof(scales)>(&scales, rows.scales + sizeof(scales) * Ring::side(), rows.valid >> thread % 32 & 1);
    }
  }

  // Ends the copies into the claimed stage.
  __device__ void commit(bool is_fp8) {
    if (!is_fp8) {
      filled(next_.index()).arrive_after_copies();
      filled(next_.index()).arrive();
    }
    shift(is_fp8 ? kIsPending | next_.index() : 0);
    next_.advance();
  }

  // Completes every stage that is under way.
  __device__ void drain() {
#pragma unroll 1
    for (int i = 0; i < kLag; ++i) shift(0);
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

 private:
  __device__ Barrier& filled(uint32_t stage) { return ring_.filled[stage / Ring::kStepStages]; }

  // Eight lanes copy 128 bytes of a row into a panel. Any other pattern is far slower.
  template <class Copies>
  __device__ void for_each_chunk(const Rows& rows, uint32_t tile, Copies copies) {
    const uint32_t thread = fresh_thread(), chunk = thread % 8;
    const uint8_t* sources[2];
#pragma unroll
    for (int round = 0; round < 2; ++round) {
      const uint32_t lane = 8 * tile + thread % 32 / 8 + 4 * round;
      sources[round] =
          reinterpret_cast<const uint8_t*>(__shfl_sync(kWholeWarp, reinterpret_cast<uint64_t>(rows.data), lane));
    }
#pragma unroll
    for (int round = 0; round < 2; ++round) {
      const uint32_t of_warp = thread % 32 / 8 + 4 * round;
      const bool is_read = rows.valid >> (8 * tile + of_warp) & 1;
      const uint8_t* bytes = sources[round];
      copies([&](int panel, int offset) {
        copy_async<16>(ring_.chunk(next_.index(), panel, thread / 32 * 8 + of_warp, chunk), bytes + 16 * chunk + offset,
                       is_read);
      });
    }
  }

  __device__ void shift(uint32_t newest) {
    asm volatile("cp.async.commit_group;" ::: "memory");
    const uint32_t oldest = pending_ & 255, stage = oldest % kIsPending;
    pending_ = pending_ >> 8 | newest << 8 * (kLag - 1);
    if (!(oldest & kIsPending)) return;
    asm volatile("cp.async.wait_group %0;" ::"n"(kLag) : "memory");
    __syncwarp();
    widen(stage);
    filled(stage).arrive(2);
  }

  __device__ void widen(uint32_t stage) {
    const uint32_t thread = fresh_thread(), row = row_of(thread), quarter = thread % 32 / 8;
    const auto scales = ring_.scales[stage][row];
    const auto codes_of = [&](int panel) { return *ring_.chunk(stage, panel & ~1, row, panel % 2 * 4 + quarter); };
    // Backwards, so that the codes of two panels have been read before the first of them is overwritten.
    uint4 ahead = codes_of(kMostCoded - 1);
#pragma unroll
    for (int panel = kMostCoded - 1; panel >= 0; --panel) {
      const uint4 codes = ahead;
      if (panel > 0) ahead = codes_of(panel - 1);
      if (panel >= coded_panels()) continue;
      const auto scale = [&] {
        if constexpr (kIsV4)
          return PowerOfTwo(scales.words[panel / 4] >> panel % 4 * 8 & 255);
        else
          return __uint_as_float(scales.words[panel / 2]);
      }();
      if (panel % 2 == 0) __syncwarp();
      *ring_.chunk(stage, panel, row, 2 * quarter) = from_e4m3(codes.x, codes.y, scale);
      *ring_.chunk(stage, panel, row, 2 * quarter + 1) = from_e4m3(codes.z, codes.w, scale);
    }
  }

  Ring& ring_;
  Cursor<Ring::kStages> next_;
  uint32_t pending_ = 0;  // a byte for each of the last kLag commits, the oldest lowest
};

}  // namespace attn::mla
