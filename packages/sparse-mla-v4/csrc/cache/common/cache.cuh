// A paged cache, and how a row is stored in it.
#pragma once

#include "common/codes.cuh"
#include "common/layout.cuh"

namespace attn::v4 {

using mla::Format;

inline constexpr int kV4Codes = kHeadDim - mla::kRotaryDim;

// Both are null for a slot out of range.
struct Place {
  uint8_t *data, *scales;
};

struct Cache {
  uint8_t* pages;
  int64_t page_bytes, page_rows, slots;
  mla::Layout layout;

  // [pages, P, bytes], or bf16 [pages, P, channels].
  static Cache of(const Tensor& x, const mla::LayoutName& name = {}) {
    return {data<uint8_t>(x), x.stride(0) * x.dtype().bits / 8, x.size(1), x.size(0) * x.size(1),
            mla::Layout::of(x, name)};
  }

  __device__ Place at(int64_t slot) const {
    if (slot < 0 || slot >= slots) return {};
    uint8_t* page = pages + slot / page_rows * page_bytes;
    return {page + layout.data_of(slot % page_rows), page + layout.scales_of(slot % page_rows)};
  }

  // In bf16 or a format of V4.
  template <int kLanes>
  __device__ void store(const Piece& piece, Place place) const {
    const int lane = lane_id() % kLanes, channel = lane * kPiece;
    if (layout.format == Format::kBf16) {
      if (place.data) piece.store(place.data + 2 * channel);
    } else if (kLanes * kPiece == kIndexDim) {
      store_index_row(piece, layout.format == Format::kIndexMxfp4, place.data, place.scales);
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
