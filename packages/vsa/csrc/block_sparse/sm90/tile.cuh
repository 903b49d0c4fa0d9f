// One tile of 16-bit activations: into shared memory, and from there to the tensor cores.
#pragma once

#include "attn/common/cache_hints.cuh"
#include "attn/common/accumulator_rows.cuh"
#include "attn/sm90/barrier.cuh"
#include "attn/common/warp.cuh"
#include "attn/sm90/wgmma.cuh"
#include "common/tiling.cuh"

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

namespace attn::vsa {

// A tile is stored as panels of kPanel channels, each with the 128-byte swizzle.
inline constexpr int kRowBytes = 2 * kPanel, kPanelBytes = kTile * kRowBytes;
static_assert(kRowBytes == 128 && kPanelBytes % 1024 == 0, "the 128-byte swizzle repeats every eight rows");

template <int kHeadDim>
struct alignas(1024) Tile {
  uint8_t panels[kHeadDim / kPanel][kPanelBytes];

  __device__ static uint32_t bytes(Shape shape) { return rows_of_class(shape.size()) * kHeadDim * 2; }

  __device__ void load(const TileMaps& tensor, const Place& place, int plane, Barrier& loaded) {
#pragma unroll
    for (int panel = 0; panel < kHeadDim / kPanel; ++panel) {
      cute::SM90_TMA_LOAD_5D::copy(&tensor.maps[place.map()], loaded.handle(), kEvictNormal, panels[panel],
                                   panel * kPanel, place.x, place.y, place.z(), plane);
    }
  }

  // Into a warpgroup's registers, as A operands. Rows beyond the load become zeros.
  __device__ void read(Shape shape, uint32_t (&words)[kHeadDim / 4]) const {
    const int warp = uniform(threadIdx.x % 128 / 32), row = warp * 16 + lane_id() % 16;
#pragma unroll
    for (uint32_t& word : words) word = 0;
    if (warp * 16 >= rows_of_class(shape.size())) return;
#pragma unroll
    for (int step = 0; step < kHeadDim / 16; ++step) {
      const int chunk = (step % 4 * 2 + lane_id() / 16) ^ (row % 8);
      const auto* source = reinterpret_cast<const cute::uint128_t*>(&panels[step / 4][row * kRowBytes + chunk * 16]);
      uint32_t* a = words + 4 * step;
      cute::SM75_U32x4_LDSM_N::copy(*source, a[0], a[1], a[2], a[3]);
    }
  }

  // A warpgroup zeroes the rows beyond the load, for an MMA that sums over all rows.
  __device__ void clear_unloaded(Shape shape) {
    const int warp = uniform(threadIdx.x % 128 / 32);
    if (warp * 16 < rows_of_class(shape.size())) return;
#pragma unroll
    for (int i = 0; i < kHeadDim / 16; ++i) {
      reinterpret_cast<uint4*>(panels[i / 4] + warp * 16 * kRowBytes)[i % 4 * 32 + lane_id()] = {};
    }
  }

  // As an operand of the step-th MMA of a sum over the channels, or over the rows.
  __device__ uint64_t channels(int step) const {
    return wgmma::advance(descriptor(), step / 4 * kPanelBytes + step % 4 * 32);
  }
  __device__ uint64_t rows(int step) const { return wgmma::advance(descriptor(), step * 16 * kRowBytes); }

 private:
  __device__ uint64_t descriptor() const { return wgmma::descriptor(cute::cast_smem_ptr_to_uint(this), kPanelBytes); }
};

// Issues sum += factors times the tile.
template <class T, int kHeadDim, int kWords>
__device__ void accumulate(float (&sum)[kHeadDim / 2], uint32_t (&factors)[kWords], const Tile<kHeadDim>& tile) {
  wgmma::pin(factors);
  wgmma::pin(sum);
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < kWords / 4; ++step) {
    wgmma::mma_rs<T, wgmma::Major::MN>(sum, factors + 4 * step, tile.rows(step), true);
  }
  cute::warpgroup_commit_batch();
}

}  // namespace attn::vsa
