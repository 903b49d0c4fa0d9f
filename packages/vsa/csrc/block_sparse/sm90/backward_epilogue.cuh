// The epilogue that the gradient kernels share.
#pragma once

#include "params.cuh"
#include "tile.cuh"

namespace attn::vsa {

// Stores `scale` times a warpgroup's accumulator, plus the gradient of the block's mean.
// What the accumulator holds for padding is dropped.
template <class T, int kCount>
__device__ void gradient_epilogue(const float (&accumulator)[kCount], float scale, const Gradient& gradient,
                                  const Tiling& tiling, int batch, int head, int tile) {
  const Place place = tiling.place(tile);
  const float* of_block = gradient.blocks.row<const float>(batch, head, tile >> tiling.tile_shift);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Row row = tiling.row(place, accumulator_row(half));
    T* destination = gradient.tokens.row<T>(batch, head, row.token);
    for_each_run<T>(
        accumulator, half,
        [&](float2 x, int channel) {
          const float2 base =
              gradient.blocks.data ? __ldg(reinterpret_cast<const float2*>(of_block + channel)) : float2{};
          return row.valid ? float2{fmaf(x.x, scale, base.x), fmaf(x.y, scale, base.y)} : base;
        },
        [&](int channel, uint4 words) {
          if (row.exists) __stcs(reinterpret_cast<uint4*>(destination + channel), words);
        });
  }
}

}  // namespace attn::vsa
