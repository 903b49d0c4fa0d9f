// Sparse MLA, SM100 and SM103. A persistent CTA takes items in a fixed order: 64 heads of one query, against its
// selected rows or a split of them, 64 rows a step. For 128 heads two CTAs form a pair, and each gathers half of
// the channels.
//
// Q, the scores and the sums stay in tensor memory. 64 heads would fill half of the tensor core, so each half of the
// lanes takes other channels: in S = Q K^T as a part of the sum, and in O += P V as its own output.
//
//   Warps  Role    Regs  Work
//   0-3    score   176   Q to tensor memory; softmax; P to shared memory; rarely, rescales the sums
//   4-7    output  136   the epilogue, while the next item starts
//   8-15   gather  64    as on Hopper, half of a step each: ready flags, copies, and widening FP8 rows in place
//   16     MMAs    40    one thread issues tcgen05.mma; the warp owns tensor memory
//
//   Barrier         Signalled by    Awaited by  Meaning
//   q_ready         score           MMAs        Q is in tensor memory, so its steps are free
//   peer_filled[i]  the second CTA  MMAs        it has its side of a step
//   scores_ready    commit          score       S is there
//   scores_read     score of both   MMAs        and has been loaded
//   weights_ready   score of both   MMAs        P is there, and the sums are rescaled
//   weights_used    commit          score       the MMA with P is complete
//   ended[i]        score           output      an item's multipliers and statistics are there
//   sums_ready      commit          output      and so are its sums
//   sums_read       output of both  MMAs        they have been loaded
//
// Tensor core:  S(j+1)  P V(j)  S(j+2)  P V(j+1)
// Score warps:          P(j+1)          P(j+2)
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "attn/sm100/tcgen05.cuh"
#include "sparse_mla/common/epilogue.cuh"
#include "sparse_mla/common/gather.cuh"
#include "sparse_mla/common/pipeline.cuh"
#include "sparse_mla/common/signals.cuh"
#include "sparse_mla/common/softmax.cuh"

#include <cute/arch/cluster_sm90.hpp>

namespace attn::mla {

inline constexpr int kStepRows = 2 * kStageRows;
// Where the sums, Q and the scores start, of the 512 columns.
inline constexpr uint32_t kSumColumn = 0, kQueryColumn = 256, kScoreColumn = 448, kColumns = 512;
static_assert(kSumColumn + kValueDim / 2 <= kQueryColumn && kQueryColumn + 5 * 32 <= kScoreColumn &&
                  kScoreColumn + kStepRows <= kColumns,
              "O, Q and S do not overlap in tensor memory");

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
};

// A warp's place in tensor memory: it reaches 32 heads, in the lower or upper half of the lanes.
struct Quarter {
  uint32_t number = uniform(threadIdx.x / 32 % 4);

  __device__ uint32_t half() const { return number / 2; }
  __device__ uint32_t first_head() const { return number % 2 * 32; }
  __device__ uint32_t lanes(uint32_t sixteen = 0) const { return (32 * number + 16 * sixteen) << 16; }
};

// The thread that issues both MMAs. In the second CTA of a pair it only says when a step is there.
template <class Memory>
class MmaIssuer {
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
  __device__ MmaIssuer(const Params& params, Memory& shared)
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
    return {step, bool(ring_.infos[2 * step + 1].is_last)};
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
    // Mainloop: where the ring has room, the next S is issued before this tile's P V.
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
      tcgen05::mma_halves<Bf16, Major::K, 2 * kStepRows, kCtas>(base_ + kScoreColumn, base_ + kQueryColumn + 8 * i,
                                                                wgmma::advance(keys, panel * kPanelBytes + i % 4 * 32),
                                                                i > 0);
    }
    tcgen05::commit<kCtas>(shared_.scores_ready);
    return tile;
  }

  // An MMA takes 256 channels: four panels, or two in each CTA.
  __device__ void sum(uint32_t step, bool is_first) {
    tcgen05::wait(shared_.weights_ready, summed_++ % 2);
    const uint64_t weights = tcgen05::descriptor(&shared_.weights);
    const uint64_t values = tcgen05::descriptor(ring_.steps[step], kPanelBytes);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int part = i / 4, sixteen = i % 4;
      tcgen05::mma_halves<Bf16, Major::MN, 256, kCtas>(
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

// The warpgroup that brings Q into tensor memory, and turns scores into softmax weights.
//
// The two halves of the lanes hold sums over different channels. So a warp swaps with its partner in the other half,
// and each ends up with the whole scores of 16 heads.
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
        const TileInfo* infos = ring_.infos + 2 * wait_step();
        is_last = __any_sync(kWholeWarp, infos[1].is_last);
        weigh(infos[0].valid | uint64_t{infos[1].valid} << 32, is_first);
        if (is_last) epilogue(sinks, turn);
        tcgen05::report<Memory::kCtas>(shared_.weights_ready);
      }
    }
  }

 private:
  // The 16 heads whose softmax is this warp's, and the thread's two of them.
  __device__ uint32_t own_heads() const { return quarter_.first_head() + 16 * quarter_.half(); }
  __device__ uint32_t head(int which) const { return own_heads() + 8 * which + lane_id() / 4; }
  // The head whose lane in tensor memory is this thread's.
  __device__ uint32_t lane_head() const { return quarter_.first_head() + lane_id(); }

  __device__ void sync_partner() const { tcgen05::sync(int(NamedBarrier::kPartners) + quarter_.number % 2, 64); }

  __device__ uint32_t wait_step() {
    const uint32_t step = next_.index();
    ring_.filled[step].wait(next_.parity());
    next_.advance();
    return step;
  }

  // The last item's MMAs with Q are complete, since its last scores have been read.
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
    sync_partner();
    const uint32_t of_quad = lane_id() % 4;
    const auto part = [&](int which) { return of_quad < 2 ? shared_.squares[of_quad][head(which)] : 0; };
    softmax_.normalise({part(0), part(1)}, Memory::kDim, p_);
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
    tcgen05::report<Memory::kCtas>(shared_.scores_read);
    sync_partner();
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

    // The softmax. Each head's factor goes to the thread that has its lane of O.
    const float2 factors = softmax_.to_exponents(scores, valid, is_first, exponents);
    if (lane_id() % 4 == 0) shared_.factors[head(0)] = factors.x, shared_.factors[head(1)] = factors.y;
    softmax_.weigh(exponents, weights);
    sync_partner();
    const float factor = shared_.factors[lane_head()];

    // P goes to shared memory, once the last P V has read its predecessor.
    tcgen05::wait(shared_.weights_used, ~tiles_ % 2);
#pragma unroll
    for (int step = 0; step < kStepRows / 16; ++step) {
      shared_.weights.store(own_heads() + operand_row(), operand_chunk(step), weights + 4 * step);
    }
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    if (__any_sync(kWholeWarp, factor != 1)) [[unlikely]]
      rescale_sums(factor);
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
  __device__ void epilogue(const float (&sinks)[2], uint32_t turn) {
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

// The warpgroup that writes an item's results, while the other warps begin the next.
template <class Memory>
__device__ void run_epilogue(const Params& p, Memory& shared) {
  using Ring = Memory::Ring;
  const Quarter quarter;
  for (uint32_t number = Ring::first_item(), turn = 0; number < p.items; number += Ring::item_stride(), ++turn) {
    const Item item = Ring::item(p, number);
    const auto& endings = shared.endings[turn % 2];
    shared.ended[turn % 2].wait(turn / 2 % 2);
    if (const uint32_t head = fresh_thread(); head < kGroupHeads) {
      store_statistics(p, item, item.first_head + head, endings[head].statistics);
    }
    __syncwarp();
    tcgen05::wait(shared.sums_ready, turn % 2);

    // A round has 16 heads, and one of the two blocks of 128 channels in this half of the lanes.
#pragma unroll 1
    for (uint32_t round = 0; round < 4; ++round) {
      const uint32_t part = round / 2, first_head = quarter.first_head() + round % 2 * 16;
      const uint32_t block = Ring::kCtas > 1 ? 2 * quarter.half() + part : 2 * part + quarter.half();
      float sums[64];
      tcgen05::load_fragment(shared.tensor_memory + quarter.lanes(round % 2) + kSumColumn + 128 * part, sums);
      const auto* ending = endings + first_head + lane_id() / 4;
      rescale(sums, {ending[0].multiplier, ending[8].multiplier});
      if (round == 3) tcgen05::report<Memory::kCtas>(shared.sums_read);
      Epilogue<64>{p, item, int(item.first_head + first_head), int(128 * block), sums}.all(shared.ring.rotations(turn));
    }
    if (p.signals.o_ready) {
      sync<NamedBarrier::kOutput>();
      if (fresh_thread() == 0) announce(p, item);
      __syncwarp();
    }
  }
}

inline constexpr int kThreads = 640, kMmaWarp = 16;

template <int kDim, int kCtas, class... Formats>
__global__ void __launch_bounds__(kThreads, 1) sparse_mla_sm100(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Memory<kDim, kCtas>*>(memory);
  const uint32_t warp = uniform(threadIdx.x / 32), role = warp / 4;

  // Initialise the barriers, and allocate tensor memory.
  shared.init();
  // Both CTAs of a pair must be running when they allocate.
  if (kCtas > 1) cute::cluster_sync();
  if (warp == kMmaWarp) tcgen05::allocate<kColumns, kCtas>(shared.tensor_memory);
  tcgen05::sync_cluster<kCtas>();
  start(p);

  // Specialise the warpgroups.
  if (role == 0) {
    cutlass::arch::warpgroup_reg_alloc<176>();
    Score(p, shared).run();
  } else if (role == 1) {
    cutlass::arch::warpgroup_reg_alloc<136>();
    run_epilogue(p, shared);
  } else if (role < 4) {
    cutlass::arch::warpgroup_reg_dealloc<64>();
    gather<Formats...>(p, shared.ring);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == kMmaWarp && cute::elect_one_sync()) MmaIssuer(p, shared).run();
  }

  __syncwarp();
  tcgen05::sync_cluster<kCtas>();
  if (warp == kMmaWarp) tcgen05::free<kColumns, kCtas>(shared.tensor_memory);
}

template <int kDim, int kCtas>
void launch_clusters(const Target& target, int blocks, const Params& params) {
  static_assert(sizeof(Memory<kDim, kCtas>) <= 227 * 1024, "a block has 227 KiB of shared memory");
  with_family<kDim>(params.formats, [&]<class... Formats>() {
    launch<sparse_mla_sm100<kDim, kCtas, Formats...>, kThreads, sizeof(Memory<kDim, kCtas>), Start::kEarly, kCtas>(
        target, blocks, params);
  });
}

template <int kDim>
void launch_attention(const Target& target, int blocks, const Params& params) {
  (params.group_heads > kGroupHeads ? launch_clusters<kDim, 2> : launch_clusters<kDim, 1>)(target, blocks, params);
}

}  // namespace attn::mla
