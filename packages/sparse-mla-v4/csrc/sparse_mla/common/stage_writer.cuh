// How the gather warpgroup fills the ring.
//
// Copies are asynchronous. The codes of two panels of an FP8 row, or of four of an FP4 row, land in the first of those
// panels, and the scales in panel 1. The warp that copied them widens them in place, kLag stages later.
#pragma once

#include "attn/sm80/async_copy.cuh"
#include "formats.cuh"
#include "pipeline.cuh"

namespace attn::mla {

// A warp looks after eight rows of each stage, and finds them for four tiles at once: one row a lane.
inline constexpr int kBatchTiles = 4;
__device__ inline uint32_t row_of(uint32_t thread) { return thread / 32 * 8 + thread % 8; }

struct Rows {
  const uint8_t *data, *scales;  // of this lane's row; in global memory even if that is not valid
  uint32_t valid;                // a bit for each lane
};

template <class Ring, class... Formats>
class StageWriter {
  static constexpr int kPanels = Ring::kPanels, kLag = Ring::kStages > 3 ? 2 : 1;
  static_assert(Ring::kStages <= 16, "a pending stage's number shares a byte with its format");

  // This CTA's share of a format's rows. Rotary channels that are not coded are the last panel of the last side,
  // or beyond 512 channels of both sides.
  template <class F>
  struct Share {
    static constexpr int kPanelBytes = 4 * sizeof(typename F::Codes), kPanelsTogether = 128 / kPanelBytes;
    static constexpr int kScaleBytes = F::kScaleBytes / Ring::kCtas;
    static constexpr bool kMayAllBeCoded = !F::kRotaryOffset || (Ring::kDim == 512 && Ring::kCtas > 1);
    static constexpr int kMostCoded = kPanels - !kMayAllBeCoded;

    __device__ static int coded_panels() { return kPanels - (F::kRotaryOffset && (!kMayAllBeCoded || Ring::side())); }
  };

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

  __device__ void copy_codes(const Rows& rows, uint32_t tile, Format format) {
    with_format<Formats...>(format, [&]<class F>(F*) { copy_codes<F>(rows, tile); });
  }

  // Ends the copies into the claimed stage.
  __device__ void commit(Format format) {
    if (format == Format::kBf16) {
      filled(next_.index()).arrive_after_copies();
      filled(next_.index()).arrive();
    }
    shift(16 * uint32_t(format) | next_.index());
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

  template <class F>
  __device__ void copy_codes(const Rows& rows, uint32_t tile) {
    using S = Share<F>;
    const uint32_t thread = fresh_thread();
    for_each_chunk(rows, tile, [&](auto copy) {
#pragma unroll
      for (int panel = 0; panel < S::kMostCoded; panel += S::kPanelsTogether) {
        if (panel + 1 < S::coded_panels() || thread % 8 < 4) copy(panel, (4 * Ring::side() + panel) * S::kPanelBytes);
      }
      if (S::coded_panels() < kPanels) copy(kPanels - 1, F::kRotaryOffset);
    });
    if (thread % 32 / 8 != tile) return;
#pragma unroll
    for (int offset = 0; offset < S::kScaleBytes; offset += 16) {
      copy_async<(S::kScaleBytes < 16 ? S::kScaleBytes : 16)>(
          ring_.chunk(next_.index(), 1, row_of(thread), offset / 16),
          rows.scales + S::kScaleBytes * Ring::side() + offset, rows.valid >> thread % 32 & 1);
    }
  }

  __device__ void shift(uint32_t newest) {
    asm volatile("cp.async.commit_group;" ::: "memory");
    const uint32_t oldest = pending_ & 255, stage = oldest % 16;
    pending_ = pending_ >> 8 | newest << 8 * (kLag - 1);
    if (Format(oldest / 16) == Format::kBf16) return;
    asm volatile("cp.async.wait_group %0;" ::"n"(kLag) : "memory");
    __syncwarp();
    with_format<Formats...>(Format(oldest / 16), [&]<class F>(F*) { widen<F>(stage); });
    filled(stage).arrive(2);
  }

  template <class F>
  __device__ void widen(uint32_t stage) {
    using S = Share<F>;
    using Codes = typename F::Codes;
    const uint32_t thread = fresh_thread(), row = row_of(thread), quarter = thread % 32 / 8;
    const F scales([&](int number) { return ring_.chunk(stage, 1, row, number); }, quarter);
    const auto codes_of = [&](int panel) {
      const uint32_t later = panel % S::kPanelsTogether, piece = 4 * later + quarter, of_chunk = 16 / sizeof(Codes);
      return reinterpret_cast<const Codes*>(ring_.chunk(stage, panel - later, row, piece / of_chunk))[piece % of_chunk];
    };
    // Backwards, so that a panel's codes or scales have been read before it is overwritten.
    Codes ahead = codes_of(S::kMostCoded - 1);
#pragma unroll
    for (int panel = S::kMostCoded - 1; panel >= 0; --panel) {
      const Codes codes = ahead;
      if (panel > 0) ahead = codes_of(panel - 1);
      if (panel >= S::coded_panels()) continue;
      if (panel % 2 == 0) __syncwarp();
      const Channels16 channels = scales.widen(codes, panel);
      *ring_.chunk(stage, panel, row, 2 * quarter) = channels.first;
      *ring_.chunk(stage, panel, row, 2 * quarter + 1) = channels.second;
    }
  }

  Ring& ring_;
  Cursor<Ring::kStages> next_;
  uint32_t pending_ = 0;  // a byte for each of the last kLag commits, the oldest lowest
};

}  // namespace attn::mla
