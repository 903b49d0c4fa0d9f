// Stores a warp's finished sums: 16 heads by some blocks of 128 channels, in the accumulator's layout.
#pragma once

#include "attn/common/accumulator_rows.cuh"
#include "common/fp8.cuh"
#include "results.cuh"
#include "stage.cuh"

namespace attn::mla {

template <int kCount>
struct Epilogue {
  static constexpr int kBlocks = kCount / 64;

  const Params& p;
  const Item& item;
  int first_head, first_channel;
  float (&sum)[kCount];

  // `rotations` has the cosines and sines for the output: `has_out` and `out`.
  __device__ void all(const auto& rotations) const {
    if (p.partials.splits > 1) return partial();
    if (p.results.out.data) bf16();
    if (p.results.fp8_values.data) fp8(rotations);
  }

  // One split of a query: fp32 sums for the merge kernel. Neighbouring lanes swap pairs, so that each stores 16 bytes.
  __device__ void partial() const {
    const bool is_odd = lane_id() % 2;
    for_each_head([&](int half, int head, bool exists) {
      float* start = p.partials.out + p.part(item, head) * kValueDim + first_channel;
      float4* runs = reinterpret_cast<float4*>(start) + 2 * is_odd + lane_id() % 4 / 2;
#pragma unroll
      for (int i = 2 * half; i < kCount; i += 8) {
        const float x = __shfl_xor_sync(kWholeWarp, is_odd ? sum[i] : sum[i + 4], 1);
        const float y = __shfl_xor_sync(kWholeWarp, is_odd ? sum[i + 1] : sum[i + 5], 1);
        if (exists) runs[i / 8 * 4] = is_odd ? float4{x, y, sum[i + 4], sum[i + 5]} : float4{sum[i], sum[i + 1], x, y};
      }
    });
  }

  // The bf16 output, in streaming stores of 16 bytes.
  __device__ void bf16() const {
    for_each_head([&](int half, int head, bool exists) {
      Bf16* destination = p.results.out.at(item.row, head) + first_channel;
      for_each_run<Bf16>(
          sum, half, [](float2 x, int) { return x; },
          [&](int channel, uint4 words) {
            if (exists) __stcs(reinterpret_cast<uint4*>(destination + channel), words);
          });
    });
  }

  // This turns the sums' rotary channels back, so it comes last.
  __device__ void fp8(const auto& rotations) const {
    if (first_channel + 2 * kCount == kValueDim && rotations.has_out) {
      constexpr int kFirst = kCount - kRotaryDim / 2;
#pragma unroll
      for (int i = kFirst; i < kCount; i += 2) {
        const float2 x = rotated<-1>({sum[i], sum[i + 1]}, rotations.out, (i - kFirst) / 4 * 4 + lane_id() % 4);
        sum[i] = x.x, sum[i + 1] = x.y;
      }
    }

    // Quantise, 128 channels at a time.
    for_each_head([&](int half, int head, bool exists) {
      uint8_t* codes = p.results.fp8_values.at(item.row, head) + first_channel;
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const uint32_t exponents = quantise(sum + 64 * block + 2 * half, codes + 128 * block, exists);
        uint8_t* place = p.results.exponents(item.row, head, first_channel / 128 + block);
        if (const uint32_t i = lane_id() % 4; exists && (p.results.is_by_32 || i == 0)) place[i] = exponents >> 8 * i;
      }
    });
  }

 private:
  // Visits the thread's two heads, but for one that exists in no lane.
  template <class Visit>
  __device__ void for_each_head(Visit visit) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int head = first_head + 8 * half + lane_id() / 4;
      if (first_head + 8 * half < item.end_head) visit(half, head, head < item.end_head);
    }
  }

  // Quantises 128 channels of a head, whose pairs are four elements apart in x. Returns the exponent of each 32.
  __device__ uint32_t quantise(const float* x, uint8_t* codes, bool exists) const {
    // The exponents, from the largest magnitudes.
    const auto largest = [&](int first) {
      const auto pair = [&](int i) { return fmaxf(fabsf(x[first + 4 * i]), fabsf(x[first + 4 * i + 1])); };
      return fmaxf(fmaxf(pair(0), pair(1)), fmaxf(pair(2), pair(3)));
    };
    uint32_t exponents = 0;
    if (p.results.is_by_32) {
#pragma unroll
      for (int i = 0; i < 4; ++i) exponents |= output_exponent(quad_max(largest(16 * i))) << 8 * i;
    } else {
      exponents = output_exponent(quad_max(fmaxf(fmaxf(largest(0), largest(16)), fmaxf(largest(32), largest(48))))) *
                  0x01010101;
    }

    // Convert to e4m3, and transpose within the quad, so that each lane stores 16 consecutive channels.
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      uint32_t words[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float* y = x + 32 * run + 8 * j;
        const uint32_t exponent = exponents >> 8 * (2 * run + j / 2) & 255;
        words[j] = to_e4m3(y[0], y[1], exponent) | to_e4m3(y[4], y[5], exponent) << 16;
      }
      // Word j now has pair j of the lane's first eight channels in its low half, and of the others in its high half.
      quad_transpose(words);
      const uint4 bytes{__byte_perm(words[0], words[1], 0x5410), __byte_perm(words[2], words[3], 0x5410),
                        __byte_perm(words[0], words[1], 0x7632), __byte_perm(words[2], words[3], 0x7632)};
      if (exists) __stcs(reinterpret_cast<uint4*>(codes) + 4 * run + lane_id() % 4, bytes);
    }
    return exponents;
  }
};

__device__ inline void store_statistics(const Params& p, const Item& item, int head, float2 statistics) {
  if (head >= item.end_head) return;
  if (p.partials.splits > 1) {
    p.partials.statistics[p.part(item, head)] = statistics;
  } else {
    store_statistics(p.results, item.row, head, statistics);
  }
}

}  // namespace attn::mla
