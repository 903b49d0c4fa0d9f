// The tile shapes, in the order of attn_sm120_fwd.tiling.TILINGS, and their shared memory.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>
#include <tuple>

#include "attn/warp.cuh"
#include "params.cuh"

namespace attn::fwd {

// A warp has kRowTiles times 16 rows, and keeps kHeld times 16 channels of their queries in registers.
template <int kDim_, int kWarps_, int kRowTiles_, int kKeys_, int kHeld_, int kResident_ = 1>
struct Shape {
  static constexpr int kDim = kDim_, kWarps = kWarps_, kRowTiles = kRowTiles_, kKeys = kKeys_, kHeld = kHeld_;
  static constexpr int kResident = kResident_, kThreads = 32 * kWarps, kWarpRows = 16 * kRowTiles;
  static constexpr int kRows = kWarps * kWarpRows, kWords = kKeys / 32;
};

using Tilings = std::tuple<Shape<64, 4, 2, 128, 0>, Shape<64, 4, 1, 64, 4, 3>, Shape<128, 4, 2, 64, 0>,
                           Shape<128, 4, 2, 32, 0>, Shape<128, 4, 1, 64, 8>, Shape<256, 4, 1, 32, 0>>;

// For a condition that is the same in all lanes. The compiler then knows that the warp stays together.
__device__ inline bool all_agree(bool condition) { return __all_sync(kWholeWarp, condition); }

// Rows of 16-byte chunks, swizzled so that ldmatrix meets no bank twice.
template <int kRows, int kDim>
struct alignas(128) Rows {
  static constexpr int kChunks = kDim / 8;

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

// sum[16, 8] += a[16, 16] b[16, 8]
template <class T>
__device__ void multiply(float* sum, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  using Atom = std::conditional_t<std::is_same_v<T, cutlass::half_t>, cute::SM80_16x8x16_F32F16F16F32_TN,
                                  cute::SM80_16x8x16_F32BF16BF16F32_TN>;
  Atom::fma(sum[0], sum[1], sum[2], sum[3], a[0], a[1], a[2], a[3], b0, b1, sum[0], sum[1], sum[2], sum[3]);
}

}  // namespace attn::fwd
