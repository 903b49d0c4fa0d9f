// The SM100 kernel's warpgroup that brings Q into tensor memory, and turns scores into softmax weights.
//
// The two halves of the lanes hold sums over different channels. So a warp swaps with its partner in the other half,
// and each ends up with the whole scores of 16 heads.
#pragma once

#include "../common/online_softmax.cuh"
#include "memory.cuh"

namespace attn::mla {

template <class Memory>
class Score {
  using Ring = Memory::Ring;
  using Scores = OnlineSoftmax<kStepRows>::Scores;
  using Weights = OnlineSoftmax<kStepRows>::Weights;

 public:
  __device__ Score(const Params& params, Memory& shared)
      : p_(params), shared_(shared), ring_(shared.ring), base_(shared.tensor_memory) {}

  __device__ void run() {
    for (uint32_t number = Ring::first_item(), turn = 0; number < p_.items; number += Ring::item_stride(), ++turn) {
      const int first_head = Ring::item(p_, number).first_head;
      const float sinks[] = {sink_of_item(p_, first_head + head(0)), sink_of_item(p_, first_head + head(1))};
      take_query(ring_.rotations(turn));
      for (bool is_first = true, is_last = false; !is_last; is_first = false, ++tiles_) {
        const Note* notes = ring_.notes + 2 * wait_step();
        is_last = __any_sync(kWholeWarp, notes[1].is_last);
        weigh(notes[0].valid | uint64_t{notes[1].valid} << 32, is_first);
        if (is_last) finish(sinks, turn);
        Memory::report(shared_.weights_ready);
      }
    }
  }

 private:
  // The 16 heads whose softmax is this warp's, and the thread's two of them.
  __device__ uint32_t own_heads() const { return quarter_.first_head() + 16 * quarter_.half(); }
  __device__ uint32_t head(int which) const { return own_heads() + 8 * which + lane_id() / 4; }
  // The head whose lane in tensor memory is this thread's.
  __device__ uint32_t lane_head() const { return quarter_.first_head() + lane_id(); }

  __device__ void meet_partner() const { tcgen05::meet(int(Meeting::kPartners) + quarter_.number % 2, 64); }

  __device__ uint32_t wait_step() {
    const uint32_t step = next_.index();
    ring_.filled[step].wait(next_.parity());
    next_.advance();
    return step;
  }

  // The last item's products with Q are complete, since its last scores have been read.
  __device__ void take_query(const Rotations& rotations) {
    const uint32_t first = wait_step(), second = Ring::kCtas > 1 ? wait_step() : first, half = quarter_.half();
    const bool is_raw = uniform(rotations.has_q);
    float squares = 0;
#pragma unroll 1
    for (int i = 0; i < Memory::kQueryPanels; ++i) {
      auto& panel = ring_.steps[half ? second : first][Ring::kCtas > 1 ? i : min(2 * i + half, 8)];
      uint32_t words[32];
#pragma unroll
      for (int chunk = 0; chunk < 8; ++chunk) {
        const uint4 x = i < 4 || half ? *panel.chunk(lane_head(), chunk) : uint4{};
        words[4 * chunk] = x.x, words[4 * chunk + 1] = x.y, words[4 * chunk + 2] = x.z, words[4 * chunk + 3] = x.w;
      }
      if (is_raw) squares += preprocess(words, half && i == Memory::kQueryPanels - 1 ? rotations.q : nullptr);
      const uint32_t address = base_ + quarter_.lanes() + kQueryColumn + 32 * i;
      tcgen05::store(address, words);
      tcgen05::store(address + 16, words + 16);
    }
    tcgen05::publish(shared_.q_ready);

    softmax_.reset(p_.scale_log2);
    if (!is_raw) return;
    shared_.squares[half][lane_head()] = squares;
    meet_partner();
    const uint32_t of_quad = lane_id() % 4;
    const auto part = [&](int which) { return of_quad < 2 ? shared_.squares[of_quad][head(which)] : 0; };
    softmax_.normalise({part(0), part(1)}, Memory::kDim, p_.q_eps);
  }

  // Returns the sum of the squares, and rotates unless `cos_sin` is null.
  __device__ static float preprocess(uint32_t (&words)[32], const float* cos_sin) {
    Squares squares;
    squares.add(words, 32);
    if (cos_sin) {
#pragma unroll
      for (int pair = 0; pair < 32; ++pair) {
        const float2 x = rotated<1>(unpack<Bf16>(words[pair]), cos_sin, pair);
        words[pair] = pack<Bf16>(x.x, x.y);
      }
    }
    return squares.of_head[0] + squares.of_head[1];
  }

  __device__ void load_scores(Scores& scores) {
    Scores given;
    tcgen05::wait(shared_.scores_ready, tiles_ % 2);
    tcgen05::load_fragment(base_ + quarter_.lanes(1 - quarter_.half()) + kScoreColumn, given);
    // A warp writes the box that it read last time, so nobody else can still be reading it.
    const uint32_t box = quarter_.number ^ tiles_ % 2 * 2;
#pragma unroll
    for (int i = 0; i < kStepRows / 2; i += 4) {
      shared_.mail[box][i / 4][lane_id()] = {given[i], given[i + 1], given[i + 2], given[i + 3]};
    }
    tcgen05::load_fragment(base_ + quarter_.lanes(quarter_.half()) + kScoreColumn, scores);
    Memory::report(shared_.scores_read);
    meet_partner();
#pragma unroll
    for (int i = 0; i < kStepRows / 2; i += 4) {
      const float4 x = shared_.mail[box ^ 2][i / 4][lane_id()];
      scores[i] += x.x, scores[i + 1] += x.y, scores[i + 2] += x.z, scores[i + 3] += x.w;
    }
  }

  __device__ void weigh(uint64_t valid, bool is_first) {
    Scores scores, exponents;
    Weights weights;
    load_scores(scores);
    const float2 factors = softmax_.to_exponents(scores, valid, is_first, exponents);
    if (lane_id() % 4 == 0) shared_.factors[head(0)] = factors.x, shared_.factors[head(1)] = factors.y;
    softmax_.weigh(exponents, weights);
    meet_partner();
    const float factor = shared_.factors[lane_head()];

    tcgen05::wait(shared_.weights_used, ~tiles_ % 2);
#pragma unroll
    for (int step = 0; step < kStepRows / 16; ++step) {
      shared_.weights.store(own_heads() + operand_row(), operand_chunk(step), weights + 4 * step);
    }
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    if (__any_sync(kWholeWarp, factor != 1)) [[unlikely]] rescale_sums(factor);
  }

  __device__ void rescale_sums(float factor) {
#pragma unroll 1
    for (uint32_t column = 0; column < kValueDim / 2; column += 32) {
      const uint32_t address = base_ + quarter_.lanes() + kSumColumn + column;
      float sums[32];
      uint32_t words[32];
      tcgen05::load(address, sums);
#pragma unroll
      for (int i = 0; i < 32; ++i) words[i] = __float_as_uint(sums[i] * factor);
      tcgen05::store(address, words);
      tcgen05::store(address + 16, words + 16);
    }
    tcgen05::land_stores();
  }

  // The endings of two items ago have been read, since the last item's sums have begun.
  __device__ void finish(const float (&sinks)[2], uint32_t turn) {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const Softmax softmax = softmax_.finish(which);
      auto& ending = shared_.endings[turn % 2][head(which)];
      if (lane_id() % 4 == 0) ending = {softmax.multiplier(sinks[which]), softmax.statistics()};
    }
    shared_.ended[turn % 2].arrive();
  }

  const Params& p_;
  Memory& shared_;
  Ring& ring_;
  Quarter quarter_;
  uint32_t base_, tiles_ = 0;  // weighed so far, of all items
  Cursor<Ring::kSteps> next_;
  OnlineSoftmax<kStepRows> softmax_;
};

}  // namespace attn::mla
