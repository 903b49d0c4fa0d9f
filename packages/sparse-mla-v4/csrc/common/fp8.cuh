// Conversions to and from e4m3, and from e2m1, with block scales. Before 8.9 the toolkit emulates the instructions.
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

// A code fits into the upper half of a float.
__device__ inline uint32_t e4m3_as_bf16(uint16_t codes) {
  const float2 pair = from_e4m3(codes);
  return __byte_perm(__float_as_uint(pair.x), __float_as_uint(pair.y), 0x7632);
}

__device__ inline uint32_t bf16_product(uint32_t pair, uint32_t other) {
  uint32_t product;
  // Adding -0 keeps every sign. GPUs before 9.0 have no plain multiplication of bf16.
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(pair), "r"(other), "r"(0x80008000));
  return product;
}

__device__ inline uint32_t from_e4m3(uint16_t codes, PowerOfTwo scale) {
  return bf16_product(e4m3_as_bf16(codes), scale.twice);
}

// Eight e2m1 codes times a scale, which is given as two equal bf16.
__device__ inline uint4 from_e2m1(uint32_t codes, uint32_t scale) {
  const uint32_t even = codes & 0x0f0f0f0f, odd = codes >> 4 & 0x0f0f0f0f;
  uint32_t words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    // One code in each half. A selector of 8 gives a byte's sign, which here is 0; `__byte_perm` has no such mode.
    uint32_t pair;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(pair) : "r"(even), "r"(odd), "r"(0x8480 + 0x101 * i));
    // With its sign in bit 15 and its other bits from bit 6, a code is a bf16 number that is 2^126 times too small.
    words[i] = bf16_product(bf16_product(pair * 0x1040 & 0x81c081c0, 0x7e807e80), scale);
  }
  return {words[0], words[1], words[2], words[3]};
}

// Taken apart like this, the conversion reads either half of a register without a shift.
__device__ inline ushort2 halves(uint32_t word) {
  ushort2 both;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(both.x), "=h"(both.y) : "r"(word));
  return both;
}

template <class Scale>
__device__ uint4 from_e4m3(uint32_t low, uint32_t high, Scale scale) {
  const ushort2 a = halves(low), b = halves(high);
  return {from_e4m3(a.x, scale), from_e4m3(a.y, scale), from_e4m3(b.x, scale), from_e4m3(b.y, scale)};
}

}  // namespace attn::mla
