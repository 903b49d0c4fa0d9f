// Block-sparse attention forward, SM90, on the mainloop of mainloop.cuh. Each of three consumer warpgroups holds Q
// in registers: S = Q K^T, softmax, O += P V. An empty list yields out = 0, lse = -inf.
#pragma once

#include <bit>
#include <cuda/std/limits>
#include <numbers>

#include "attn/common/floats.cuh"
#include "attn/common/online_softmax.cuh"
#include "attn/sm90/wgmma.cuh"
#include "mainloop.cuh"

namespace attn::vsa {

// The online softmax and output of one query tile, held in a warpgroup's registers.
// `attn/sm90/wgmma.cuh` gives the layout: each thread has a slice of two rows.
template <class T, int kHeadDim>
struct Accumulator {
  // The limit, as a bit pattern, from which a logit moves the offset. Any logit reaches kNoOffsetYet.
  static constexpr int kHeadroom = std::bit_cast<int>(SoftmaxRow::kHeadroom);
  static constexpr int kNoOffsetYet = cuda::std::numeric_limits<int>::min();

  float out[kHeadDim / 2];
  SoftmaxRow softmax[2];
  int limit;  // kHeadroom or kNoOffsetYet

  __device__ void reset() {
#pragma unroll
    for (float& x : out) x = 0;
    softmax[0].reset(0), softmax[1].reset(0);
    limit = kNoOffsetYet;
  }

  // Turns scores into base-2 logits less the offset. Columns whose bit of `valid` is 0 become -inf.
  //
  // The offset rarely has to move, so the rows' maxima are not taken. Floats compare with a positive
  // limit as their bit patterns do, and Hopper takes the largest of three integers in one instruction.
  template <int kCount>
  __device__ void to_logits(float (&x)[kCount], float scale_log2, uint64_t valid) {
    int largest[2] = {kNoOffsetYet, kNoOffsetYet};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int row = i / 2 % 2;
      x[i] = fmaf(x[i], scale_log2, valid >> wgmma::column_of(i) & 1 ? -softmax[row].offset : -kInfinity);
      if (i % 2) largest[row] = __vimax3_s32(largest[row], __float_as_int(x[i - 1]), __float_as_int(x[i]));
    }
    if (__builtin_expect(__any_sync(kWholeWarp, max(largest[0], largest[1]) >= limit), false)) move_offset(x);
  }

  template <int kCount>
  __device__ void move_offset(float (&x)[kCount]) {
    const bool first_tile = limit == kNoOffsetYet;
    limit = kHeadroom;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float top = first_tile ? kNoOffset : 0;
#pragma unroll
      for (int i = 2 * row; i < kCount; i += 4) top = fmaxf(top, fmaxf(x[i], x[i + 1]));
      const float moved = softmax[row].offset + quad_max(top), step = moved - softmax[row].offset;
      // The first offset may lie far below 0, and nothing has been summed yet.
      if (first_tile) softmax[row].offset = moved;
      const float factor = softmax[row].move_to(moved);
#pragma unroll
      for (int i = 2 * row; i < kCount; i += 4) x[i] -= step, x[i + 1] -= step;
#pragma unroll
      for (int i = 2 * row; i < kHeadDim / 2; i += 4) out[i] *= factor, out[i + 1] *= factor;
    }
  }

  // Exponentiates the logits into the A operand of P V.
  template <int kWords>
  __device__ void to_weights(const float* x, uint32_t (&weights)[kWords]) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) weights[i] = softmax[i % 2].template weigh<T>(x[2 * i], x[2 * i + 1]);
  }
};

template <class T, int kHeadDim>
class Forward {
 public:
  static constexpr int kConsumers = kForwardConsumers, kRegisters = 160, kProducerRegisters = 32;
  static_assert(128 * (kConsumers * kRegisters + kProducerRegisters) <= 65536, "an SM has 64K registers");
  static_assert(kHeadDim % kPanel == 0, "a row is whole swizzled panels");

  __device__ Forward(const ForwardParams& params, Consumer<kHeadDim>& consumer) : p_(params), consumer_(consumer) {}

  // Prologue: Q moves to registers.
  __device__ void begin(LoadInfo info, int) {
    consumer_.take(kKeys, info, q_);
    result_.reset();
  }

  // Folds a loaded key tile of kRows rows into the result, and returns the next load's info.
  template <int kRows, bool kMasked>
  __device__ LoadInfo attend(LoadInfo info, bool& next_is_loaded_and_full) {
    float scores[kRows / 2];
    const Tile<kHeadDim>&k = consumer_.stage(kKeys, info), &v = consumer_.stage(kValues, info);

    // S = Q K^T. While it runs, look ahead to the next load.
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kHeadDim / 16; ++step) {
      wgmma::mma_rs<T, wgmma::Major::K>(scores, q_ + 4 * step, k.channels(step), step > 0);
    }
    cute::warpgroup_commit_batch();
    const LoadInfo next = consumer_.read_info();
    const uint64_t valid = kMasked ? consumer_.valid_keys(info) : ~uint64_t{0};
    cute::warpgroup_wait<0>();
    wgmma::pin(scores);
    consumer_.release(kKeys, info);

    // Scale and mask, and rescale O in the rare case that the offset must move.
    result_.to_logits(scores, p_.mainloop.scale_log2, valid);

    // P V goes in parts, so that the tensor cores work on one while the next is exponentiated.
    constexpr int kParts = kRows > 16 ? 2 : 1, kSteps = kRows / 16 / kParts;
    uint32_t weights[kParts][4 * kSteps];
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      result_.to_weights(scores + 8 * kSteps * part, weights[part]);
      if (part == 0) {
        consumer_.wait(kValues, info);
        wgmma::pin(result_.out);
      }
      wgmma::pin(weights[part]);
      cute::warpgroup_arrive();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        wgmma::mma_rs<T, wgmma::Major::MN>(result_.out, weights[part] + 4 * step, v.rows(part * kSteps + step), true);
      }
    }
    cute::warpgroup_commit_batch();
    next_is_loaded_and_full = !kMasked && consumer_.is_loaded_and_full(next);
    cute::warpgroup_wait<0>();
    wgmma::pin(result_.out);
    consumer_.release(kValues, info);
    return next;
  }

  __device__ void epilogue(int batch, int head, int tile) const {
    const Tiling& tiling = p_.mainloop.queries;
    const Place place = tiling.place(tile);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // Normalise the row, and store its lse.
      const Row row = tiling.row(place, accumulator_row(half));
      const float total = quad_sum(result_.softmax[half].sum), inverse = total == 0 ? 0 : __fdividef(1, total);
      if (p_.results.lse.data && row.exists && lane_id() % 4 == 0) {
        *p_.results.lse.row<float>(batch, head, row.token) =
            result_.softmax[half].lse_log2(total) * std::numbers::ln2_v<float>;
      }
      const auto normalise = [&](float2 x, int) { return float2{x.x * inverse, x.y * inverse}; };
      const auto store = [&](const Strided& tensor, int channel, uint4 words) {
        if (row.exists) __stcs(reinterpret_cast<uint4*>(tensor.row<T>(batch, head, row.token) + channel), words);
      };

      // Plain block-sparse attention ends here.
      if (!p_.results.coarse.data) {
        for_each_run<T>(result_.out, half, normalise,
                        [&](int channel, uint4 words) { store(p_.results.out, channel, words); });
        continue;
      }

      // VSA adds the gate times the block's coarse output. All gates are loaded before the first is used.
      uint4 gates[kHeadDim / 32];
#pragma unroll
      for (int chunk = 0; chunk < kHeadDim / 32; ++chunk) {
        const uint4* gate =
            reinterpret_cast<const uint4*>(p_.results.gate.row<T>(batch, head, row.token)) + 4 * chunk + lane_id() % 4;
        const uint32_t ones = pack<T>(1, 1);
        gates[chunk] = p_.results.gate.data && row.exists ? __ldcs(gate) : make_uint4(ones, ones, ones, ones);
      }
      const float* coarse = p_.results.coarse.row<const float>(batch, head, tile >> tiling.tile_shift);
      int chunk = 0;
      for_each_run<T>(result_.out, half, normalise, [&](int channel, uint4 words) {
        if (p_.results.fine.data) store(p_.results.fine, channel, words);
        const Floats8 gated = Floats8::of<T>(gates[chunk++]) * Floats8::load(coarse + channel);
        store(p_.results.out, channel, (Floats8::of<T>(words) + gated).template rounded<T>());
      });
    }
  }

 private:
  const ForwardParams& p_;
  Consumer<kHeadDim>& consumer_;
  uint32_t q_[kHeadDim / 4];
  Accumulator<T, kHeadDim> result_;
};

template <class T, int kHeadDim>
__global__ void __launch_bounds__((kForwardConsumers + 1) * 128, 1)
    block_sparse_forward(const __grid_constant__ ForwardParams p) {
  run_mainloop<Forward<T, kHeadDim>, kHeadDim>(p, nullptr);
}

template <class T, int kHeadDim>
void launch_forward(const Target& target, int blocks, const ForwardParams& params) {
  launch<block_sparse_forward<T, kHeadDim>, (kForwardConsumers + 1) * 128, sizeof(MainloopMemory<kHeadDim>)>(
      target, blocks, params);
}

}  // namespace attn::vsa
