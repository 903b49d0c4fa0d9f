// Block-sparse attention forward, on the mainloop of mainloop.cuh: S = Q K^T, softmax, O += P V. Each half of the
// lanes has a tile of queries. An empty list yields out = 0, lse = -inf.
//
// A CTA does these in turn, with half of an SM's tensor and shared memory. Two CTAs fill each other's gaps.
#pragma once

#include <numbers>

#include "attn/common/online_softmax.cuh"
#include "mainloop.cuh"

namespace attn::vsa {

template <class T, int kHeadDim>
struct Forward {
  using Shared = Memory<kHeadDim, kForwardTiles, false>;
  static_assert(kForwardBlocksPerSm * (sizeof(Shared) + 1024) <= 228 * 1024, "an SM has 228 KiB of shared memory");
  static constexpr uint32_t kScores = 0, kQueries = 64, kOut = 128, kColumns = 256;
  static_assert(kScores + kTile <= kQueries && kQueries + kHeadDim / 2 <= kOut && kOut + kHeadDim <= kColumns,
                "S, Q and O do not overlap in tensor memory");
  static_assert(kForwardBlocksPerSm * kColumns <= 512, "an SM has 512 columns of tensor memory");

  class Schedule {
   public:
    __device__ explicit Schedule(Shared& shared) : shared_(shared), issuer_(shared) {}
    __device__ void run() { issuer_.run(*this); }

    __device__ void step(bool first) {
      // S = Q K^T.
      const uint32_t keys = issuer_.next_stage();
      issuer_.score(kScores, kQueries, keys);
      tcgen05::commit(shared_.scores_ready);
      issuer_.release(keys);

      // O += P V, once the consumers have put P in the place of S.
      const uint32_t values = issuer_.next_stage();
      tcgen05::wait(shared_.weights_ready, parity_);
      issuer_.accumulate(kOut, kScores, values, first);
      issuer_.release(values);
      parity_ ^= 1;
    }

    __device__ void flush() {}

   private:
    Shared& shared_;
    MmaIssuer<T, Shared> issuer_;
    uint32_t parity_ = 0;
  };

  class Consumer {
   public:
    __device__ Consumer(const ForwardParams& params, Shared& shared)
        : p_(params), shared_(shared), lane_(params.operands, shared) {}
    __device__ void run() { lane_.run(*this, kQueries); }

    __device__ void begin(const Item&) { softmax_.reset(); }

    __device__ void step(uint64_t valid, int, uint32_t parity) {
      // Load and mask this thread's 64 scores.
      float x[kTile];
      lane_.wait(shared_.scores_ready, parity);
      lane_.load(kScores, x), lane_.load(kScores + 32, x + 32);
      if (~valid) {
#pragma unroll
        for (int i = 0; i < kTile; ++i) x[i] = valid >> i & 1 ? x[i] : -kInfinity;
      }

      // Move the offset if a logit has outgrown it.
      float tops[4] = {x[0], x[1], x[2], x[3]};
#pragma unroll
      for (int i = 4; i < kTile; ++i) tops[i / 2 % 4] = fmaxf(tops[i / 2 % 4], x[i]);
      const float scale = p_.operands.scale_log2, top = fmaxf(fmaxf(tops[0], tops[1]), fmaxf(tops[2], tops[3])) * scale;
      if (__any_sync(kWholeWarp, softmax_.is_outgrown_by(top))) raise_offset(fmaxf(top, softmax_.offset));

      // P replaces S in tensor memory. Blackwell has packed fp32 arithmetic for its sums.
      const float shift = -softmax_.offset;
      float2 sums{};
#pragma unroll
      for (int first = 0; first < kTile; first += 32) {
        uint32_t weights[16];
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const float2 logits = __ffma2_rn({x[first + 2 * i], x[first + 2 * i + 1]}, {scale, scale}, {shift, shift});
          const float2 pair{fast_exp2(logits.x), fast_exp2(logits.y)};
          sums = __fadd2_rn(sums, pair);
          weights[i] = pack<T>(pair.x, pair.y);
        }
        lane_.store(kScores + first, weights);
      }
      tcgen05::publish(shared_.weights_ready);
      softmax_.sum += sums.x + sums.y;
    }

    __device__ void epilogue(const Item& item, const Row& row) {
      const Results& results = p_.results;
      if (results.lse.data && row.exists) {
        *results.lse.row<float>(item.batch, item.head, row.token) =
            softmax_.lse_log2(softmax_.sum) * std::numbers::ln2_v<float>;
      }
      const float factor = softmax_.sum == 0 ? 0 : __fdividef(1, softmax_.sum);
#pragma unroll 1
      for (int column = 0; column < kHeadDim; column += 32) {
        float x[32] = {};
        __syncwarp();
        if (lane_.has_sums()) lane_.load(kOut + column, x);
#pragma unroll
        for (int first = 0; first < 32 && row.exists; first += 8) {
          Floats8 run;
#pragma unroll
          for (int i = 0; i < 8; ++i) run.values[i] = x[first + i] * factor;
          write(item, row.token, column + first, run.rounded<T>());
        }
      }
    }

   private:
    __device__ void raise_offset(float raised) {
      const float factor = softmax_.move_to(raised);
#pragma unroll 1
      for (int column = 0; column < kHeadDim && lane_.has_sums(); column += 32) {
        float out[32];
        uint32_t words[32];
        lane_.load(kOut + column, out);
#pragma unroll
        for (int i = 0; i < 32; ++i) words[i] = __float_as_uint(out[i] * factor);
        lane_.store(kOut + column, words), lane_.store(kOut + column + 16, words + 16);
      }
    }

    __device__ void write(const Item& item, int token, int channel, uint4 words) const {
      const Results& results = p_.results;
      const auto in = [&](const Strided& tensor) {
        return reinterpret_cast<uint4*>(tensor.row<T>(item.batch, item.head, token) + channel);
      };
      if (results.coarse.data) {
        const int block = item.tile >> p_.operands.resident_tiles.tile_shift;
        const Floats8 coarse = Floats8::load(results.coarse.row<float>(item.batch, item.head, block) + channel);
        const Floats8 gated = results.gate.data ? Floats8::of<T>(__ldcs(in(results.gate))) * coarse : coarse;
        if (results.fine.data) __stcs(in(results.fine), words);
        words = (Floats8::of<T>(words) + gated).template rounded<T>();
      }
      __stcs(in(results.out), words);
    }

    const ForwardParams& p_;
    Shared& shared_;
    Lane<Shared> lane_;
    SoftmaxRow softmax_;
  };
};

template <class T, int kHeadDim>
__global__ void __launch_bounds__(Forward<T, kHeadDim>::Shared::kThreads, kForwardBlocksPerSm)
    block_sparse_forward(const __grid_constant__ ForwardParams p) {
  run_mainloop<Forward<T, kHeadDim>>(p, nullptr);
}

template <class T, int kHeadDim>
void launch_forward(const Target& target, int blocks, const ForwardParams& params) {
  using Shared = Forward<T, kHeadDim>::Shared;
  launch<block_sparse_forward<T, kHeadDim>, Shared::kThreads, sizeof(Shared)>(target, blocks, params);
}

}  // namespace attn::vsa
