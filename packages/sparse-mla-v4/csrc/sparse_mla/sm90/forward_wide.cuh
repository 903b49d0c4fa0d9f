// Sparse MLA, SM90, for items of up to 64 heads, which are the M axis of both MMAs. A persistent CTA takes
// items in a fixed order: heads of one query, against its selected rows or a split of them.
//
// Registers hold Q and the output but not in one warpgroup, so each MMA has its own. A stage of the ring
// serves as keys, then as values, and after an item's last tile as the way out.
//
//   Warps  Role    Regs  Work
//   0-3    score   152   Q in registers, but for its last channels: S = Q K^T, softmax, P to shared memory
//   4-11   value   160   256 channels a warpgroup: O += P V, and the epilogue, while the next item starts
//   12-15  gather  40    waits for ready flags, copies rows asynchronously, widens quantised rows in place
//
//   Barrier           Signalled by  Meaning
//   weights_ready[i]  score         slot i holds a tile's P and factors
//   weights_free[i]   value         and they have been used
//
// Tensor cores:  S(j+1)   P V(j)    S(j+2)   P V(j+1)
// Score warps:            P(j+1)             P(j+2)
// P(j) is announced only late in S(j+1). Otherwise the two MMAs would share the tensor cores and end
// together, which leaves those idle during the softmax.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "attn/common/accumulator_rows.cuh"
#include "attn/sm90/tensor_map.cuh"
#include "sparse_mla/common/epilogue.cuh"
#include "sparse_mla/common/gather.cuh"
#include "sparse_mla/common/pipeline.cuh"
#include "sparse_mla/common/signals.cuh"
#include "sparse_mla/common/softmax.cuh"

namespace attn::mla {

// The kernel's shared memory.
template <int kDim>
struct WideMemory {
  static constexpr int kPanels = kDim / 64, kRegisterPanels = 6;

  // What the value warps need besides P.
  struct Slot {
    float2 factors[32];  // for the sum so far, by quad
    // After the last tile:
    float2 multipliers[32];
    float2 statistics[kGroupHeads];
  };

  Panel<kGroupHeads> q_tail[kPanels - kRegisterPanels];
  Panel<kGroupHeads> weights;  // the two slots' P side by side
  Ring<kDim, kDim == 512 ? 6 : 5, kPanels, 256> ring;
  float sinks[kGroupHeads];
  Slot slots[2];
  Barrier weights_ready[2], weights_free[2];

  // Called by the whole CTA.
  __device__ void init() {
    ring.init();
    if (const uint32_t i = threadIdx.x; i < 2) weights_ready[i].init(128), weights_free[i].init(256);
  }
};

// The warpgroup that turns key tiles into softmax weights.
template <int kDim>
class Score {
  using Scores = OnlineSoftmax<kStageRows>::Scores;
  using Weights = OnlineSoftmax<kStageRows>::Weights;
  using Memory = WideMemory<kDim>;
  static constexpr int kPanels = Memory::kPanels, kRegisterPanels = Memory::kRegisterPanels, kSteps = 4 * kPanels;
  // The steps of an MMA after which the previous tile's weights are stored, and announced.
  static constexpr int kStoreStep = 2, kAnnounceStep = kSteps - 14;
  static_assert(kStoreStep < kAnnounceStep && kRegisterPanels < kPanels, "the rotary panel is in shared memory");

 public:
  __device__ Score(const Params& params, Memory& shared) : p_(params), shared_(shared), ring_(shared.ring) {}

  __device__ void run() {
    for (uint32_t number = blockIdx.x, turn = 0; number < p_.items; number += gridDim.x, ++turn) {
      // Prologue: Q, and the first tile's scores.
      const Item item = p_.item(number);
      if (item.first_head != first_head_) take_sinks(item);
      take_query(has_second_half(item), ring_.rotations(turn));
      bool is_filled = false;
      TileInfo info = score(is_filled, [](int) {});

      // Mainloop: one tile's softmax is interleaved with the next tile's S = Q K^T.
      for (bool is_first = true;; is_first = false) {
        Scores exponents;
        const float2 factors = softmax_.to_exponents(scores_, info.valid, is_first, exponents);
        if (info.is_last) {
          store_weights(exponents, factors);
          break;
        }
        info = score(is_filled, [&](int step) {
          if (step == kStoreStep) store_weights(exponents, factors);
          if (step == kSteps - 8) is_filled = ring_.filled[next_.index()].test(next_.parity());
          if (step == kAnnounceStep) announce();
        });
      }
      epilogue();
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
    // Addresses that were computed once for all items would take registers from the mainloop.
    const uint32_t lane = fresh_thread() % 32, head = fresh_thread() / 32 * 16 + operand_row(lane),
                   row = head % kStageRows;
    const bool is_raw = uniform(rotations.has_q);
    Squares squares;

    sync<NamedBarrier::kScore>();  // no MMA reads the last item's tail any more

    // The last panels go to shared memory, rotated if Q is raw.
#pragma unroll
    for (int panel = kRegisterPanels; panel < kPanels; ++panel) {
      uint32_t words[16];
#pragma unroll
      for (int step = 0; step < 4; ++step) stage[panel].load(row, operand_chunk(step, lane), words + 4 * step);
      if (is_raw) {
        squares.add(words, 16);
#pragma unroll
        for (int step = 0; step < 4 && panel == kPanels - 1; ++step)
          rotate_operand(words + 4 * step, rotations.q, step);
      }
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        shared_.q_tail[panel - kRegisterPanels].store(head, operand_chunk(step, lane), words + 4 * step);
      }
    }

    // The others stay in registers.
#pragma unroll
    for (int step = 0; step < 4 * kRegisterPanels; ++step)
      stage[step / 4].load(row, operand_chunk(step % 4, lane), q_ + 4 * step);
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    sync<NamedBarrier::kScore>();
    ring_.free[first].arrive(2);
    ring_.free[second].arrive_if(has_second, 2);

    softmax_.reset(p_.scale_log2);
    if (!is_raw) return;
    squares.add(q_, 16 * kRegisterPanels);
    softmax_.normalise(squares, kDim, p_);
  }

  // Leaves the next tile's scores in `scores_`, and claims a slot. `meanwhile(step)` follows each step.
  template <class Meanwhile>
  __device__ TileInfo score(bool is_filled, Meanwhile meanwhile) {
    const uint32_t stage = next_.index();
    ring_.filled[stage].wait_unless(is_filled, next_.parity());
    // Widened rows come from ordinary stores. Copied ones need only their barrier, as in FlashAttention-3.
    if (p_.formats) cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    next_.advance();
    wgmma::pin(q_);
    wgmma::pin(scores_);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint64_t keys = ring_.steps[stage][step / 4].channels(step % 4);
      if (step < 4 * kRegisterPanels) {
        wgmma::mma_rs<Bf16, wgmma::Major::K>(scores_, q_ + 4 * step, keys, step > 0);
      } else {
        const uint64_t tail = shared_.q_tail[step / 4 - kRegisterPanels].channels(step % 4);
        wgmma::mma_ss<Bf16>(scores_, tail, keys, true);
      }
      meanwhile(step);
    }
    cute::warpgroup_commit_batch();
    TileInfo info = ring_.infos[stage];
    shared_.weights_free[tiles_ % 2].wait(~(tiles_ / 2) & 1);
    info.is_last = __any_sync(kWholeWarp, info.is_last);
    cute::warpgroup_wait<0>();
    wgmma::pin(scores_);
    return info;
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

  __device__ void epilogue() {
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

// The bf16 output, in boxes of 16 heads by 64 channels.
inline CUtensorMap output_map(const Params& p) {
  const auto& out = p.results.out;
  return tensor_map_16bit(out.data,
                          {{kValueDim, 1, 64}, {p.results.heads, out.head_stride, 16}, {p.rows, out.row_stride, 1}});
}

// A warpgroup that sums the weighted values of 256 channels, and writes them out.
template <int kDim>
class Value {
  using Memory = WideMemory<kDim>;
  static constexpr int kChannels = kValueDim / 2, kCount = kChannels / 2;

 public:
  __device__ Value(const Params& params, const CUtensorMap& out, Memory& shared)
      : p_(params), out_(out), shared_(shared), ring_(shared.ring), warp_(uniform(threadIdx.x / 32 - 4)) {}

  __device__ void run() {
    for (uint32_t number = blockIdx.x; number < p_.items; number += gridDim.x) {
      const Item item = p_.item(number);

      // Skip the stages that bring Q.
      for (int half = 0; half <= has_second_half(item); ++half) next_.advance();
#pragma unroll
      for (float& x : sum_) x = 0;
      // With a branch round the releases, the compiler takes this role as divergent.
      for (bool is_last = false; !is_last;) {
        is_last = add_tile();
        release_stage(!is_last), release_weights(!is_last);
      }

      // Epilogue: normalise, and store the output, the statistics and any partial or FP8 result.
      const auto& slot = shared_.slots[tiles_ % 2];
      rescale(sum_, slot.multipliers[quad()]);

      const int first_head = item.first_head + warp_ % 4 * 16;
      const bool is_split = p_.partials.splits > 1;
      if (p_.results.out.data && !is_split) store_through_stage(item, first_head);
      release_stage();
      if (const uint32_t row = 32 * warp_ + lane_id(); warp_ < 2) {
        store_statistics(p_, item, item.first_head + row, slot.statistics[row]);
      }
      release_weights();
      const Epilogue<kCount> write{p_, item, first_head, int(side() * kChannels), sum_};
      if (is_split) {
        write.partial();
      } else if (p_.results.fp8_values.data) {
        write.fp8(ring_.rotations(number / gridDim.x));
      }

      // Raise the flag once the stores have landed.
      if (p_.signals.o_ready) {
        cuda::ptx::cp_async_bulk_wait_group(cuda::ptx::n32_t<0>{});
        cuda::ptx::fence_proxy_async(cuda::ptx::space_global);
        sync<NamedBarrier::kValue>();
        if (threadIdx.x == 128) announce(p_, item);
      }
    }
  }

 private:
  __device__ uint32_t side() const { return warp_ / 4; }
  __device__ static uint32_t quad() { return threadIdx.x % 128 / 4; }

  __device__ void release_weights(bool condition = true) {
    shared_.weights_free[tiles_ % 2].arrive_if(condition);
    if (condition) ++tiles_;
  }

  __device__ void release_stage(bool condition = true) {
    ring_.free[next_.index()].arrive_if(condition);
    if (condition) next_.advance();
  }

  // Returns whether it was the item's last tile.
  __device__ bool add_tile() {
    const uint32_t slot = tiles_ % 2, stage = next_.index();
    shared_.weights_ready[slot].wait(tiles_ / 2 % 2);
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);  // for P: the score warps have less time for it

    // O = O * factor + P V.
    rescale(sum_, shared_.slots[slot].factors[quad()]);
    wgmma::pin(sum_);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kStageRows / 16; ++step) {
      // ptxas refuses N = 256 in a kernel that starts with 128 registers.
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        auto& sum = reinterpret_cast<float (&)[kCount / 2]>(sum_[half * kCount / 2]);
        const uint64_t values = ring_.steps[stage][4 * side() + 2 * half].rows(step);
        wgmma::mma_ss<Bf16, wgmma::Major::MN>(sum, shared_.weights.channels(2 * slot + step), values, true);
      }
    }
    cute::warpgroup_commit_batch();
    const bool is_last = __any_sync(kWholeWarp, ring_.infos[stage].is_last);
    cute::warpgroup_wait<0>();
    wgmma::pin(sum_);
    return is_last;
  }

  // Each warp passes its boxes through the two halves of one panel of the last tile's stage.
  __device__ void store_through_stage(const Item& item, int first_head) {
    sync<NamedBarrier::kValue>();  // no MMA reads the stage any more
    if (first_head >= item.end_head) return;
    auto* halves = reinterpret_cast<Panel<16>*>(&ring_.steps[next_.index()][warp_]);
    const uint32_t lane = fresh_thread() % 32;
#pragma unroll
    for (int box = 0; box < kChannels / 64; ++box) {
      Panel<16>& half = halves[box % 2];
      if (box >= 2) cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<1>{});
      __syncwarp();
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const float* x = sum_ + 32 * box + 8 * step;
        const uint32_t words[] = {pack<Bf16>(x[0], x[1]), pack<Bf16>(x[2], x[3]), pack<Bf16>(x[4], x[5]),
                                  pack<Bf16>(x[6], x[7])};
        half.store(operand_row(lane), operand_chunk(step, lane), words);
      }
      cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
      __syncwarp();
      store_box(&half, side() * kChannels + 64 * box, first_head, item.row);
      cuda::ptx::cp_async_bulk_commit_group();
    }
    cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<0>{});
  }

  // The output should not push the pools' rows out of L2.
  __device__ void store_box(const void* box, int channel, int head, int row) const {
    asm volatile(
        "{ .reg .pred p; elect.sync _|p, -1; @p cp.async.bulk.tensor.3d.global.shared::cta.bulk_group"
        ".L2::cache_hint [%0, {%2, %3, %4}], [%1], %5; }" ::"l"(&out_),
        "r"(cute::cast_smem_ptr_to_uint(box)), "r"(channel), "r"(head), "r"(row), "l"(kEvictFirst)
        : "memory");
  }

  const Params& p_;
  const CUtensorMap& out_;
  Memory& shared_;
  decltype(Memory::ring)& ring_;
  uint32_t warp_;  // of the eight
  Cursor<decltype(Memory::ring)::kStages> next_;
  uint32_t tiles_ = 0;  // added so far, of all items
  float sum_[kCount];
};

struct WideParams {
  CUtensorMap out;
  Params common;
};

template <int kDim, class... Formats>
__global__ void __launch_bounds__(512, 1) sparse_mla_wide(const __grid_constant__ WideParams params) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<WideMemory<kDim>*>(memory);
  const Params& p = params.common;
  shared.init();
  start(p);

  constexpr int kScoreRegisters = 152, kValueRegisters = 160, kGatherRegisters = 40;
  static_assert(128 * (kScoreRegisters + 2 * kValueRegisters + kGatherRegisters) <= 65536, "an SM has 64K registers");
  const uint32_t warpgroup = uniform(threadIdx.x / 128);
  if (warpgroup == 0) {
    cutlass::arch::warpgroup_reg_alloc<kScoreRegisters>();
    Score<kDim>(p, shared).run();
  } else if (warpgroup < 3) {
    cutlass::arch::warpgroup_reg_alloc<kValueRegisters>();
    Value<kDim>(p, params.out, shared).run();
  } else {
    cutlass::arch::warpgroup_reg_dealloc<kGatherRegisters>();
    gather<Formats...>(p, shared.ring);
  }
}

template <int kDim>
void launch_narrow(const Target& target, int blocks, const Params& params);

template <int kDim>
void launch_attention(const Target& target, int blocks, const Params& params) {
  if (params.group_heads <= 16) return launch_narrow<kDim>(target, blocks, params);
  static_assert(sizeof(WideMemory<kDim>) <= 227 * 1024, "a Hopper block has 227 KiB of shared memory");
  const WideParams wide{params.results.out.data ? output_map(params) : CUtensorMap{}, params};
  with_family<kDim>(params.formats, [&]<class... Formats>() {
    launch<sparse_mla_wide<kDim, Formats...>, 512, sizeof(WideMemory<kDim>), Start::kEarly>(target, blocks, wide);
  });
}

}  // namespace attn::mla
