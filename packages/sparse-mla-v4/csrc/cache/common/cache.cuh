// Where a cache keeps a row, and how. docs/guide/sparse-mla.md draws the layouts.
#pragma once

#include "common/codes.cuh"

namespace attn::v4 {

// Quantised layouts go by the bytes of a row.
enum class Layout { kBf16 = 0, kV4 = 584, kIndexFp8 = 132, kIndexMxfp4 = 68 };

inline constexpr int kV4Codes = kHeadDim - mla::kRotaryDim;

// Both are null for a slot out of range.
struct Place {
  uint8_t *data, *scales;
};

struct Cache {
  uint8_t* pages;
  int64_t page_bytes, page_rows, slots;
  int data_bytes, scale_bytes;
  Layout layout;

  // [pages, P, bytes], or bf16 [pages, P, channels].
  static Cache of(const Tensor& x) {
    const int element = x.dtype().bits / 8;
    const Layout layout = element == 2 ? Layout::kBf16 : Layout(x.size(2));
    const int scale_bytes = layout == Layout::kBf16 ? 0 : layout == Layout::kV4 ? 8 : 4;
    return {data<uint8_t>(x),
            x.stride(0) * element,
            x.size(1),
            x.size(0) * x.size(1),
            int(x.size(2)) * element - scale_bytes,
            scale_bytes,
            layout};
  }

  __device__ Place at(int64_t slot) const {
    if (slot < 0 || slot >= slots) return {};
    uint8_t* page = pages + slot / page_rows * page_bytes;
    return {page + slot % page_rows * data_bytes, page + page_rows * data_bytes + slot % page_rows * scale_bytes};
  }

  template <int kLanes>
  __device__ void store(const Piece& piece, Place place) const {
    const int lane = lane_id() % kLanes, channel = lane * kPiece;
    if (layout == Layout::kBf16) {
      if (place.data) piece.store(place.data + 2 * channel);
    } else if (kLanes * kPiece == kIndexDim) {
      store_index_row(piece, layout == Layout::kIndexMxfp4, place.data, place.scales);
    } else {
      const auto quantised = Fp8Piece::of<64>(piece, kCacheFloor);
      if (!place.data) return;
      if (channel < kV4Codes) {
        reinterpret_cast<uint4*>(place.data)[lane] = quantised.codes;
      } else {
        piece.store(place.data + 2 * channel - kV4Codes);
      }
      if (lane % 4 == 0) place.scales[lane / 4] = channel < kV4Codes ? quantised.exponent : 0;
    }
  }
};

}  // namespace attn::v4
