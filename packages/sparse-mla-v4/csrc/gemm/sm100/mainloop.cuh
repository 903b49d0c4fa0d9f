// How the consumer warps of gemm/common/gemm.cuh multiply on SM100 and SM103. A warpgroup has 256 columns of tensor
// memory. A weight's scales by block may be any fp32 numbers, so each step's sum is scaled in registers, while the next is
// computed in the other half of those columns. The warpgroup's first warp issues its MMAs.
#pragma once

#include "gemm/common/pipeline.cuh"
#include "attn/sm100/tcgen05.cuh"

#include <cute/arch/cluster_sm90.hpp>

namespace attn::v4 {

template <class Memory>
class Mainloop : public Role<Memory> {
  static constexpr uint32_t kColumns = 512, kConsumerBarrier = 1, kGroupBarrier = 2;

 public:
  using Role<Memory>::Role;

  // By the whole CTA, before it meets.
  __device__ static void prepare(Memory& shared) {
    if (threadIdx.x < 32) tcgen05::allocate<kColumns>(shared.tensor_memory);
    if (threadIdx.x < 4) shared.summed[threadIdx.x / 2][threadIdx.x % 2].init(1);
    tcgen05::before_barrier();
  }

  // By the consumer warps.
  __device__ static void finish(Memory& shared, int threads) {
    tcgen05::sync(kConsumerBarrier, threads);
    if (threadIdx.x < 32) tcgen05::free<kColumns>(shared.tensor_memory);
  }

 protected:
  // The first of this warp's 16 rows in a wave.
  template <class Tile>
  __device__ int warp_row(int wave) const {
    return (warp_ * Tile::kWaves + wave) * 16;
  }

  template <class Tile, Scaling kScaling, int kCount>
  __device__ void mainloop(const Gemm& p, float (&total)[Tile::kWaves][kCount]) {
    static_assert(kScaling != Scaling::kByRow, "scaled.cuh takes those");
    constexpr bool kIsScaled = kScaling != Scaling::kNone;
    Memory& shared = this->shared_;
#pragma unroll 1
    for (int step = 0; step < p.steps; ++step, ++count_) {
      tcgen05::sync(kGroupBarrier + warp_ / 4, 128);  // all earlier sums have been loaded
      if (step == 0) issue<Tile, kIsScaled>(count_, false);
      const uint32_t stage = this->stage_;
      shared.filled[stage].wait(this->lap_);
      this->advance();
      if (step + 1 < p.steps) issue<Tile, kIsScaled>(count_ + 1, !kIsScaled);

      float of_row[Tile::kWaves][2];
#pragma unroll
      for (int i = 0; kIsScaled && i < 2 * Tile::kWaves; ++i) {
        of_row[i / 2][i % 2] = shared.row_scales[stage][warp_row<Tile>(0) + 8 * i + lane_id() / 4];
      }
#pragma unroll
      for (int wave = 0; wave < Tile::kWaves; ++wave) {
        // The second wait passes at once. It keeps ptxas from loading both waves first, for which it lacks registers.
        tcgen05::wait(shared.summed[warp_ / 4][count_ % 2], count_ / 2 % 2);
        if (wave == 0) shared.free[stage].arrive();
        if constexpr (kIsScaled) {
          float sum[kCount];
          tcgen05::load_fragment(sums(count_ % 2) + lanes(wave), sum);
          promote<false>(total[wave], sum, of_row[wave], nullptr);
        }
      }
    }
  }

  // Without scales, a wave's total stays in tensor memory until it is needed.
  template <Scaling kScaling, int kCount>
  __device__ void fetch(float (&total)[kCount], int wave) const {
    if (kScaling == Scaling::kNone) tcgen05::load_fragment(sums(0) + lanes(wave), total);
  }

 private:
  __device__ uint32_t sums(uint32_t half) const { return this->shared_.tensor_memory + warp_ / 4 * 256 + half * 128; }
  __device__ uint32_t lanes(int wave) const { return (warp_ % 4 * 32 + 16 * wave) << 16; }

  // The MMA of the next stage, which is the warpgroup's `number`th.
  template <class Tile, bool kIsScaled>
  __device__ void issue(uint32_t number, bool accumulates) {
    using T = std::conditional_t<kIsScaled, cutlass::float_e4m3_t, Bf16>;
    constexpr int kRows = 64 * Tile::kWaves;
    if (warp_ % 4 > 0) return;
    Memory& shared = this->shared_;
    const uint32_t stage = this->stage_, sum = sums(kIsScaled ? number % 2 : 0);
    const uint64_t x = tcgen05::descriptor(shared.x[stage].chunks[warp_ / 4 * kRows]);
    const uint64_t weight = tcgen05::descriptor(&shared.weight[stage]);
    tcgen05::wait(shared.filled[stage], this->lap_);
    if (cute::elect_one_sync()) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        tcgen05::mma<T, kRows, Tile::kColumns>(sum, wgmma::advance(x, 32 * i), wgmma::advance(weight, 32 * i),
                                               accumulates || i > 0);
      }
      tcgen05::commit(shared.summed[warp_ / 4][number % 2]);
    }
    __syncwarp();
  }

  uint32_t warp_ = uniform(threadIdx.x / 32), count_ = 0;
};

}  // namespace attn::v4
