// A piece as e4m3 or MXFP4 codes, with the UE8M0 byte of its block.
#pragma once

#include "piece.cuh"

namespace attn::v4 {

inline constexpr uint32_t kInfiniteBits = 0x7f800000, kLargestExponent = 254;

struct Fp8Piece {
  uint4 codes;
  uint32_t exponent;

  template <int kBlock>
  __device__ static Fp8Piece of(const Piece& piece, float floor) {
    const uint32_t bits = piece.largest<kBlock / kPiece>(floor);
    const uint32_t exponent = bits < kInfiniteBits ? mla::e4m3_exponent(bits) : kLargestExponent;
    const auto word = [&](int i) {
      return mla::to_e4m3(piece.x[i], piece.x[i + 1], exponent) | mla::to_e4m3(piece.x[i + 2], piece.x[i + 3], exponent)
                                                                      << 16;
    };
    return {{word(0), word(4), word(8), word(12)}, exponent};
  }
};

// The e2m1 codes of a piece. `scaled` divides a magnitude by the block's scale.
template <class Scaled>
__device__ uint2 to_e2m1(const Piece& piece, Scaled scaled) {
  uint32_t words[2] = {};
#pragma unroll
  for (int i = 0; i < kPiece; ++i) {
    // The magnitudes step by 0.5 up to 2, by 1 up to 4, and then by 2. Adding 2^23 rounds, ties to even.
    const float size = scaled(fabsf(piece.x[i]));
    const float index =
        fminf(fminf(fmaf(size, 2, 0x1p23f), size + (0x1p23f + 2)), fminf(fmaf(size, 0.5f, 0x1p23f + 4), 0x1p23f + 7));
    words[i / 8] |= (__float_as_uint(index) & 7 | __float_as_uint(piece.x[i]) >> 28 & 8) << i % 8 * 4;
  }
  return {words[0], words[1]};
}

struct Mxfp4Piece {
  uint2 codes;
  uint32_t exponent;

  __device__ static Mxfp4Piece of(const Piece& piece) {
    // The largest code is 6 = 1.5 x 2^2.
    const uint32_t bits = piece.largest<32 / kPiece>(0x1.8p-124f);
    const uint32_t exponent = bits < kInfiniteBits ? ((bits + 0x3fffff) >> 23) - 2 : kLargestExponent;
    return {to_e2m1(piece, [&](float size) { return size * scale_of(254 - exponent); }), exponent};
  }
};

// Turns the MXFP4 codes of one block into e4m3 ones.
class Widener {
 public:
  // An exponent for all four blocks of a word of scales. Blocks within 2^14 of the largest stay exact.
  __device__ static uint32_t common_exponent(uint32_t word) {
    return max(max(max(word & 255, word >> 8 & 255), max(word >> 16 & 255, word >> 24)), 6u) - 6;
  }

  // The codes grow by 2^shift, which is at most 64.
  __device__ explicit Widener(int shift) {
    const uint32_t exponent = 127 - max(shift, -20);
    small_ = mla::to_e4m3(0, 0.5f, exponent) | mla::to_e4m3(1, 1.5f, exponent) << 16;
    large_ = mla::to_e4m3(2, 3, exponent) | mla::to_e4m3(4, 6, exponent) << 16;
  }

  __device__ uint4 operator()(uint32_t first, uint32_t second) const {
    const uint2 a = eight(first), b = eight(second);
    return {a.x, a.y, b.x, b.y};
  }

 private:
  __device__ uint2 eight(uint32_t codes) const {
    constexpr uint32_t kSigns = 0x80808080;
    const uint32_t sizes = codes & 0x77777777, even = codes << 4;
    return {__byte_perm(small_, large_, sizes) | __byte_perm(even, codes, 0x5140) & kSigns,
            __byte_perm(small_, large_, sizes >> 16) | __byte_perm(even, codes, 0x7362) & kSigns};
  }

  uint32_t small_, large_;  // the eight magnitudes
};

// A row of the indexer: 128 channels, held by eight lanes. Returns the scale of an FP8 row.
__device__ inline float store_index_row(const Piece& piece, bool is_mxfp4, uint8_t* codes, uint8_t* scales) {
  const int lane = lane_id() % (kIndexDim / kPiece);
  if (is_mxfp4) {
    const auto quantised = Mxfp4Piece::of(piece);
    if (codes) reinterpret_cast<uint2*>(codes)[lane] = quantised.codes;
    if (codes && lane % 2 == 0) scales[lane / 2] = quantised.exponent;
    return 1;
  }
  const auto quantised = Fp8Piece::of<kIndexDim>(piece, kCacheFloor);
  if (codes) reinterpret_cast<uint4*>(codes)[lane] = quantised.codes;
  if (scales && lane == 0) *reinterpret_cast<float*>(scales) = scale_of(quantised.exponent);
  return scale_of(quantised.exponent);
}

}  // namespace attn::v4
