// Block-sparse attention forward, SM90, on the mainloop of mainloop.cuh. Each of three consumer warpgroups holds Q
// in registers: S = Q K^T, softmax, O += P V. An empty list yields out = 0, lse = -inf.
#pragma once

#include "accumulator.cuh"
#include "mainloop.cuh"

namespace attn::vsa {

// A query tile in registers, for scores in the activations' own type. forward_int8.cuh has the other kind.
template <class T, int kHeadDim>
class Queries {
 public:
  using Params = ForwardParams;
  using Stages = MainloopMemory<kHeadDim>;
  using Score = float;
  static constexpr bool kIsPipelined = false;

  __device__ void load(const Params&, Consumer<Stages>& consumer, LoadInfo info, int) {
    consumer.template take<kKeys>(info, words_);
  }

  template <int kCount>
  __device__ void multiply(Score (&scores)[kCount], const Tile<kHeadDim>& k) const {
#pragma unroll
    for (int step = 0; step < kHeadDim / 16; ++step) {
      wgmma::mma_rs<T, wgmma::Major::K>(scores, words_ + 4 * step, k.channels(step), step > 0);
    }
  }

  // What turns the scores of this thread's two rows into base-2 logits.
  __device__ float2 scales(const Params& p, const Consumer<Stages>&, LoadInfo) const {
    return {p.mainloop.scale_log2, p.mainloop.scale_log2};
  }

  __device__ Row row(const Tiling& tiling, const Place& place, int half) const {
    return tiling.row(place, accumulator_row(half));
  }

 private:
  uint32_t words_[kHeadDim / 4];
};

template <class T, int kHeadDim, class Q>
class Forward {
 public:
  using Params = typename Q::Params;
  using Stages = typename Q::Stages;
  static constexpr bool kIsPipelined = Q::kIsPipelined;
  static constexpr int kConsumers = kForwardConsumers, kRegisters = 160, kProducerRegisters = 32;
  static_assert(128 * (kConsumers * kRegisters + kProducerRegisters) <= 65536, "an SM has 64K registers");
  static_assert(kHeadDim % kPanel == 0, "a row is whole swizzled panels");

  __device__ Forward(const Params& params, Consumer<Stages>& consumer) : p_(params), consumer_(consumer) {}

  // Prologue: Q moves to registers.
  __device__ void begin(LoadInfo info, int flat_tile) {
    q_.load(p_, consumer_, info, flat_tile);
    result_.reset();
  }

  // Folds a loaded key tile of kRows rows into the result, and returns the next load's info.
  template <int kRows, bool kMasked>
  __device__ LoadInfo attend(LoadInfo info, bool& next_is_loaded_and_full) {
    typename Q::Score scores[kRows / 2];
    const Tile<kHeadDim>& v = consumer_.template stage<kValues>(info);

    // S = Q K^T. While it runs, look ahead to the next load.
    issue_scores(info, scores);
    const LoadInfo next = consumer_.read_info();
    const uint64_t valid = kMasked ? consumer_.valid_keys(info) : ~uint64_t{0};
    const float2 scales = q_.scales(p_, consumer_, info);
    cute::warpgroup_wait<0>();
    float logits[kRows / 2];
    take_scores(info, scores, logits, scales, valid);

    // P V goes in parts, so that the tensor cores work on one while the next is exponentiated.
    constexpr int kParts = kRows > 16 ? 2 : 1, kSteps = kRows / 16 / kParts;
    uint32_t weights[kParts][4 * kSteps];
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      result_.to_weights(logits + 8 * kSteps * part, weights[part]);
      if (part == 0) {
        consumer_.wait(kValues, info);
        wgmma::pin(result_.out);
      }
      wgmma::pin(weights[part]);
      cute::warpgroup_arrive();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        wgmma::mma_rs<T, wgmma::Major::MN>(result_.out, weights[part] + 4 * step, v.rows(part * kSteps + step), true);
      }
    }
    cute::warpgroup_commit_batch();
    next_is_loaded_and_full = !kMasked && consumer_.is_loaded_and_full(next);
    finish_values(info);
    return next;
  }

  // Folds in a run of full tiles, of which the first has arrived. A tile's Q K^T is issued with the last one's P V, so a
  // step waits for the tensor cores once. All four warps must issue the same MMAs, so the run's end cannot depend on
  // what a warp finds to have arrived.
  __device__ LoadInfo attend_pipelined(LoadInfo info) {
    uint32_t weights[kTile / 4];
    LoadInfo next;
    {
      typename Q::Score scores[kTile / 2];
      issue_scores(info, scores);
      next = consumer_.read_ahead();
      const float2 scales = q_.scales(p_, consumer_, info);
      cute::warpgroup_wait<0>();
      float logits[kTile / 2];
      take_scores(info, scores, logits, scales, ~uint64_t{0});
      result_.to_weights(logits, weights);
    }
    while (next.content() == kTile && next.is_close_behind(info)) {
      typename Q::Score scores[kTile / 2];
      consumer_.wait(kKeys, next);
      const float2 scales = q_.scales(p_, consumer_, next);
      issue_scores(next, scores);
      issue_values(info, weights);
      const LoadInfo after = consumer_.read_ahead();
      finish_values(info);
      weigh(next, scores, scales, weights);
      info = next, next = after;
    }
    issue_values(info, weights);
    finish_values(info);
    return next;
  }

  __device__ void epilogue(int batch, int head, int tile) const {
    const Tiling& tiling = p_.mainloop.queries;
    const Place place = tiling.place(tile);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      result_.store(p_.results, batch, head, tile >> tiling.tile_shift, half, q_.row(tiling, place, half));
    }
  }

 private:
  // S = Q K^T.
  template <int kCount>
  __device__ void issue_scores(LoadInfo info, typename Q::Score (&scores)[kCount]) {
    if constexpr (kIsPipelined) wgmma::reserve(scores);
    cute::warpgroup_arrive();
    q_.multiply(scores, consumer_.template stage<kKeys>(info));
    cute::warpgroup_commit_batch();
  }

  // Scales and masks the finished S, and rescales O in the rare case that the offset must move.
  template <int kCount>
  __device__ void take_scores(LoadInfo info, typename Q::Score (&scores)[kCount], float (&logits)[kCount],
                              float2 scales, uint64_t valid) {
    wgmma::pin(scores);
    consumer_.release(kKeys, info);
    if (result_.must_move_for(result_.to_logits(scores, logits, scales, valid)))
      result_.rescale(result_.move_offset(logits));
  }

  // Turns the finished S of a full tile into P. It does not wait to learn whether the offset must move, but starts again
  // in that rare case.
  __device__ void weigh(LoadInfo info, typename Q::Score (&scores)[kTile / 2], float2 scales,
                        uint32_t (&weights)[kTile / 4]) {
    wgmma::pin(scores);
    consumer_.release(kKeys, info);
    const SoftmaxRow before[] = {result_.softmax[0], result_.softmax[1]};
    float logits[kTile / 2];
    const int largest = result_.to_logits(scores, logits, scales, ~uint64_t{0});
    result_.to_weights(logits, weights);
    wgmma::pin(weights);
    if (result_.must_move_for(largest)) {
      result_.softmax[0] = before[0], result_.softmax[1] = before[1];
      result_.rescale(result_.move_offset(logits));
      result_.to_weights(logits, weights);
    }
  }

  // O += P V.
  __device__ void issue_values(LoadInfo info, uint32_t (&weights)[kTile / 4]) {
    consumer_.wait(kValues, info);
    accumulate<T>(result_.out, weights, consumer_.template stage<kValues>(info));
  }

  __device__ void finish_values(LoadInfo info) {
    cute::warpgroup_wait<0>();
    wgmma::pin(result_.out);
    consumer_.release(kValues, info);
  }

  const Params& p_;
  Consumer<Stages>& consumer_;
  Q q_;
  Accumulator<T, kHeadDim> result_;
};

template <class T, int kHeadDim>
__global__ void __launch_bounds__((kForwardConsumers + 1) * 128, 1)
    block_sparse_forward(const __grid_constant__ ForwardParams p) {
  run_mainloop<Forward<T, kHeadDim, Queries<T, kHeadDim>>>(p, &p.mainloop.q, nullptr);
}

template <class T, int kHeadDim>
void launch_forward(const Target& target, int blocks, const ForwardParams& params) {
  launch<block_sparse_forward<T, kHeadDim>, (kForwardConsumers + 1) * 128, sizeof(MainloopMemory<kHeadDim>),
         Start::kEarly>(target, blocks, params);
}

}  // namespace attn::vsa
