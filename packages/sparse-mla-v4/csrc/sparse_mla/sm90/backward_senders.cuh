// The two ways in which a tile's dK leaves, a panel of 64 rows and 64 channels at a time.
//
// `take` copies a thread's part out of the accumulator, which is then free, and `send` writes such a copy. Channels keep
// the accumulator's order: of each 32, place 8 q + 2 j + e holds channel 8 j + 2 q + e.
#pragma once

#include <cuda/std/array>

#include "backward_pipeline.cuh"

namespace attn::mla {

using PanelSums = float[32];

// Stores terms in bf16, for `add_in_order`.
template <int kDim>
class TermSender {
 public:
  using Copy = cuda::std::array<uint4, 4>;

  TermSender() = default;

  // The thread's rows are at `column` of the item's indices and eight further, and have these slots.
  __device__ TermSender(const BackwardParams& p, int number, int column, const int (&slots)[2])
      : to_second_row_(p.head_groups.divisor * kDim), exists_{slots[0] >= 0, slots[1] >= 0} {
    const Item item = p.item(number);
    const int64_t term = (int64_t{item.row} * p.width + column) * p.head_groups.divisor + item.first_head / kGroupHeads;
    start_ = reinterpret_cast<uint4*>(p.terms + term * kDim) + fresh_thread() % 4;
  }

  __device__ Copy take(const PanelSums& x) const {
    Copy runs;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float* pair = x + i / 8 * 16 + i / 4 % 2 * 2 + i % 4 * 4;
      (&runs[i / 4].x)[i % 4] = pack<Bf16>(pair[0], pair[1]);
    }
    return runs;
  }

  __device__ void send(const Copy& runs, int panel) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (exists_[i % 2]) __stcs(start_ + i % 2 * to_second_row_ + 8 * panel + i / 2 * 4, runs[i]);
    }
  }

 private:
  uint4* start_;
  int to_second_row_;
  bool exists_[2];
};

// Adds to the rows' sums. Atomics are a fifth faster where eight lanes cover 128 bytes, so two quads swap halves and
// take their four rows in turns.
template <int kDim>
class SumSender {
 public:
  using Copy = cuda::std::array<float4, 8>;

  SumSender() = default;

  __device__ SumSender(const BackwardParams& p, int, int, const int (&slots)[2]) {
    const uint32_t lane = fresh_thread() % 32;
    is_odd_ = lane / 4 % 2;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int slot = __shfl_sync(kWholeWarp, slots[i / 2], lane / 8 * 8 + i % 2 * 4);
      starts_[i] = reinterpret_cast<float4*>(p.sums + int64_t{slot} * kDim) + lane % 4 * 2 + is_odd_;
      exists_[i] = slot >= 0;
    }
  }

  __device__ Copy take(const PanelSums& x) const {
    const auto own = [&](int i, int half) { return x[i / 8 * 16 + i / 4 % 2 * 2 + i / 2 % 2 * 4 + i % 2 + 8 * half]; };
    float theirs[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) theirs[i] = __shfl_xor_sync(kWholeWarp, is_odd_ ? own(i, 0) : own(i, 1), 4);
    Copy fours;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      (&fours[i / 4 * 2].x)[i % 4] = is_odd_ ? theirs[i] : own(i, 0);
      (&fours[i / 4 * 2 + 1].x)[i % 4] = is_odd_ ? own(i, 1) : theirs[i];
    }
    return fours;
  }

  __device__ void send(const Copy& fours, int panel) const {
    const auto add = [&](int i) { atomicAdd(starts_[i % 4] + 16 * panel + i / 4 * 8, fours[i]); };
    // Without a branch between them, all eight are queued at once.
    if (all_agree(exists_[0] & exists_[1] & exists_[2] & exists_[3])) {
#pragma unroll
      for (int i = 0; i < 8; ++i) add(i);
      return;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (exists_[i]) add(i), add(4 + i);
    }
  }

 private:
  float4* starts_[4];
  bool exists_[4], is_odd_;
};

}  // namespace attn::mla
