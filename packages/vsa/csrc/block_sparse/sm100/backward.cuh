// The two backward kernels, on the mainloop of mainloop.cuh. Both recompute the scores, so nothing is added in global
// memory.
//
//   Resident  Streamed  GEMMs
//   Q, dO     K, V      S = Q K^T,  dP = dO V^T,  dQ += dS K
//   K, V      Q, dO     S' = K Q^T, dP' = V dO^T, dK += dS' Q, dV += P' dO
//
// Two consumer warpgroups take 32 of a step's 64 columns each. The tensor core runs one step's sums between the next
// one's scores, so that it has work while they compute P, and again while they compute dS:
//
//   MMAs  dV(i - 1)  S(i)  dK(i - 1)  dP(i)  dV(i)  S(i + 1)
//   consumer        dS(i - 1)        P(i)              dS(i)
#pragma once

#include "mainloop.cuh"

namespace attn::vsa {

template <class T, int kHeadDim, class Params>
struct Gradients {
  static constexpr bool kOfKeys = std::is_same_v<Params, GradientParams<KeySchedule>>;
  using Shared = Memory<kHeadDim, 1, kOfKeys>;
  static_assert(sizeof(Shared) <= 227 * 1024, "a block has 227 KiB of shared memory");
  static constexpr uint32_t kScores = 0, kGradWeights = 64, kResident = 128, kSums = 256, kColumns = 512;
  static_assert(kResident + kHeadDim <= kSums && kSums + 2 * kHeadDim <= kColumns,
                "two resident tiles and two sums fit into tensor memory");

  class Schedule {
   public:
    __device__ explicit Schedule(Shared& shared) : shared_(shared), issuer_(shared) {}
    __device__ void run() { issuer_.run(*this); }

    __device__ void step(bool first) {
      if (!first) sum_weights();
      const uint32_t next = issuer_.next_stage();
      issuer_.score(kScores, kResident, next);
      tcgen05::commit(shared_.scores_ready);
      if (!first) sum_grad_scores();
      stages_[0] = next, stages_[1] = issuer_.next_stage(), was_first_ = first;
      issuer_.score(kGradWeights, kResident + 64, stages_[1]);
      tcgen05::commit(shared_.grad_weights_ready);
      if (!kOfKeys) issuer_.release(stages_[1]);
    }

    __device__ void flush() { sum_weights(), sum_grad_scores(); }

   private:
    __device__ void sum_weights() {
      tcgen05::wait(shared_.weights_ready, parity_);
      if (!kOfKeys) return;
      issuer_.accumulate(kSums + kHeadDim, kScores, stages_[1], was_first_);
      issuer_.release(stages_[1]);
    }

    __device__ void sum_grad_scores() {
      tcgen05::wait(shared_.grad_scores_ready, parity_);
      issuer_.accumulate(kSums, kGradWeights, stages_[0], was_first_);
      issuer_.release(stages_[0]);
      parity_ ^= 1;
    }

    Shared& shared_;
    MmaIssuer<T, Shared> issuer_;
    uint32_t stages_[2], parity_ = 0;  // of the step whose sums are due
    bool was_first_;
  };

  class Consumer {
    // What a group writes: half of dQ's channels, or one of dK and dV.
    static constexpr int kWidth = kOfKeys ? kHeadDim : kHeadDim / 2;

   public:
    __device__ Consumer(const Params& params, Shared& shared)
        : p_(params), shared_(shared), lane_(params.operands, shared) {}
    __device__ void run() { lane_.run(*this, kResident + 64 * lane_.group()); }

    __device__ void begin(const Item& item) {
      if (kOfKeys) return;
      const int64_t flat_head = item.batch * p_.operands.heads + item.head;
      const Statistics& statistics = p_.statistics[flat_head * p_.operands.resident_tiles.tiles + item.tile];
      const int slot = Statistics::slot(threadIdx.x % kTile);
      lse_log2_ = __ldg(statistics.lse_log2 + slot), delta_ = __ldg(statistics.delta + slot);
    }

    __device__ void step(uint64_t valid_of_half, int message, uint32_t parity) {
      const uint32_t column = 32 * lane_.group(), valid = valid_of_half >> column;
      const StepStatistics& statistics = shared_.statistics[kOfKeys ? message : 0];
      float weights[32], grad_scores[32];
      lane_.wait(shared_.scores_ready, parity);
      lane_.load(kScores + column, weights);
      with_each(statistics.lse_log2, lse_log2_, [&](int i, float lse_log2) {
        weights[i] = fast_exp2(fmaf(weights[i], p_.operands.scale_log2, -lse_log2));
      });
      if (kOfKeys) store_factors(kScores + column, weights, valid);
      tcgen05::publish(shared_.weights_ready);

      lane_.wait(shared_.grad_weights_ready, parity);
      lane_.load(kGradWeights + column, grad_scores);
      with_each(statistics.delta, delta_,
                [&](int i, float delta) { grad_scores[i] = weights[i] * (grad_scores[i] - delta); });
      store_factors(kGradWeights + column, grad_scores, valid);
      tcgen05::publish(shared_.grad_scores_ready);
    }

    __device__ void epilogue(const Item& item, const Row& row) {
#pragma unroll 1
      for (int column = 0; column < kWidth; column += 32) {
        Floats8 merged[2];
        lane_.merge(kSums + lane_.group() * kWidth + column, kOfKeys && lane_.group() ? 1 : p_.operands.scale, merged);
        if constexpr (kOfKeys) {
          if (item.pieces > 1) {
            for (int i = 0; i < 4; ++i) __stcg(partial(item, item.piece, column, i), four_of(merged, i));
            continue;
          }
        }
        write(item, row, column, merged);
      }
      if constexpr (kOfKeys) {
        if (item.pieces > 1) join_pieces(item, row);
      }
    }

   private:
    // Calls `visit(i, statistic)` for this thread's columns: the query's own, or that of the column's query.
    template <class Visit>
    __device__ void with_each(const float* of_step, float of_row, Visit visit) const {
      const auto* source = reinterpret_cast<const float4*>(of_step + kTile * lane_.half() + 32 * lane_.group());
      float by_slot[32];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float4 four = kOfKeys ? source[i] : float4{of_row, of_row, of_row, of_row};
        memcpy(by_slot + 4 * i, &four, sizeof(four));
      }
#pragma unroll
      for (int i = 0; i < 32; ++i) visit(i, by_slot[Statistics::slot(i)]);
    }

    __device__ void store_factors(uint32_t column, float (&x)[32], uint32_t valid) const {
      if (~valid) {
#pragma unroll
        for (int i = 0; i < 32; ++i) x[i] = valid >> i & 1 ? x[i] : 0;
      }
      uint32_t words[16];
#pragma unroll
      for (int i = 0; i < 16; ++i) words[i] = pack<T>(x[2 * i], x[2 * i + 1]);
      lane_.store(column, words);
    }

    __device__ static float4 four_of(const Floats8 (&x)[2], int i) {
      const float* four = x[i / 2].values + i % 2 * 4;
      return {four[0], four[1], four[2], four[3]};
    }

    __device__ float4* partial(const Item& item, int piece, int column, int i) const {
      const int number = (item.first_partial + piece) * (kHeadDim / 8) + column / 8 + i;
      return p_.schedule.tasks.partials + number * Shared::kConsumerThreads + threadIdx.x;
    }

    // Of the warps that have left their part of a split key tile, the last adds all of them, in their own order.
    __device__ void join_pieces(const Item& item, const Row& row) const {
      __threadfence();
      __syncwarp();
      int* arrivals = p_.schedule.tasks.arrivals + item.first_partial * Tasks::kWarps + threadIdx.x / 32;
      if (uniform(lane_id() == 0 ? atomicAdd(arrivals, 1) : 0) != item.pieces - 1) return;
      __threadfence();
#pragma unroll 1
      for (int column = 0; column < kWidth; column += 32) {
        Floats8 sums[2] = {};
#pragma unroll 1
        for (int piece = 0; piece < item.pieces; ++piece) {
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            const float4 a = __ldcg(partial(item, piece, column, 2 * i)),
                         b = __ldcg(partial(item, piece, column, 2 * i + 1));
            sums[i] = sums[i] + Floats8{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
          }
        }
        write(item, row, column, sums);
      }
    }

    // Adds the gradient of the block's mean. What the sums hold for padding is dropped.
    __device__ void write(const Item& item, const Row& row, int column, const Floats8 (&sums)[2]) const {
      if (!row.exists) return;
      const Gradient& gradient = p_.gradients[kOfKeys ? lane_.group() : 0];
      const int block = item.tile >> p_.operands.resident_tiles.tile_shift;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int channel = (kOfKeys ? 0 : lane_.group() * kWidth) + column + 16 * lane_.half() + 8 * i;
        const Floats8 base = gradient.blocks.data
                                 ? Floats8::load(gradient.blocks.row<float>(item.batch, item.head, block) + channel)
                                 : Floats8{};
        auto* destination =
            reinterpret_cast<uint4*>(gradient.tokens.row<T>(item.batch, item.head, row.token) + channel);
        __stcs(destination, (row.valid ? sums[i] + base : base).template rounded<T>());
      }
    }

    const Params& p_;
    Shared& shared_;
    Lane<Shared> lane_;
    float lse_log2_ = 0, delta_ = 0;
  };
};

template <class T, int kHeadDim, class Params>
__global__ void __launch_bounds__(Gradients<T, kHeadDim, Params>::Shared::kThreads, 1)
    block_sparse_gradients(const __grid_constant__ Params p) {
  run_mainloop<Gradients<T, kHeadDim, Params>>(p, p.statistics);
}

template <class T, int kHeadDim, class Schedule>
void launch_gradients(const Target& target, int blocks, const GradientParams<Schedule>& params) {
  using Params = GradientParams<Schedule>;
  using Shared = Gradients<T, kHeadDim, Params>::Shared;
  launch<block_sparse_gradients<T, kHeadDim, Params>, Shared::kThreads, sizeof(Shared)>(target, blocks, params);
}

}  // namespace attn::vsa
