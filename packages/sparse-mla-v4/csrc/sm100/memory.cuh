// The shared and tensor memory of the SM100 kernel. attention.cuh says who waits for whom.
#pragma once

#include "../common/ring.cuh"
#include "attn/tcgen05.cuh"

namespace attn::mla {

inline constexpr int kStepRows = 2 * kStageRows;
// Where the sums, Q and the scores start, of the 512 columns.
inline constexpr uint32_t kSumColumn = 0, kQueryColumn = 256, kScoreColumn = 448, kColumns = 512;

template <int kDim_, uint32_t kCtas_>
struct Memory {
  static constexpr int kDim = kDim_, kCtas = kCtas_;
  // The panels of Q in each half of the lanes. A fifth has the channels beyond 512 in the upper half, and zeros below.
  static constexpr int kQueryPanels = kDim == 512 ? 4 : 5;
  using Ring = mla::Ring<kDim, (kDim == 512 ? 3 : 2) * kCtas, kCtas == 1 ? kDim / 64 : kQueryPanels, 1, 2, kCtas>;

  struct Ending {
    float multiplier;
    float2 statistics;
  };

  Panel<kGroupHeads> weights;
  Ring ring;
  float4 mail[4][kStepRows / 8][32];  // partial scores, from one warp to its partner
  float factors[kGroupHeads], squares[2][kGroupHeads];
  Ending endings[2][kGroupHeads];
  uint32_t tensor_memory;
  Barrier q_ready, peer_filled[Ring::kSteps], scores_ready, scores_read, weights_ready, weights_used;
  Barrier ended[2], sums_ready, sums_read;

  // Called by the whole CTA.
  __device__ void init() {
    ring.init();
    if (threadIdx.x > 0) return;
    for (Barrier& barrier : peer_filled) barrier.init(1);
    scores_ready.init(1), weights_used.init(1), sums_ready.init(1);
    scores_read.init(4 * kCtas), weights_ready.init(4 * kCtas), sums_read.init(4 * kCtas);
    q_ready.init(128), ended[0].init(128), ended[1].init(128);
  }

  // A warp's arrival at the thread that issues the products.
  __device__ static void report(Barrier& barrier) {
    tcgen05::before_barrier();
    __syncwarp();
    if (lane_id() == 0) kCtas == 1 ? barrier.arrive() : barrier.arrive_in(0);
    __syncwarp();
  }
};

// A warp's place in tensor memory: it reaches 32 heads, in the lower or upper half of the lanes.
struct Quarter {
  uint32_t number = uniform(threadIdx.x / 32 % 4);

  __device__ uint32_t half() const { return number / 2; }
  __device__ uint32_t first_head() const { return number % 2 * 32; }
  __device__ uint32_t lanes(uint32_t sixteen = 0) const { return (32 * number + 16 * sixteen) << 16; }
};

}  // namespace attn::mla
