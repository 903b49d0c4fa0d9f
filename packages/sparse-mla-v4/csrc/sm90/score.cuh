// The wide kernel's warpgroup that turns key tiles into softmax weights.
#pragma once

#include "attn/accumulator_rows.cuh"
#include "../common/online_softmax.cuh"
#include "wide_memory.cuh"

namespace attn::mla {

template <int kDim>
class Score {
  using Scores = OnlineSoftmax<kStageRows>::Scores;
  using Weights = OnlineSoftmax<kStageRows>::Weights;
  using Memory = WideMemory<kDim>;
  static constexpr int kPanels = Memory::kPanels, kRegisterPanels = Memory::kRegisterPanels, kSteps = 4 * kPanels;
  // The steps of a product after which the previous tile's weights are stored, and announced.
  static constexpr int kStoreStep = 2, kAnnounceStep = kSteps - 14;

 public:
  __device__ Score(const Params& params, Memory& shared) : p_(params), shared_(shared), ring_(shared.ring) {}

  __device__ void run() {
    for (uint32_t number = blockIdx.x, turn = 0; number < p_.items; number += gridDim.x, ++turn) {
      const Item item = p_.item(number);
      if (item.first_head != first_head_) take_sinks(item);
      take_query(has_second_half(item), ring_.rotations(turn));
      bool is_filled = false;
      Note note = multiply(is_filled, [](int) {});
      for (bool is_first = true;; is_first = false) {
        Scores exponents;
        const float2 factors = softmax_.to_exponents(scores_, note.valid, is_first, exponents);
        if (note.is_last) {
          store_weights(exponents, factors);
          break;
        }
        note = multiply(is_filled, [&](int step) {
          if (step == kStoreStep) store_weights(exponents, factors);
          if (step == kSteps - 8) is_filled = ring_.filled[next_.index()].test(next_.parity());
          if (step == kAnnounceStep) announce();
        });
      }
      finish();
      announce();
    }
  }

 private:
  __device__ static uint32_t head_row() { return threadIdx.x / 32 * 16 + operand_row(); }

  __device__ uint32_t wait_stage() {
    const uint32_t stage = next_.index();
    ring_.filled[stage].wait(next_.parity());
    next_.advance();
    return stage;
  }

  __device__ void take_sinks(const Item& item) {
    first_head_ = item.first_head;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = accumulator_row(half);
      if (lane_id() % 4 == 0) shared_.sinks[row] = sink_of_item(p_, first_head_ + row);
    }
  }

  // Without a second half, the upper warps repeat rows of the first, and nobody stores their results.
  __device__ void take_query(bool has_second, const Rotations& rotations) {
    const uint32_t first = wait_stage(), second = has_second ? wait_stage() : first;
    auto& stage = ring_.steps[uniform(threadIdx.x / 64) ? second : first];
    const uint32_t row = head_row() % kStageRows;
    const bool is_raw = uniform(rotations.has_q);
    Squares squares;

    meet<Meeting::kScore>();  // no product reads the last item's tail any more
#pragma unroll
    for (int panel = kRegisterPanels; panel < kPanels; ++panel) {
      uint32_t words[16];
#pragma unroll
      for (int step = 0; step < 4; ++step) stage[panel].load(row, operand_chunk(step), words + 4 * step);
      if (is_raw) {
        squares.add(words, 16);
#pragma unroll
        for (int step = 0; step < 4 && panel == kPanels - 1; ++step)
          rotate_operand(words + 4 * step, rotations.q, step);
      }
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        shared_.q_tail[panel - kRegisterPanels].store(head_row(), operand_chunk(step), words + 4 * step);
      }
    }
#pragma unroll
    for (int step = 0; step < 4 * kRegisterPanels; ++step)
      stage[step / 4].load(row, operand_chunk(step % 4), q_ + 4 * step);
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    meet<Meeting::kScore>();
    ring_.free[first].arrive(2);
    ring_.free[second].arrive_if(has_second, 2);

    softmax_.reset(p_.scale_log2);
    if (!is_raw) return;
    squares.add(q_, 16 * kRegisterPanels);
    softmax_.normalise(squares, kDim, p_.q_eps);
  }

  // Leaves the next tile's scores in `scores_`, and claims a slot. `meanwhile(step)` follows each step.
  template <class Meanwhile>
  __device__ Note multiply(bool is_filled, Meanwhile meanwhile) {
    const uint32_t stage = next_.index();
    ring_.filled[stage].wait_unless(is_filled, next_.parity());
    // Widened rows come from ordinary stores. Copied ones need only their barrier, as in FlashAttention-3.
    if (p_.pools[0].is_fp8 | p_.pools[1].is_fp8) cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    next_.advance();
    wgmma::pin(q_);
    wgmma::pin(scores_);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint64_t keys = ring_.steps[stage][step / 4].channels(step % 4);
      if (step < 4 * kRegisterPanels) {
        wgmma::multiply<Bf16, wgmma::Major::K>(scores_, q_ + 4 * step, keys, step > 0);
      } else {
        const uint64_t tail = shared_.q_tail[step / 4 - kRegisterPanels].channels(step % 4);
        wgmma::multiply_shared<Bf16>(scores_, tail, keys, true);
      }
      meanwhile(step);
    }
    cute::warpgroup_commit_batch();
    Note note = ring_.notes[stage];
    shared_.weights_free[tiles_ % 2].wait(~(tiles_ / 2) & 1);
    note.is_last = __any_sync(kWholeWarp, note.is_last);
    cute::warpgroup_wait<0>();
    wgmma::pin(scores_);
    return note;
  }

  __device__ void store_weights(const Scores& exponents, float2 factors) {
    Weights weights;
    softmax_.weigh(exponents, weights);
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      shared_.weights.store(head_row(), operand_chunk(2 * (tiles_ % 2) + step), weights + 4 * step);
    }
    if (lane_id() % 4 == 0) shared_.slots[tiles_ % 2].factors[threadIdx.x / 4] = factors;
  }

  __device__ void announce() { shared_.weights_ready[tiles_++ % 2].arrive(); }

  __device__ void finish() {
    const Softmax one = softmax_.finish(0), other = softmax_.finish(1);
    if (lane_id() % 4 != 0) return;
    auto& slot = shared_.slots[tiles_ % 2];
    const int rows[] = {accumulator_row(0), accumulator_row(1)};
    slot.multipliers[threadIdx.x / 4] = {one.multiplier(shared_.sinks[rows[0]]),
                                         other.multiplier(shared_.sinks[rows[1]])};
    slot.statistics[rows[0]] = one.statistics(), slot.statistics[rows[1]] = other.statistics();
  }

  const Params& p_;
  Memory& shared_;
  decltype(Memory::ring)& ring_;
  Cursor<decltype(Memory::ring)::kStages> next_;
  uint32_t tiles_ = 0;   // announced so far, of all items
  int first_head_ = -1;  // of the sinks in shared memory
  uint32_t q_[16 * kRegisterPanels];
  Scores scores_ = {};
  OnlineSoftmax<kStageRows> softmax_;
};

}  // namespace attn::mla
