// Block-sparse attention forward, in the frame of frame.cuh: S = Q K^T, softmax, O += P V. Each half has an online
// softmax of its own. An empty list yields out = 0, lse = -inf.
//
// A CTA does these in turn, with half of an SM's tensor and shared memory. Two CTAs fill each other's gaps.
#pragma once

#include <cuda/std/limits>
#include <numbers>

#include "frame.cuh"

namespace attn::vsa {

template <class T, int kHeadDim>
struct Forward {
  using Shared = Memory<kHeadDim, 96 * 1024, 1, false>;
  static_assert(kForwardBlocksPerSm * (sizeof(Shared) + 1024) <= 228 * 1024, "an SM has 228 KiB of shared memory");
  static constexpr uint32_t kScores = 0, kQueries = 64, kOut = 128, kColumns = 256;

  class Schedule {
   public:
    __device__ explicit Schedule(Shared& shared) : shared_(shared), products_(shared) {}
    __device__ void run() { products_.run(*this); }

    __device__ void step(bool first) {
      const uint32_t keys = products_.next_stage();
      products_.score(kScores, kQueries, keys);
      tcgen05::commit(shared_.scores_ready);
      products_.release(keys);
      const uint32_t values = products_.next_stage();
      tcgen05::wait(shared_.weights_ready, parity_);
      products_.accumulate(kOut, kScores, values, first);
      products_.release(values);
      parity_ ^= 1;
    }

    __device__ void flush() {}

   private:
    Shared& shared_;
    Products<T, Shared> products_;
    uint32_t parity_ = 0;
  };

  class Math {
    static constexpr float kInfinity = cuda::std::numeric_limits<float>::infinity();
    // A base-2 logit may exceed the offset by this much before the offset is raised. fp16 holds the weight of 256.
    static constexpr float kHeadroom = 8;

   public:
    __device__ Math(const ForwardParams& params, Shared& shared)
        : p_(params), shared_(shared), lane_(params.operands, shared) {}
    __device__ void run() { lane_.run(*this, kQueries); }

    __device__ void begin(const Item&) { offset_ = -kInfinity, sum_ = 0; }

    __device__ void step(uint64_t valid, int, uint32_t parity) {
      float x[kTile];
      lane_.wait(shared_.scores_ready, parity);
      lane_.load(kScores, x), lane_.load(kScores + 32, x + 32);
      if (~valid) {
#pragma unroll
        for (int i = 0; i < kTile; ++i) x[i] = valid >> i & 1 ? x[i] : -kInfinity;
      }
      float tops[4] = {x[0], x[1], x[2], x[3]};
#pragma unroll
      for (int i = 4; i < kTile; ++i) tops[i / 2 % 4] = fmaxf(tops[i / 2 % 4], x[i]);
      const float scale = p_.operands.scale_log2, top = fmaxf(fmaxf(tops[0], tops[1]), fmaxf(tops[2], tops[3])) * scale;
      if (__any_sync(kWholeWarp, top > offset_ + kHeadroom)) raise_offset(fmaxf(top, offset_));

      const float shift = offset_ > -kInfinity ? -offset_ : 0;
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
      sum_ += sums.x + sums.y;
    }

    __device__ void finish(const Item& item, const Row& row) {
      float4 theirs[1] = {{offset_, sum_}};
      lane_.trade(theirs);
      const float offset = fmaxf(offset_, theirs[0].x), own = shrink(offset_, offset);
      const float total = __fadd_rn(__fmul_rn(sum_, own), __fmul_rn(theirs[0].y, shrink(theirs[0].x, offset)));
      const Results& results = p_.results;
      if (results.lse.data && row.exists && lane_.half() == 0) {
        *results.lse.row<float>(item.batch, item.head, row.token) =
            (offset + __log2f(total)) * std::numbers::ln2_v<float>;
      }
#pragma unroll 1
      for (int column = 0; column < kHeadDim; column += 32) {
        Floats8 merged[2];
        lane_.merge(kOut + column, total == 0 ? 0 : __fdividef(own, total), merged);
        if (!row.exists) continue;
#pragma unroll
        for (int i = 0; i < 2; ++i) write(item, row.token, column + 16 * lane_.half() + 8 * i, merged[i].rounded<T>());
      }
    }

   private:
    __device__ static float shrink(float offset, float raised) {
      return offset < raised ? fast_exp2(offset - raised) : 1;
    }

    __device__ void raise_offset(float raised) {
      const float factor = shrink(offset_, raised);
      offset_ = raised, sum_ *= factor;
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
    float offset_, sum_;
  };
};

template <class T, int kHeadDim>
__global__ void __launch_bounds__(Forward<T, kHeadDim>::Shared::kThreads, kForwardBlocksPerSm)
    block_sparse_forward(const __grid_constant__ ForwardParams p) {
  run_frame<Forward<T, kHeadDim>>(p, nullptr);
}

template <class T, int kHeadDim>
void launch_forward(const Target& target, int blocks, const ForwardParams& params) {
  using Shared = Forward<T, kHeadDim>::Shared;
  launch<block_sparse_forward<T, kHeadDim>, Shared::kThreads, sizeof(Shared)>(target, blocks, params);
}

}  // namespace attn::vsa
