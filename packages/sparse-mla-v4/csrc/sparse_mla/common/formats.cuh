// How the quantised formats are widened. A thread takes a quarter of each panel of one row: 16 channels.
//
// A format has the bytes of a panel's codes and of a row's scales, and the offset of its rotary channels, if those
// are not coded. An object of it holds the thread's scales for all of the CTA's panels.
#pragma once

#include "common/fp8.cuh"
#include "common/layout.cuh"

namespace attn::mla {

struct Channels16 {
  uint4 first, second;
};

__device__ inline uint32_t scaled(uint32_t pair, PowerOfTwo scale) { return bf16_product(pair, scale.twice); }

__device__ inline uint32_t scaled(uint32_t pair, float scale) {
  const float2 x = unpack<cutlass::bfloat16_t>(pair);
  return pack<cutlass::bfloat16_t>(x.x * scale, x.y * scale);
}

template <class Scale>
__device__ Channels16 from_e4m3(uint4 codes, Scale scale) {
  if constexpr (kHasFp8) return {from_e4m3(codes.x, codes.y, scale), from_e4m3(codes.z, codes.w, scale)};

  // With its sign in bit 15 and its other bits from bit 4, a code is a bf16 number that is 2^120 times too small.
  // One NaN spoils all 16 channels, as it does every logit of its row.
  const bool has_nan = (nan_flags(codes.x) | nan_flags(codes.y) | nan_flags(codes.z) | nan_flags(codes.w)) & 0x80808080;
  const auto pair = [&](uint32_t word, uint32_t selectors) {
    return scaled(bf16_product(permute(word, 0, selectors) << 4 & 0x87f087f0, has_nan ? 0x7fff7fff : 0x7b807b80),
                  scale);
  };
  const auto eight = [&](uint32_t low, uint32_t high) {
    return uint4{pair(low, 0x9180), pair(low, 0xb3a2), pair(high, 0x9180), pair(high, 0xb3a2)};
  };
  return {eight(codes.x, codes.y), eight(codes.z, codes.w)};
}

// 448 e4m3 with a UE8M0 for each 64.
struct V4Format {
  static constexpr Format kFormat = Format::kV4;
  using Codes = uint4;
  static constexpr int kScaleBytes = 8, kRotaryOffset = 448;
  uint2 exponents;

  template <class Chunk>
  __device__ V4Format(Chunk chunk, uint32_t) : exponents(*reinterpret_cast<const uint2*>(chunk(0))) {}

  __device__ Channels16 widen(Codes codes, int panel) const {
    return from_e4m3(codes, PowerOfTwo((panel < 4 ? exponents.x : exponents.y) >> panel % 4 * 8 & 255));
  }
};

// 512 e4m3 with an fp32 for each 128.
template <int kDim>
struct V32Format {
  static constexpr Format kFormat = Format::kV32;
  using Codes = uint4;
  static constexpr int kScaleBytes = 16, kRotaryOffset = kDim > 512 ? 528 : 0;
  float4 scales;

  template <class Chunk>
  __device__ V32Format(Chunk chunk, uint32_t) : scales(*reinterpret_cast<const float4*>(chunk(0))) {}

  __device__ Channels16 widen(Codes codes, int panel) const { return from_e4m3(codes, (&scales.x)[panel / 2]); }
};

// 512 e4m3 with a UE8M0 for each 32.
struct V41Format : V4Format {
  static constexpr Format kFormat = Format::kV41;
  static constexpr int kScaleBytes = 16, kRotaryOffset = 0;

  template <class Chunk>
  __device__ V41Format(Chunk chunk, uint32_t quarter) : V4Format(chunk, quarter) {
    const uint4 all = *chunk(0);
    const uint32_t mine = quarter < 2 ? 0x6420 : 0x7531;
    exponents = {__byte_perm(all.x, all.y, mine), __byte_perm(all.z, all.w, mine)};
  }
};

// 512 e2m1 with an e4m3 for each 16. Their products fit into bf16.
struct V41Fp4Format {
  static constexpr Format kFormat = Format::kV41Fp4;
  using Codes = uint2;
  static constexpr int kScaleBytes = 32, kRotaryOffset = 0;
  uint32_t scales[4];  // bf16, for two panels each

  template <class Chunk>
  __device__ V41Fp4Format(Chunk chunk, uint32_t quarter) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 all = *chunk(half);
      scales[2 * half] = e4m3_as_bf16(__byte_perm(all.x, all.y, 0x40 + 0x11 * quarter));
      scales[2 * half + 1] = e4m3_as_bf16(__byte_perm(all.z, all.w, 0x40 + 0x11 * quarter));
    }
  }

  __device__ Channels16 widen(Codes codes, int panel) const {
    const uint32_t twice = __byte_perm(scales[panel / 2], 0, panel % 2 ? 0x3232 : 0x1010);
    return {from_e2m1(codes.x, twice), from_e2m1(codes.y, twice)};
  }
};

// Calls `visit` with a null pointer to that of the structs which has this format.
template <class First, class... Others, class Visit>
__device__ void with_format(Format format, Visit visit) {
  if constexpr (sizeof...(Others) > 0) {
    if (format != First::kFormat) return with_format<Others...>(format, visit);
  }
  visit(static_cast<First*>(nullptr));
}

template <class... Formats>
bool visit_if_enough(uint32_t formats, auto visit) {
  if (formats & ~(bit_of(Formats::kFormat) | ...)) return false;
  visit.template operator()<Formats...>();
  return true;
}

// Calls `visit.operator()<Formats...>()` with the smallest family that has these formats, which `bit_of` gives.
// Each family has a kernel of its own, since a small decode takes 10% longer in one that outgrows the instruction cache.
template <int kDim>
void with_family(uint32_t formats, auto visit) {
  if constexpr (kDim > 512) {
    visit.template operator()<V32Format<kDim>>();
  } else {
    visit_if_enough<V4Format>(formats, visit) || visit_if_enough<V32Format<kDim>>(formats, visit) ||
        visit_if_enough<V41Format>(formats, visit) || visit_if_enough<V41Format, V41Fp4Format>(formats, visit) ||
        visit_if_enough<V32Format<kDim>, V4Format, V41Format, V41Fp4Format>(formats, visit);
  }
}

}  // namespace attn::mla
