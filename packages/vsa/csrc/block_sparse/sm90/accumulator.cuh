// The softmax and the epilogue that the forward kernels share.
#pragma once

#include <bit>
#include <cuda/std/limits>
#include <numbers>

#include "attn/common/accumulator_rows.cuh"
#include "attn/common/floats.cuh"
#include "attn/common/online_softmax.cuh"
#include "attn/sm90/wgmma.cuh"
#include "common/params.cuh"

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

  // Turns scores into base-2 logits less the offset, and returns the bit pattern of the largest. Of 64 columns, those
  // whose bit of `valid` is 0 become -inf.
  //
  // The offset rarely has to move, so the rows' maxima are not taken. Floats compare with a positive
  // limit as their bit patterns do, and Hopper takes the largest of three integers in one instruction.
  template <class Score, int kCount>
  __device__ int to_logits(const Score (&scores)[kCount], float (&x)[kCount], float2 scales, uint64_t valid) const {
    int largest[2] = {kNoOffsetYet, kNoOffsetYet};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int row = i / 2 % 2;
      x[i] = fmaf(float(scores[i]), row ? scales.y : scales.x,
                  valid >> wgmma::column_of(i) % 64 & 1 ? -softmax[row].offset : -kInfinity);
      if (i % 2) largest[row] = __vimax3_s32(largest[row], __float_as_int(x[i - 1]), __float_as_int(x[i]));
    }
    return max(largest[0], largest[1]);
  }

  __device__ bool must_move_for(int largest) const {
    return __builtin_expect(__any_sync(kWholeWarp, largest >= limit), false);
  }

  // Returns the factors for `rescale`.
  template <int kCount>
  __device__ float2 move_offset(float (&x)[kCount]) {
    const bool first_tile = limit == kNoOffsetYet;
    float factors[2];
    limit = kHeadroom;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float top = first_tile ? kNoOffset : 0;
#pragma unroll
      for (int i = 2 * row; i < kCount; i += 4) top = fmaxf(top, fmaxf(x[i], x[i + 1]));
      const float moved = softmax[row].offset + quad_max(top), step = moved - softmax[row].offset;
      // The first offset may lie far below 0, and nothing has been summed yet.
      if (first_tile) softmax[row].offset = moved;
      factors[row] = softmax[row].move_to(moved);
#pragma unroll
      for (int i = 2 * row; i < kCount; i += 4) x[i] -= step, x[i + 1] -= step;
    }
    return {factors[0], factors[1]};
  }

  __device__ void rescale(float2 factors) {
#pragma unroll
    for (int i = 0; i < kHeadDim / 2; ++i) out[i] *= i / 2 % 2 ? factors.y : factors.x;
  }

  // The two halves of `to_weights`, for a pipeline whose last P V still reads the operand's registers.
  template <int kCount>
  __device__ void exponentiate(float (&x)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) softmax[i / 2 % 2].sum += x[i] = fast_exp2(x[i]);
    wgmma::pin(x);
  }
  template <int kWords>
  __device__ static void round(const float* x, uint32_t (&weights)[kWords]) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) weights[i] = pack<T>(x[2 * i], x[2 * i + 1]);
    wgmma::pin(weights);
  }

  // Exponentiates the logits into the A operand of P V.
  template <int kWords>
  __device__ void to_weights(const float* x, uint32_t (&weights)[kWords]) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) weights[i] = softmax[i % 2].template weigh<T>(x[2 * i], x[2 * i + 1]);
  }

  // The epilogue of one of a thread's two rows, which lies in the query block `block`.
  __device__ void store(const Results& results, int batch, int head, int block, int half, Row row) const {
    // Normalise the row, and store its lse.
    const float total = quad_sum(softmax[half].sum), inverse = total == 0 ? 0 : __fdividef(1, total);
    if (results.lse.data && row.exists && lane_id() % 4 == 0) {
      *results.lse.row<float>(batch, head, row.token) = softmax[half].lse_log2(total) * std::numbers::ln2_v<float>;
    }
    const auto normalise = [&](float2 x, int) { return float2{x.x * inverse, x.y * inverse}; };
    const auto store = [&](const Strided& tensor, int channel, uint4 words) {
      if (row.exists) __stcs(reinterpret_cast<uint4*>(tensor.row<T>(batch, head, row.token) + channel), words);
    };

    // Plain block-sparse attention ends here.
    if (!results.coarse.data) {
      for_each_run<T>(out, half, normalise, [&](int channel, uint4 words) { store(results.out, channel, words); });
      return;
    }

    // VSA adds the gate times the block's coarse output. All gates are loaded before the first is used.
    uint4 gates[kHeadDim / 32];
#pragma unroll
    for (int chunk = 0; chunk < kHeadDim / 32; ++chunk) {
      const uint4* gate =
          reinterpret_cast<const uint4*>(results.gate.row<T>(batch, head, row.token)) + 4 * chunk + lane_id() % 4;
      const uint32_t ones = pack<T>(1, 1);
      gates[chunk] = results.gate.data && row.exists ? __ldcs(gate) : make_uint4(ones, ones, ones, ones);
    }
    const float* coarse = results.coarse.row<const float>(batch, head, block);
    int chunk = 0;
    for_each_run<T>(out, half, normalise, [&](int channel, uint4 words) {
      if (results.fine.data) store(results.fine, channel, words);
      const Floats8 gated = Floats8::of<T>(gates[chunk++]) * Floats8::load(coarse + channel);
      store(results.out, channel, (Floats8::of<T>(words) + gated).template rounded<T>());
    });
  }
};

}  // namespace attn::vsa
