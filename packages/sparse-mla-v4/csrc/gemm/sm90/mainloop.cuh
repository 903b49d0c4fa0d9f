// How the consumer warps of gemm/common/gemm.cuh multiply on SM90, through DeepGEMM's instruction wrappers.
#pragma once

#include <cuda/std/utility>
#include <deep_gemm/common/math.cuh>
#include <deep_gemm/mma/sm90.cuh>
#include <deep_gemm/ptx/wgmma.cuh>

#include "gemm/common/pipeline.cuh"
#include "attn/common/accumulator_rows.cuh"

namespace attn::v4 {

template <class Memory>
class Mainloop : public Role<Memory> {
 public:
  using Role<Memory>::Role;

  __device__ static void prepare(Memory&) {}
  __device__ static void finish(Memory&, int) {}

 protected:
  // The first of this warp's 16 rows in a wave.
  template <class Tile>
  __device__ int warp_row(int wave) const {
    return first_row<Tile>(wave) + threadIdx.x % 128 / 32 * 16;
  }

  // Accumulates one output tile over all steps along K.
  template <class Tile, Scaling kScaling, int kCount>
  __device__ void mainloop(const Gemm& p, float (&total)[Tile::kWaves][kCount]) {
    // A lone warpgroup has nobody to hide its MMAs' latency behind.
    constexpr int kAtOnce = Tile::kGroups > 1 ? 1 : Tile::kColumns > 32 ? 2 : 4;
    int step = 0;
#pragma unroll 1
    for (; step + kAtOnce <= p.steps; step += kAtOnce) add<Tile, kScaling, kAtOnce>(total);
#pragma unroll 1
    for (; kAtOnce > 1 && step < p.steps; ++step) add<Tile, kScaling, 1>(total);
  }

  template <Scaling, int kCount>
  __device__ void fetch(float (&)[kCount], int) const {}

 private:
  template <class Tile>
  __device__ int first_row(int wave) const {
    return (group_ * Tile::kWaves + wave) * 64;
  }

  // Waits for the next step.
  __device__ uint32_t next_stage() {
    const uint32_t stage = this->stage_;
    this->shared_.filled[stage].wait_unless(cuda::std::exchange(is_filled_, false), this->lap_);
    this->advance();
    return stage;
  }

  // Issues the four WGMMAs of one stage for 64 rows, as one commit group.
  template <class Tile, class Instruction, int kCount>
  __device__ void issue(float (&sum)[kCount], uint32_t stage, int wave, bool accumulate) {
    const uint64_t x = wgmma::advance(this->shared_.x[stage].channels(0), 128 * first_row<Tile>(wave));
    const auto& weight = this->shared_.weight[stage];
    wgmma::pin(sum);
    deep_gemm::ptx::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Instruction::wgmma(wgmma::advance(x, 32 * i), weight.channels(i), sum, accumulate || i > 0);
    }
    deep_gemm::ptx::warpgroup_commit_batch();
  }

  // Bf16 steps: the tensor cores accumulate straight into the total.
  template <class Tile, Scaling kScaling, int kSteps, int kCount>
    requires(kScaling == Scaling::kNone)
  __device__ void add(float (&total)[Tile::kWaves][kCount]) {
    using Instruction = typename deep_gemm::mma::sm90::BF16MMASelector<Tile::kColumns>::type;
    uint32_t stages[kSteps];
#pragma unroll
    for (uint32_t& stage : stages) stage = next_stage();
#pragma unroll
    for (int i = 0; i < kSteps * Tile::kWaves; ++i) {
      issue<Tile, Instruction>(total[i % Tile::kWaves], stages[i / Tile::kWaves], i % Tile::kWaves, true);
    }
    deep_gemm::ptx::warpgroup_wait<0>();
#pragma unroll
    for (auto& sum : total) wgmma::pin(sum);
#pragma unroll
    for (uint32_t stage : stages) this->shared_.free[stage].arrive();
  }

  // FP8 steps: each has its own scales, so it gets an accumulator of its own, which is then promoted into the total.
  template <class Tile, Scaling kScaling, int kSteps, int kCount>
    requires(kScaling != Scaling::kNone)
  __device__ void add(float (&total)[Tile::kWaves][kCount]) {
    using Instruction = typename deep_gemm::mma::sm90::FP8MMASelector<Tile::kColumns>::type;
    constexpr bool kByRow = kScaling == Scaling::kByRow;
    Memory& shared = this->shared_;
    uint32_t stages[kSteps];
#pragma unroll
    for (uint32_t& stage : stages) stage = next_stage();
#pragma unroll
    for (int wave = 0; wave < Tile::kWaves; ++wave) {
      // Issue the MMAs, and read the rows' scales while they run.
      float sums[kSteps][kCount], of_row[kSteps][2];
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        issue<Tile, Instruction>(sums[i], stages[i], wave, false);
        const float* scales = shared.row_scales[stages[i]] + first_row<Tile>(wave);
        of_row[i][0] = scales[accumulator_row(0)], of_row[i][1] = scales[accumulator_row(1)];
      }

      // Promote. The last wave releases each stage as soon as it has read the stage's scales. In a large tile it also
      // asks about the next stage, so that the answer's latency lies behind the promotion.
      deep_gemm::ptx::warpgroup_wait<0>();
      if (Tile::kGroups > 1 && wave == Tile::kWaves - 1) is_filled_ = shared.filled[this->stage_].test(this->lap_);
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        wgmma::pin(sums[i]);
        if (!kByRow && wave == Tile::kWaves - 1) shared.free[stages[i]].arrive();
        promote<kByRow>(total[wave], sums[i], of_row[i], shared.column_scales[stages[i]]);
        if (kByRow && wave == Tile::kWaves - 1) shared.free[stages[i]].arrive();
      }
    }
  }

  uint32_t group_ = uniform(threadIdx.x / 128);
  bool is_filled_ = false;
};

}  // namespace attn::v4
