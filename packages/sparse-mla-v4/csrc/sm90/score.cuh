// The warpgroup that turns key tiles into softmax weights. A thread has slices of two heads.
#pragma once

#include "../common/results.cuh"
#include "attn/accumulator_rows.cuh"
#include "memory.cuh"

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>

namespace attn::mla {

template <int kDim>
class Score {
  static constexpr int kPanels = Memory<kDim>::kPanels, kRegisterPanels = Memory<kDim>::kRegisterPanels;
  // A logit may exceed the offset by so much before the offset moves and the value warps must rescale.
  static constexpr float kHeadroom = 8;
  using Scores = float[kStageRows / 2];

 public:
  __device__ Score(const Params& params, Memory<kDim>& shared) : p_(params), shared_(shared) {}

  __device__ void run() {
    for (uint32_t number = blockIdx.x, turn = 0; number < p_.items; number += gridDim.x, ++turn) {
      take_query(has_second_half(p_, p_.item(number)), shared_.rotations[turn % Memory<kDim>::kTurns]);
      heads_[0] = heads_[1] = {kNoOffset, 0, -kInfinity};
      for (bool is_first = true; !weigh_tile(is_first);) is_first = false;
      finish(p_.item(number));
      shared_.weights_ready[(tiles_ - 1) % 2].arrive();
    }
  }

 private:
  // The four words of an A operand lie at these rows and chunks of a panel, for ldmatrix and stmatrix.
  __device__ static uint32_t matrix_row() { return threadIdx.x / 32 * 16 + lane_id() % 16; }
  __device__ static uint32_t matrix_chunk(int step) { return 2 * step + lane_id() / 16; }

  __device__ static void store_operand(Panel<kGroupHeads>& panel, int step, const uint32_t* a) {
    auto* destination = reinterpret_cast<cute::uint128_t*>(panel.chunk(matrix_row(), matrix_chunk(step)));
    cute::SM90_U32x4_STSM_N::copy(a[0], a[1], a[2], a[3], *destination);
  }

  __device__ uint32_t wait_stage() {
    const uint32_t stage = next_.index();
    shared_.filled[stage].wait(next_.parity());
    next_.advance();
    return stage;
  }

  // Heads that the item lacks become zeros. The norm is not applied to Q, but to the scale of its scores.
  __device__ void take_query(bool has_second, const typename Memory<kDim>::Rotations& rotations) {
    const uint32_t first = wait_stage(), second = has_second ? wait_stage() : first;
    const bool is_upper = uniform(threadIdx.x / 64), is_present = has_second || !is_upper;
    auto& stage = shared_.stages[is_upper ? second : first];
    const auto read = [&](int step, uint32_t* a) {
      const uint4* source = stage[step / 4].chunk(matrix_row() % kStageRows, matrix_chunk(step % 4));
      a[0] = a[1] = a[2] = a[3] = 0;
      if (is_present)
        cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(source), a[0], a[1], a[2], a[3]);
    };
    float squares[2] = {};
    const auto add_squares = [&](uint32_t word, int i) {
      const float2 x = unpack<Bf16>(word);
      squares[i % 2] = fmaf(x.x, x.x, fmaf(x.y, x.y, squares[i % 2]));
    };
    const bool is_raw = uniform(rotations.has_q);

    meet<Meeting::kScore>();  // no product reads the last item's tail any more
#pragma unroll
    for (int step = 4 * kRegisterPanels; step < 4 * kPanels; ++step) {
      uint32_t a[4];
      read(step, a);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        add_squares(a[i], i);
        if (step / 4 < kPanels - 1 || !is_raw) continue;
        const float2 x = rotated<1>(unpack<Bf16>(a[i]), rotations.q, step % 4 * 8 + i / 2 * 4 + lane_id() % 4);
        a[i] = pack<Bf16>(x.x, x.y);
      }
      store_operand(shared_.q_tail[step / 4 - kRegisterPanels], step % 4, a);
    }
#pragma unroll
    for (int step = 0; step < 4 * kRegisterPanels; ++step) read(step, q_ + 4 * step);
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    meet<Meeting::kScore>();
    shared_.free[first].arrive(2);
    shared_.free[second].arrive_if(has_second, 2);

    scales_[0] = scales_[1] = p_.scale_log2;
    if (!is_raw) return;
#pragma unroll
    for (int i = 0; i < 16 * kRegisterPanels; ++i) add_squares(q_[i], i);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // The floor keeps the scores of an all-zero head finite when eps is 0.
      const float mean = fmaf(quad_sum(squares[half]), 1.0f / kDim, p_.q_eps);
      scales_[half] *= rsqrtf(fmaxf(mean, cuda::std::numeric_limits<float>::min()));
    }
  }

  // Leaves the next tile's weights in a slot, and returns whether it was the item's last.
  __device__ bool weigh_tile(bool is_first) {
    const uint32_t stage = wait_stage(), slot = tiles_ % 2;
    Scores x;
    wgmma::pin(q_);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < 4 * kPanels; ++step) {
      const uint64_t keys = shared_.stages[stage][step / 4].channels(step % 4);
      if (step < 4 * kRegisterPanels) {
        wgmma::multiply<Bf16, wgmma::Major::K>(x, q_ + 4 * step, keys, step > 0);
      } else {
        wgmma::multiply_shared<Bf16>(x, shared_.q_tail[step / 4 - kRegisterPanels].channels(step % 4), keys, true);
      }
    }
    cute::warpgroup_commit_batch();
    shared_.weights_ready[slot ^ 1].arrive_if(!is_first);
    const uint4 valid = shared_.valid[stage];
    const bool is_last = uniform(shared_.is_last[stage]);
    cute::warpgroup_wait<0>();
    wgmma::pin(x);

    float factors[2];
    to_logits(x, valid, factors);
    uint32_t weights[kStageRows / 4];
#pragma unroll
    for (int i = 0; i < kStageRows / 4; ++i) {
      Softmax& head = heads_[i % 2];
      const float one = fast_exp2(x[2 * i] - head.offset), other = fast_exp2(x[2 * i + 1] - head.offset);
      head.total += one + other;
      weights[i] = pack<Bf16>(one, other);
    }

    shared_.weights_free[slot].wait(~(tiles_++ / 2) & 1);
#pragma unroll
    for (int step = 0; step < 2; ++step) store_operand(shared_.weights, 2 * slot + step, weights + 4 * step);
    auto& message = shared_.slots[slot];
    if (lane_id() % 4 < 2)
      message.factors[accumulator_row(lane_id() % 4)] = is_first ? 1 : lane_id() % 4 ? factors[1] : factors[0];
    if (threadIdx.x == 0) message.stage = stage, message.is_last = is_last;
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    return is_last;
  }

  // Scales and masks the scores, and moves the offsets if they have fallen too far behind.
  __device__ void to_logits(Scores& x, uint4 valid, float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < kStageRows / 2; ++i) x[i] *= scales_[i / 2 % 2];
    if (~(valid.x & valid.y & valid.z & valid.w)) {
      const uint32_t of_eights[] = {valid.x, valid.y, valid.z, valid.w};
#pragma unroll
      for (int i = 0; i < kStageRows / 2; ++i) {
        if (!(of_eights[i / 4] >> lane_id() % 4 * 8 >> i % 2 * 4 & 1)) x[i] = -kInfinity;
      }
    }
#pragma unroll
    for (int i = 0; i < kStageRows / 2; ++i) heads_[i / 2 % 2].largest = fmaxf(heads_[i / 2 % 2].largest, x[i]);

    factors[0] = factors[1] = 1;
    const auto lags = [](const Softmax& head) { return head.largest > head.offset + kHeadroom; };
    if (!__any_sync(kWholeWarp, lags(heads_[0]) || lags(heads_[1]))) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Softmax& head = heads_[half];
      const float moved = fmaxf(head.offset, quad_max(head.largest));
      factors[half] = fast_exp2(head.offset - moved);
      head.offset = moved, head.total *= factors[half];
    }
  }

  __device__ void finish(const Item& item) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Softmax softmax{heads_[half].offset, quad_sum(heads_[half].total), quad_max(heads_[half].largest)};
      const int head = item.first_head + accumulator_row(half), splits = p_.partials.splits;
      if (lane_id() % 4 != 0) continue;
      const bool exists = head < p_.results.heads;
      shared_.slots[(tiles_ - 1) % 2].multipliers[accumulator_row(half)] =
          softmax.multiplier(exists && splits == 1 ? p_.results.sink : nullptr, head);
      if (exists && splits == 1) softmax.store(p_.results, item.row, head);
      if (exists && splits > 1) {
        const int64_t flat_head = int64_t{item.row} * p_.results.heads + head;
        p_.partials.statistics[flat_head * splits + item.split] = {softmax.lse(), softmax.largest};
      }
    }
  }

  const Params& p_;
  Memory<kDim>& shared_;
  Cursor<Memory<kDim>::kStages> next_;
  uint32_t tiles_ = 0;  // weighed so far, of all items
  uint32_t q_[16 * kRegisterPanels];
  float scales_[2];
  Softmax heads_[2];  // `total` and `largest` are of this thread's columns only
};

}  // namespace attn::mla
