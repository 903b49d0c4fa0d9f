// The SM100 kernel's thread that issues both products. In the second CTA of a pair it only says when a step is there.
#pragma once

#include "memory.cuh"

namespace attn::mla {

template <class Memory>
class Products {
  using Ring = Memory::Ring;
  using Major = tcgen05::Major;
  static constexpr int kCtas = Ring::kCtas;
  // In a ring of two steps, the gather warps need the first one back before they complete the second.
  static constexpr bool kScoresAhead = Ring::kSteps > 2;

  struct Tile {
    uint32_t step;
    bool is_last;
  };

 public:
  __device__ Products(const Params& params, Memory& shared)
      : p_(params), shared_(shared), ring_(shared.ring), base_(shared.tensor_memory) {}

  __device__ void run() {
    for (uint32_t number = Ring::first_item(), turn = 0; number < p_.items; number += Ring::item_stride(), ++turn) {
      tcgen05::wait(shared_.q_ready, turn % 2);
      for (int side = 0; side < kCtas; ++side, next_.advance()) ring_.free[next_.index()].arrive();
      Ring::side() == 0 ? multiply_item(turn) : relay_item();
    }
  }

 private:
  __device__ Tile wait_tile() {
    const uint32_t step = next_.index();
    ring_.filled[step].wait(next_.parity());
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    next_.advance();
    return {step, bool(ring_.notes[2 * step + 1].is_last)};
  }

  // The first arrival also says that this CTA's Q is in place.
  __device__ void relay_item() {
    for (bool is_last = false; !is_last; relayed_.advance()) {
      is_last = wait_tile().is_last;
      tcgen05::before_barrier();
      shared_.peer_filled[relayed_.index()].arrive_in(0);
    }
  }

  __device__ void multiply_item(uint32_t turn) {
    Tile tile = score(), next;
    tcgen05::wait(shared_.sums_read, ~turn % 2);
    for (bool is_first = true;; is_first = false, tile = next) {
      if (kScoresAhead && !tile.is_last) next = score();
      sum(tile.step, is_first);
      if (tile.is_last) break;
      if (!kScoresAhead) next = score();
    }
    tcgen05::commit<kCtas>(shared_.sums_ready);
  }

  // B's 128 rows are two panels of the same keys: neighbours, or the same panel in both CTAs.
  __device__ Tile score() {
    const Tile tile = wait_tile();
    if (kCtas > 1) shared_.peer_filled[relayed_.index()].wait(relayed_.parity()), relayed_.advance();
    tcgen05::wait(shared_.scores_read, ~scored_++ % 2);
    const uint64_t keys = tcgen05::descriptor(ring_.steps[tile.step]);
#pragma unroll
    for (int i = 0; i < 4 * Memory::kQueryPanels; ++i) {
      const int panel = kCtas > 1 ? i / 4 : min(i / 4 * 2, 7);
      tcgen05::multiply_halves<Bf16, Major::K, 2 * kStepRows, kCtas>(
          base_ + kScoreColumn, base_ + kQueryColumn + 8 * i,
          wgmma::advance(keys, panel * kPanelBytes + i % 4 * 32), i > 0);
    }
    tcgen05::commit<kCtas>(shared_.scores_ready);
    return tile;
  }

  // A product takes 256 channels: four panels, or two in each CTA.
  __device__ void sum(uint32_t step, bool is_first) {
    tcgen05::wait(shared_.weights_ready, summed_++ % 2);
    const uint64_t weights = tcgen05::descriptor(&shared_.weights);
    const uint64_t values = tcgen05::descriptor(ring_.steps[step], kPanelBytes);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int part = i / 4, sixteen = i % 4;
      tcgen05::multiply_halves<Bf16, Major::MN, 256, kCtas>(
          base_ + kSumColumn + 128 * part, wgmma::advance(weights, 32 * sixteen),
          wgmma::advance(values, part * 4 / kCtas * kPanelBytes + sixteen * 16 * 128), !is_first || sixteen > 0);
    }
    tcgen05::commit<kCtas>(shared_.weights_used);
    tcgen05::commit<kCtas>(ring_.free[step]);
  }

  static constexpr uint32_t kPanelBytes = sizeof(Panel<kStepRows>);

  const Params& p_;
  Memory& shared_;
  Ring& ring_;
  uint32_t base_, scored_ = 0, summed_ = 0;
  Cursor<Ring::kSteps> next_, relayed_;
};

}  // namespace attn::mla
