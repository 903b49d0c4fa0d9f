// The gradient of q, SM90, in the frame of sweep.cuh. Each of two math warpgroups holds Q and dO in
// registers: S = Q K^T, dP = dO V^T, dS = P (dP - delta), dQ += dS K.
//
// Computing S and dP here and again for the key gradients costs seven products a pair of tiles, not five.
// In return nothing is added in global memory: no fp32 copy of dq, and the same bits in every run.
#pragma once

#include "gradient_store.cuh"
#include "sweep.cuh"

namespace attn::vsa {

template <class T, int kHeadDim>
class QueryGradient {
 public:
  static constexpr int kMembers = kQueryGradientMembers, kRegisters = 232, kHelperRegisters = 40;

  __device__ QueryGradient(const QueryGradientParams& params, Member<kHeadDim>& member) : p_(params), member_(member) {}

  __device__ void begin(Ticket ticket, int flat_tile) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int slot = Statistics::slot(accumulator_row(half));
      lse_log2_[half] = __ldg(p_.statistics[flat_tile].lse_log2 + slot);
      delta_[half] = __ldg(p_.statistics[flat_tile].delta + slot);
    }
    member_.take(kKeys, ticket, q_);
    member_.take(kValues, ticket, grad_out_);
#pragma unroll
    for (float& x : result_) x = 0;
  }

  // Folds a loaded key tile of kRows rows into the result, and returns the next ticket.
  template <int kRows, bool kMasked>
  __device__ Ticket attend(Ticket ticket, bool& next_is_loaded_and_full) {
    float weights[kRows / 2], grad_weights[kRows / 2];
    const Tile<kHeadDim>&k = member_.stage(kKeys, ticket), &v = member_.stage(kValues, ticket);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kHeadDim / 16; ++step) {
      wgmma::multiply<T, wgmma::Major::K>(weights, q_ + 4 * step, k.channels(step), step > 0);
    }
    cute::warpgroup_commit_batch();
    member_.wait(kValues, ticket);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kHeadDim / 16; ++step) {
      wgmma::multiply<T, wgmma::Major::K>(grad_weights, grad_out_ + 4 * step, v.channels(step), step > 0);
    }
    cute::warpgroup_commit_batch();
    const Ticket next = member_.read_ticket();
    const uint64_t valid = kMasked ? member_.valid_keys(ticket) : ~uint64_t{0};

    cute::warpgroup_wait<1>();
    wgmma::pin(weights);
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
      const float weight = fast_exp2(fmaf(weights[i], p_.sweep.scale_log2, -lse_log2_[i / 2 % 2]));
      weights[i] = valid >> wgmma::column_of(i) & 1 ? weight : 0;
    }
    wgmma::pin(weights);
    cute::warpgroup_wait<0>();
    wgmma::pin(grad_weights);
    member_.release(kValues, ticket);

    uint32_t grad_scores[kRows / 4];
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      grad_scores[i] = pack<T>(weights[2 * i] * (grad_weights[2 * i] - delta_[i % 2]),
                               weights[2 * i + 1] * (grad_weights[2 * i + 1] - delta_[i % 2]));
    }
    wgmma::pin(grad_scores);
    wgmma::pin(result_);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kRows / 16; ++step) {
      wgmma::multiply<T, wgmma::Major::MN>(result_, grad_scores + 4 * step, k.rows(step), true);
    }
    cute::warpgroup_commit_batch();
    next_is_loaded_and_full = !kMasked && member_.is_loaded_and_full(next);
    cute::warpgroup_wait<0>();
    wgmma::pin(result_);
    member_.release(kKeys, ticket);
    return next;
  }

  __device__ void finish(int batch, int head, int tile) const {
    store_gradient<T>(result_, p_.scale, p_.grad_q, p_.sweep.queries, batch, head, tile);
  }

 private:
  const QueryGradientParams& p_;
  Member<kHeadDim>& member_;
  uint32_t q_[kHeadDim / 4], grad_out_[kHeadDim / 4];
  float lse_log2_[2], delta_[2];
  float result_[kHeadDim / 2];
};

template <class T, int kHeadDim>
__global__ void __launch_bounds__((kQueryGradientMembers + 1) * 128, 1)
    block_sparse_query_gradient(const __grid_constant__ QueryGradientParams p) {
  run_sweep<QueryGradient<T, kHeadDim>, kHeadDim>(p, &p.grad_out);
}

template <class T, int kHeadDim>
void launch_query_gradient(const Target& target, int blocks, const QueryGradientParams& params) {
  launch<block_sparse_query_gradient<T, kHeadDim>, (kQueryGradientMembers + 1) * 128, sizeof(SweepMemory<kHeadDim>)>(
      target, blocks, params);
}

}  // namespace attn::vsa
