// Conversions to and from e4m3, and from e2m1, with block scales. Before 8.9 there are no instructions for them.
#pragma once

#include <cuda_fp8.h>

#include "attn/common/warp.cuh"

namespace attn::mla {

inline constexpr bool kHasFp8 = __CUDA_ARCH_LIST__ >= 890;

// A UE8M0 byte as 2^(e - 127).
__device__ inline float scale_of(uint32_t exponent) { return __uint_as_float(max(exponent << 23, 1u << 22)); }

inline constexpr float kOutputFloor = 1e-10f;

// The UE8M0 byte of the least scale that brings a finite magnitude, given by its bits, to at most 448 = 1.75 x 2^8.
__device__ inline uint32_t e4m3_exponent(uint32_t bits) { return ((bits + 0x1fffff) >> 23) - 8; }

__device__ inline uint32_t output_exponent(float largest) {
  return e4m3_exponent(__float_as_uint(fmaxf(largest, kOutputFloor)));
}

// Rounds to the nearest code, and saturates. The toolkit's own emulation goes through fp64.
__device__ inline uint32_t e4m3_by_addition(float x) {
  float size;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(size) : "f"(fabsf(x)), "f"(448.0f));
  // Adding 2^20 times the binade leaves the rounded number of steps in the last bits. NaN ends up beyond all codes.
  const uint32_t exponent = max(__float_as_uint(size) >> 23, 121u);
  const uint32_t steps = __float_as_uint(size + __uint_as_float(exponent + 20 << 23)) & 31;
  return min(steps + 8 * (exponent - 121), 127u) | __float_as_uint(x) >> 24 & 128;
}

// Two codes, `first` in the low byte.
__device__ inline uint32_t to_e4m3(float first, float second, uint32_t exponent) {
  const float inverse = scale_of(254 - exponent);
  if constexpr (!kHasFp8) return e4m3_by_addition(first * inverse) | e4m3_by_addition(second * inverse) << 8;
  return __nv_cvt_float2_to_fp8x2({first * inverse, second * inverse}, __NV_SATFINITE, __NV_E4M3);
}

// Sets the top bit of each byte that is a NaN.
__device__ inline uint32_t nan_flags(uint32_t codes) { return (codes & 0x7f7f7f7f) + 0x01010101; }

// Four codes as fp16 numbers that are 256 times too small: the even bytes in x, and the odd ones in y.
__device__ inline uint2 e4m3_as_small_halves(uint32_t codes) {
  const uint32_t sizes = codes & 0x7f7f7f7f | nan_flags(codes) & 0x80808080;
  return {sizes << 7 & 0x7f807f80 | codes << 8 & 0x80008000, sizes >> 1 & 0x7f807f80 | codes & 0x80008000};
}

__device__ inline float2 from_e4m3(uint16_t codes) {
  if constexpr (!kHasFp8) {
    const float2 small = unpack<cutlass::half_t>(e4m3_as_small_halves(__byte_perm(codes, 0, 0x1100)).x);
    return {256 * small.x, 256 * small.y};
  }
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

// A selector of 8 or more gives a byte's sign; `__byte_perm` has no such mode.
__device__ inline uint32_t permute(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t word;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(low), "r"(high), "r"(selectors));
  return word;
}

// Eight e2m1 codes times a scale, which is given as two equal bf16.
__device__ inline uint4 from_e2m1(uint32_t codes, uint32_t scale) {
  const uint32_t even = codes & 0x0f0f0f0f, odd = codes >> 4 & 0x0f0f0f0f;
  uint32_t words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t pair = permute(even, odd, 0x8480 + 0x101 * i);  // one code in each half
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
