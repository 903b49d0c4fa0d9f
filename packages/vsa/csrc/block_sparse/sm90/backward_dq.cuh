// The gradient of q, SM90, on the mainloop of mainloop.cuh. Each of two consumer warpgroups holds Q and dO in
// registers: S = Q K^T, dP = dO V^T, dS = P (dP - delta), dQ += dS K.
//
// With backward_dkdv.cuh it is the deterministic backward. Both compute S and dP: seven MMAs a pair of tiles, not five.
// In return nothing is added in global memory: no fp32 copy of dq, and the same bits in every run.
#pragma once

#include "backward_epilogue.cuh"
#include "mainloop.cuh"

namespace attn::vsa {

template <class T, int kHeadDim>
class QueryGradient {
 public:
  using Stages = MainloopMemory<kHeadDim>;
  static constexpr bool kIsPipelined = false;
  static constexpr int kConsumers = kQueryGradientConsumers, kRegisters = 232, kProducerRegisters = 40;
  static_assert(128 * (kConsumers * kRegisters + kProducerRegisters) <= 65536, "an SM has 64K registers");
  static_assert(kHeadDim % kPanel == 0, "a row is whole swizzled panels");

  __device__ QueryGradient(const QueryGradientParams& params, Consumer<Stages>& consumer)
      : p_(params), consumer_(consumer) {}

  // Prologue: the rows' lse and delta, Q and dO move to registers.
  __device__ void begin(LoadInfo info, int flat_tile) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int slot = Statistics::slot(accumulator_row(half));
      lse_log2_[half] = __ldg(p_.statistics[flat_tile].lse_log2 + slot);
      delta_[half] = __ldg(p_.statistics[flat_tile].delta + slot);
    }
    consumer_.template take<kKeys>(info, q_);
    consumer_.template take<kValues>(info, grad_out_);
#pragma unroll
    for (float& x : result_) x = 0;
  }

  // Folds a loaded key tile of kRows rows into the result, and returns the next load's info.
  template <int kRows, bool kMasked>
  __device__ LoadInfo attend(LoadInfo info, bool& next_is_loaded_and_full) {
    float weights[kRows / 2], grad_weights[kRows / 2];
    const Tile<kHeadDim>&k = consumer_.template stage<kKeys>(info), &v = consumer_.template stage<kValues>(info);

    // S = Q K^T.
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kHeadDim / 16; ++step) {
      wgmma::mma_rs<T, wgmma::Major::K>(weights, q_ + 4 * step, k.channels(step), step > 0);
    }
    cute::warpgroup_commit_batch();

    // dP = dO V^T.
    consumer_.wait(kValues, info);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kHeadDim / 16; ++step) {
      wgmma::mma_rs<T, wgmma::Major::K>(grad_weights, grad_out_ + 4 * step, v.channels(step), step > 0);
    }
    cute::warpgroup_commit_batch();
    const LoadInfo next = consumer_.read_info();
    const uint64_t valid = kMasked ? consumer_.valid_keys(info) : ~uint64_t{0};

    // P, while dP still runs.
    cute::warpgroup_wait<1>();
    wgmma::pin(weights);
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
      const float weight = fast_exp2(fmaf(weights[i], p_.mainloop.scale_log2, -lse_log2_[i / 2 % 2]));
      weights[i] = valid >> wgmma::column_of(i) & 1 ? weight : 0;
    }
    wgmma::pin(weights);
    cute::warpgroup_wait<0>();
    wgmma::pin(grad_weights);
    consumer_.release(kValues, info);

    // dS = P (dP - delta).
    uint32_t grad_scores[kRows / 4];
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      grad_scores[i] = pack<T>(weights[2 * i] * (grad_weights[2 * i] - delta_[i % 2]),
                               weights[2 * i + 1] * (grad_weights[2 * i + 1] - delta_[i % 2]));
    }

    // dQ += dS K.
    accumulate<T>(result_, grad_scores, k);
    cute::warpgroup_commit_batch();
    next_is_loaded_and_full = !kMasked && consumer_.is_loaded_and_full(next);
    cute::warpgroup_wait<0>();
    wgmma::pin(result_);
    consumer_.release(kKeys, info);
    return next;
  }

  __device__ void epilogue(int batch, int head, int tile) const {
    gradient_epilogue<T>(result_, p_.scale, p_.grad_q, p_.mainloop.queries, batch, head, tile);
  }

 private:
  const QueryGradientParams& p_;
  Consumer<Stages>& consumer_;
  uint32_t q_[kHeadDim / 4], grad_out_[kHeadDim / 4];
  float lse_log2_[2], delta_[2];
  float result_[kHeadDim / 2];
};

template <class T, int kHeadDim>
__global__ void __launch_bounds__((kQueryGradientConsumers + 1) * 128, 1)
    block_sparse_query_gradient(const __grid_constant__ QueryGradientParams p) {
  run_mainloop<QueryGradient<T, kHeadDim>>(p, &p.mainloop.q, &p.grad_out);
}

template <class T, int kHeadDim>
void launch_query_gradient(const Target& target, int blocks, const QueryGradientParams& params) {
  launch<block_sparse_query_gradient<T, kHeadDim>, (kQueryGradientConsumers + 1) * 128,
         sizeof(MainloopMemory<kHeadDim>)>(target, blocks, params);
}

}  // namespace attn::vsa
