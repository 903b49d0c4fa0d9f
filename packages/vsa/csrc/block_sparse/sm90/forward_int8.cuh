// The forward of forward.cuh with INT8 scores, SM90. P V stays in 16 bits.
//
// K arrives quantised, with a scale for each tile, so a pair of tiles takes three quarters of the bytes and of the
// tensor cores' time. A consumer reads its queries straight from global memory and quantises each row itself. They may
// therefore lie anywhere, and so may the rows of the result.
#pragma once

#include "forward.cuh"

namespace attn::vsa {

template <class T, int kHeadDim>
class Int8Queries {
  static constexpr int kWords = kHeadDim / 16;  // of one row, in a thread
  static_assert(kHeadDim <= kRowBytes, "a row of INT8 keys fits one panel");

 public:
  using Params = Int8Params;
  using Stages = MainloopMemory<kHeadDim, true>;
  using Score = int;
  static constexpr bool kIsPipelined = true;

  __device__ void load(const Params& p, Consumer<Stages>&, LoadInfo, int flat_tile) {
    const Tiling& tiling = p.mainloop.queries;
    int flat_head, tile, batch, head;
    p.mainloop.q_tiles(flat_head, tile, flat_tile);
    p.mainloop.heads(batch, head, flat_head);

    // Find the rows' tokens.
    const Place place = tiling.place(tile);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Row row = tiling.row(place, accumulator_row(half));
      int token = row.exists ? row.token : -1;
      if (p.order.data && row.exists) token = __ldg(p.order.row<const int>(batch, head, token));
      tokens_[half] = token < tiling.length ? token : -1;
    }

    // In an A operand, a thread has four of every 16 channels.
    const int first = lane_id() % 4 * 4, kv_head = p.mainloop.heads_per_kv_head.div(head);
    const float4* factors = reinterpret_cast<const float4*>(p.factors.row<const float>(batch, kv_head, 0) + first);
    uint2 raw[2][kWords];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint2* source = reinterpret_cast<const uint2*>(p.q.row<const T>(batch, head, tokens_[half]) + first);
#pragma unroll
      for (int i = 0; i < kWords; ++i) raw[half][i] = tokens_[half] >= 0 ? __ldcs(source + 4 * i) : uint2{};
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) quantize(raw[half], factors, half, p.mainloop.scale_log2);
  }

  template <int kCount>
  __device__ void multiply(Score (&scores)[kCount], const Tile<kPanel>& k) const {
#pragma unroll
    for (int step = 0; step < kHeadDim / 32; ++step) {
      wgmma::mma_rs<int8_t, wgmma::Major::K>(scores, words_ + 4 * step, k.channels(step), step > 0);
    }
  }

  __device__ float2 scales(const Params&, const Consumer<Stages>& consumer, LoadInfo info) const {
    const float of_keys = consumer.key_scale(info);
    return {scales_[0] * of_keys, scales_[1] * of_keys};
  }

  __device__ Row row(const Tiling&, const Place&, int half) const {
    return {tokens_[half], tokens_[half] >= 0, tokens_[half] >= 0};
  }

 private:
  __device__ void quantize(const uint2 (&raw)[kWords], const float4* factors, int half, float scale_log2) {
    // Balance the channels, and find the row's largest. As integers, NaN is above all, so it spoils the row's scale.
    float x[kWords][4];
    int largest = __float_as_int(1e-30f);
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const float2 low = unpack<T>(raw[i].x), high = unpack<T>(raw[i].y);
      const float4 factor = __ldg(factors + 4 * i);
      x[i][0] = low.x * factor.x, x[i][1] = low.y * factor.y, x[i][2] = high.x * factor.z, x[i][3] = high.y * factor.w;
#pragma unroll
      for (float value : x[i]) largest = max(largest, __float_as_int(fabsf(value)));
    }
    largest = max(largest, __shfl_xor_sync(kWholeWarp, largest, 1));
    largest = max(largest, __shfl_xor_sync(kWholeWarp, largest, 2));
    const float step = __int_as_float(largest) * (1.0f / 127), inverse = __fdividef(1, step);
    scales_[half] = step * scale_log2;

    // Adding 1.5 * 2^23 leaves the rounded value in the lowest byte.
    const auto rounded = [&](float value) { return __float_as_uint(fmaf(value, inverse, 0x1.8p23f)); };
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      words_[2 * i + half] = __byte_perm(__byte_perm(rounded(x[i][0]), rounded(x[i][1]), 0x40),
                                         __byte_perm(rounded(x[i][2]), rounded(x[i][3]), 0x40), 0x5410);
    }
  }

  uint32_t words_[2 * kWords];
  float scales_[2];
  int tokens_[2];  // negative: the row stands for nothing
};

template <class T, int kHeadDim>
__global__ void __launch_bounds__((kForwardConsumers + 1) * 128, 1)
    block_sparse_int8(const __grid_constant__ Int8Params p) {
  run_mainloop<Forward<T, kHeadDim, Int8Queries<T, kHeadDim>>>(p, nullptr, nullptr);
}

template <class T, int kHeadDim>
void launch_int8(const Target& target, int blocks, const Int8Params& params) {
  launch<block_sparse_int8<T, kHeadDim>, (kForwardConsumers + 1) * 128, sizeof(MainloopMemory<kHeadDim, true>),
         Start::kEarly>(target, blocks, params);
}

}  // namespace attn::vsa
