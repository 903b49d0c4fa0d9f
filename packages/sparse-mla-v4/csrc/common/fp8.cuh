// Conversions to and from e4m3 with block scales.
#pragma once

#include "attn/warp.cuh"

namespace attn::mla {

// A UE8M0 byte as 2^(e - 127).
__device__ inline float scale_of(uint32_t exponent) { return __uint_as_float(max(exponent << 23, 1u << 22)); }

// The UE8M0 byte of the least scale that brings `largest` to at most 448 = 1.75 x 2^8.
__device__ inline uint32_t output_exponent(float largest) {
  constexpr float kFloor = 1e-10f;
  return ((__float_as_uint(fmaxf(largest, kFloor)) + 0x1fffff) >> 23) - 8;
}

// Two codes, `first` in the low byte.
__device__ inline uint32_t to_e4m3(float first, float second, uint32_t exponent) {
  const float inverse = scale_of(254 - exponent);
  uint16_t codes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(second * inverse), "f"(first * inverse));
  return codes;
}

// Two codes times their scale, as two bf16.
__device__ inline uint32_t from_e4m3(uint16_t codes, float scale) {
  uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(codes));
  const float2 pair = unpack<cutlass::half_t>(halves);
  return pack<cutlass::bfloat16_t>(pair.x * scale, pair.y * scale);
}

// A UE8M0 scale, as two bf16.
struct PowerOfTwo {
  __device__ explicit PowerOfTwo(uint32_t exponent) : twice(max(exponent * 0x800080, 0x400040)) {}
  uint32_t twice;
};

// A code fits into the upper half of a float, and so does its product with such a scale.
__device__ inline uint32_t from_e4m3(uint16_t codes, PowerOfTwo scale) {
  uint32_t halves, product;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(codes));
  const float2 pair = unpack<cutlass::half_t>(halves);
  const uint32_t both = __byte_perm(__float_as_uint(pair.x), __float_as_uint(pair.y), 0x7632);
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(both), "r"(scale.twice));
  return product;
}

template <class Scale>
__device__ uint4 from_e4m3(uint32_t low, uint32_t high, Scale scale) {
  return {from_e4m3(uint16_t(low), scale), from_e4m3(uint16_t(low >> 16), scale), from_e4m3(uint16_t(high), scale),
          from_e4m3(uint16_t(high >> 16), scale)};
}

}  // namespace attn::mla
