// Where the tensor cores take no MXFP4, its rows are widened to e4m3 on their way to shared memory.
#pragma once

#include "attn/sm90/panel.cuh"
#include "common/codes.cuh"
#include "params.cuh"

namespace attn::v4 {

// Half of an MXFP4 row. Two neighbouring threads take a row.
struct HalfRow {
  uint4 blocks[2];
  uint32_t scales;

  __device__ static HalfRow load(const uint8_t* codes, const void* scales) {
    const uint4* source = reinterpret_cast<const uint4*>(codes) + threadIdx.x % 2 * 2;
    return {{source[0], source[1]}, *static_cast<const uint32_t*>(scales)};
  }

  template <int kRows>
  __device__ void widen(Panel<kRows>& panel, float* row_scales, int row) const {
    const uint32_t exponent = Widener::common_exponent(scales);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int block = threadIdx.x % 2 * 2 + i;
      const Widener widener(int(scales >> 8 * block & 255) - int(exponent));
      *panel.chunk(row, 2 * block) = widener(blocks[i].x, blocks[i].y);
      *panel.chunk(row, 2 * block + 1) = widener(blocks[i].z, blocks[i].w);
    }
    if (threadIdx.x % 2 == 0) row_scales[row] = scale_of(exponent);
  }
};

__device__ inline void prefetch_tile(const LogitsParams& p, int request, int tile, uint32_t key) {
  const auto [page, first] = p.find(request, tile);
  if (!p.exists(page, first + key)) return;
  const void *codes = p.codes.at(page, first + key), *scale = p.scales + page * p.scale_stride + first + key;
  prefetch(threadIdx.x % 2 ? scale : codes);
}

}  // namespace attn::v4
