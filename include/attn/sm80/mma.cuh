// Warp-level tiles: ldmatrix and mma.sync, for 8.0 and later.
//
// A thread holds two rows of each 16. Element i of an accumulator lies in the second of them if i & 2, at
// column 8 (i / 4) + 2 (lane % 4) + (i & 1).
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>
#include <cute/arch/mma_sm89.hpp>

#include "attn/common/warp.cuh"

namespace attn::sm80 {

// Rows of 16-byte chunks, swizzled so that ldmatrix meets no bank twice.
template <int kRows, int kDim>
struct alignas(128) SwizzledTile {
  static constexpr int kChunks = kDim / 8;
  static_assert(kRows % 16 == 0 && kChunks % 8 == 0, "the swizzle permutes eight chunks, and a block has 16 rows");

  uint4 chunks[kRows][kChunks];

  __device__ uint4* chunk(uint32_t row, uint32_t number) { return &chunks[row][number ^ row % 8]; }

  // The 16 x 16 block at these multiples of 16, of which a lane names the given row and chunk.
  template <class Atom = cute::SM75_U32x4_LDSM_N>
  __device__ void load(int row_tile, int step, uint32_t lane_row, uint32_t lane_chunk, uint32_t (&words)[4]) {
    const uint4* source =
        &chunks[lane_row][(lane_chunk ^ lane_row % 8) ^ 2 * step % 8] + 16 * row_tile * kChunks + step / 4 * 8;
    Atom::copy(*reinterpret_cast<const cute::uint128_t*>(source), words[0], words[1], words[2], words[3]);
  }
};

// sum[16, 8] += a[16, K] b[K, 8], where K is 16, or 32 for e4m3 (8.9 and later).
template <class T>
__device__ void mma(float* sum, const uint32_t* a, uint32_t b0, uint32_t b1) {
  using Wide = std::conditional_t<std::is_same_v<T, cutlass::half_t>, cute::SM80_16x8x16_F32F16F16F32_TN,
                                  cute::SM80_16x8x16_F32BF16BF16F32_TN>;
  using Atom = std::conditional_t<std::is_same_v<T, cutlass::float_e4m3_t>, cute::SM89_16x8x32_F32E4M3E4M3F32_TN, Wide>;
  Atom::fma(sum[0], sum[1], sum[2], sum[3], a[0], a[1], a[2], a[3], b0, b1, sum[0], sum[1], sum[2], sum[3]);
}

}  // namespace attn::sm80
