// How a warpgroup brings rows into a stage: all their channels, or in a pair of CTAs one side.
//
// Copies are asynchronous. The codes of two panels of an FP8 row, or of four of an FP4 row, land in the first of those
// panels, and the scales in panel 1. They are widened in place.
#pragma once

#include "attn/sm80/async_copy.cuh"
#include "formats.cuh"
#include "selection.cuh"

namespace attn::mla {

// `Formats` are the quantised ones that it can meet.
template <class Ring, class... Formats>
class RowCopier {
  static constexpr int kPanels = Ring::kPanels;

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
  __device__ RowCopier(Ring& ring, uint32_t stage) : ring_(ring), stage_(stage) {}

  __device__ void copy_bf16(const Rows& rows, uint32_t tile, uint32_t side = Ring::side()) {
    for_each_chunk(rows, tile, [&](auto copy) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        copy(panel, 128 * (panel + 4 * (panel < 4 ? side : Ring::kCtas - 1)));
      }
    });
  }

  __device__ void copy(const Rows& rows, uint32_t tile, Format format) {
    if (format == Format::kBf16) return copy_bf16(rows, tile);
    with_format<Formats...>(format, [&]<class F>(F*) { copy_codes<F>(rows, tile); });
  }

  // Once the copies of the warp's rows have landed.
  __device__ void widen(Format format) {
    with_format<Formats...>(format, [&]<class F>(F*) { widen<F>(); });
  }

 private:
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
        copy_async<16>(ring_.chunk(stage_, panel, thread / 32 * 8 + of_warp, chunk), bytes + 16 * chunk + offset,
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
      copy_async<(S::kScaleBytes < 16 ? S::kScaleBytes : 16)>(ring_.chunk(stage_, 1, row_of(thread), offset / 16),
                                                              rows.scales + S::kScaleBytes * Ring::side() + offset,
                                                              rows.valid >> thread % 32 & 1);
    }
  }

  template <class F>
  __device__ void widen() {
    using S = Share<F>;
    using Codes = typename F::Codes;
    const uint32_t thread = fresh_thread(), row = row_of(thread), quarter = thread % 32 / 8;
    const F scales([&](int number) { return ring_.chunk(stage_, 1, row, number); }, quarter);
    const auto codes_of = [&](int panel) {
      const uint32_t later = panel % S::kPanelsTogether, piece = 4 * later + quarter, of_chunk = 16 / sizeof(Codes);
      return reinterpret_cast<const Codes*>(
          ring_.chunk(stage_, panel - later, row, piece / of_chunk))[piece % of_chunk];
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
      *ring_.chunk(stage_, panel, row, 2 * quarter) = channels.first;
      *ring_.chunk(stage_, panel, row, 2 * quarter + 1) = channels.second;
    }
  }

  Ring& ring_;
  uint32_t stage_;
};

}  // namespace attn::mla
