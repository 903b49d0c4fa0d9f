// Conversions to and from e4m3 with block scales. Before 8.9 the toolkit emulates the instructions.
#pragma once

#include <cuda_fp8.h>

#include "attn/common/warp.cuh"

namespace attn::mla {

// A UE8M0 byte as 2^(e - 127).
__device__ inline float scale_of(uint32_t exponent) { return __uint_as_float(max(exponent << 23, 1u << 22)); }

inline constexpr float kOutputFloor = 1e-10f;

// The UE8M0 byte of the least scale that brings a finite magnitude, given by its bits, to at most 448 = 1.75 x 2^8.
__device__ inline uint32_t e4m3_exponent(uint32_t bits) { return ((bits + 0x1fffff) >> 23) - 8; }

__device__ inline uint32_t output_exponent(float largest) {
  return e4m3_exponent(__float_as_uint(fmaxf(largest, kOutputFloor)));
}

// Two codes, `first` in the low byte.
__device__ inline uint32_t to_e4m3(float first, float second, uint32_t exponent) {
  const float inverse = scale_of(254 - exponent);
  return __nv_cvt_float2_to_fp8x2({first * inverse, second * inverse}, __NV_SATFINITE, __NV_E4M3);
}

__device__ inline float2 from_e4m3(uint16_t codes) {
  return __half22float2(__nv_cvt_fp8x2_to_halfraw2(codes, __NV_E4M3));
}

// Two codes times their scale, as two bf16.
__device__ inline uint32_t from_e4m3(uint16_t codes, float scale) {
  const float2 pair = from_e4m3(codes);
  return pack<cutlass::bfloat16_t>(pair.x * scale, pair.y * scale);
}

// A UE8M0 scale, as two bf16.
struct PowerOfTwo {
  __device__ explicit PowerOfTwo(uint32_t exponent) : twice(max(exponent * 0x800080, 0x400040)) {}
  uint32_t twice;
};

// A code fits into the upper half of a float, and so does its product with such a scale.
__device__ inline uint32_t from_e4m3(uint16_t codes, PowerOfTwo scale) {
  uint32_t product;
  const float2 pair = from_e4m3(codes);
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
