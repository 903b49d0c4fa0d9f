// The shared memory of the GEMMs, a role's place in its ring, and how a step's sum joins the total.
#pragma once

#include "attn/sm90/barrier.cuh"
#include "attn/sm90/panel.cuh"
#include "params.cuh"

namespace attn::v4 {

template <class Tile>
struct GemmMemory {
  static constexpr int kOutBytes = Tile::kIsStaged ? 2 * Tile::kRows * Tile::kColumns : 0;
  // More than half of an SM's memory, so that no two CTAs share one.
  static constexpr uint32_t kStages = ((Tile::kIsStaged       ? 216
                                        : Tile::kColumns > 64 ? 192
                                                              : 160) *
                                           1024 -
                                       kOutBytes) /
                                      (128 * (Tile::kRows + Tile::kColumns));

  Panel<Tile::kRows> x[kStages];
  Panel<Tile::kColumns> weight[kStages];
  Panel<Tile::kIsStaged ? Tile::kRows : 8> out[2];
  float row_scales[kStages][Tile::kRows], column_scales[kStages][Tile::kColumns];
  Barrier filled[kStages], free[kStages], staged, drained, started;
  Barrier summed[2][2];  // on Blackwell, as is this:
  uint32_t tensor_memory;
};

template <class Memory>
class Role {
 public:
  static constexpr bool kIsConsumer = false;

  __device__ explicit Role(Memory& shared) : shared_(shared) {}

 protected:
  __device__ void advance() {
    if (++stage_ == Memory::kStages) stage_ = 0, lap_ ^= 1;
  }

  Memory& shared_;
  uint32_t stage_ = 0, lap_ = 0;
};

__device__ inline float2 read_afresh(const float* source) {
  float2 pair;
  asm volatile("ld.volatile.shared.v2.f32 {%0, %1}, [%2];"
               : "=f"(pair.x), "=f"(pair.y)
               : "r"(cute::cast_smem_ptr_to_uint(source)));
  return pair;
}

template <bool kByRow, int kCount>
__device__ void promote(float (&total)[kCount], const float (&sum)[kCount], const float (&of_row)[2],
                        const float* column_scales) {
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    // Read anew for each wave: there are no registers to keep them in.
    const float2 pair = kByRow ? read_afresh(column_scales + wgmma::column_of(i) + lane_id() % 4 * 2) : float2{1, 1};
#pragma unroll
    for (int j = 0; j < 4; ++j)
      total[i + j] = fmaf(of_row[j / 2], sum[i + j] * (j % 2 ? pair.y : pair.x), total[i + j]);
  }
  wgmma::pin(total);
}

}  // namespace attn::v4
