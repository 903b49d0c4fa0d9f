// What one tcgen05.mma of kind::f16 means: its descriptors, their rules, and one lane of its result.
#pragma once

#include <cuda_fp16.h>

#include "tensor_memory.cuh"

namespace emulator {

inline constexpr uint32_t kDepth = 16;

__device__ inline uint32_t field(uint64_t word, int first, int bits) { return word >> first & ((1u << bits) - 1); }

// The instruction descriptor.
struct Shape {
  uint32_t bits;

  __device__ uint32_t m() const { return 16 * field(bits, 24, 5); }
  __device__ uint32_t n() const { return 8 * field(bits, 17, 6); }
  __device__ bool a_is_mn_major() const { return field(bits, 15, 1); }
  __device__ bool b_is_mn_major() const { return field(bits, 16, 1); }

  __device__ float number(uint16_t x) const {
    return field(bits, 7, 3) ? __uint_as_float(uint32_t(x) << 16) : __half2float(__ushort_as_half(x));
  }

  __device__ void check(bool is_ws) const {
    constexpr uint32_t kSparseSaturatedNegatedShiftedOrReserved = 0xe080604f;
    require(!(bits & kSparseSaturatedNegatedShiftedOrReserved),
            "illegal shape: it has a bit that is reserved or not emulated");
    require(field(bits, 4, 2) == 1 && field(bits, 7, 3) < 2 && field(bits, 7, 3) == field(bits, 10, 3),
            "illegal shape: it takes fp32 sums, and A and B both of fp16 or both of bf16");
    if (is_ws) {
      require(m() == 64 && (n() == 64 || n() == 128 || n() == 256),
              "illegal shape: .ws takes M = 64, and N = 64, 128 or 256");
    } else {
      require(m() == 128 && n() >= 16 && n() <= 256 && n() % 16 == 0,
              "illegal shape: it takes M = 128, and N = 16, 32, ... 256");
    }
  }
};

// An operand in shared memory.
struct Matrix {
  uint64_t bits;
  bool is_mn_major;

  __device__ uint32_t start() const { return 16 * field(bits, 0, 14); }

  __device__ uint16_t at(uint32_t row, uint32_t k) const {
    const uint32_t leading = 16 * field(bits, 16, 14), stride = 16 * field(bits, 32, 14);
    const uint32_t address = start() + (is_mn_major ? row % 64 * 2 + row / 64 * leading + k % 8 * 128 + k / 8 * stride
                                                    : row % 8 * 128 + row / 8 * stride + 2 * k);
    return *static_cast<const uint16_t*>(__cvta_shared_to_generic(address ^ (address >> 7 & 7) << 4));
  }

  __device__ void check() const {
    require(field(bits, 61, 3) == 2, "illegal descriptor: it takes the 128-byte swizzle");
    require(field(bits, 46, 15) == 1 && !(bits & 0xc000c000),
            "illegal descriptor: it takes version 1, and no other flag");
    require(start() % 1024 <= (is_mn_major ? 0 : 128 - 2 * kDepth),
            "illegal descriptor: it starts inside a swizzle pattern");
  }
};

// With .ws, the second half of N lies in lanes 64-127, and a lane multiplies the A that it holds itself.
__device__ inline uint32_t columns_of(const Product& p) { return Shape{p.shape}.n() >> p.is_ws; }

__device__ inline void check(const Product& p) {
  const Shape shape{p.shape};
  shape.check(p.is_ws);
  Matrix{p.b, shape.b_is_mn_major()}.check();
  require(p.sums >> 16 == 0, "the sums of a product start outside lane 0");
  require_allocated(p.sums, columns_of(p));
  if (!p.a_in_tensor_memory) return Matrix{p.a, shape.a_is_mn_major()}.check();
  require(!shape.a_is_mn_major(), "illegal shape: A in tensor memory is K-major");
  require(p.a >> 16 == 0, "A starts outside lane 0");
  require_allocated(p.a, kDepth / 2);
  require(p.a + kDepth / 2 <= p.sums || p.a >= p.sums + columns_of(p), "the sums of a product overlap its A");
}

__device__ inline void multiply(const Product p, uint32_t lane) {
  auto& cells = state().cells;
  const Shape shape{p.shape};
  const Matrix shared_a{p.a, shape.a_is_mn_major()}, b{p.b, shape.b_is_mn_major()};
  float a[kDepth];
#pragma unroll
  for (uint32_t k = 0; k < kDepth; ++k) {
    a[k] =
        shape.number(p.a_in_tensor_memory ? cells[p.a + k / 2][lane] >> k % 2 * 16 : shared_a.at(lane % shape.m(), k));
  }
  const uint32_t columns = columns_of(p), first_row = lane / shape.m() * columns;
  for (uint32_t first = 0; first < columns; first += 4) {
    float sums[4];
#pragma unroll
    for (uint32_t i = 0; i < 4; ++i) sums[i] = p.accumulates ? __uint_as_float(cells[p.sums + first + i][lane]) : 0;
#pragma unroll
    for (uint32_t i = 0; i < 4; ++i) {
      float sum = 0;
#pragma unroll
      for (uint32_t k = 0; k < kDepth; ++k) sum = fmaf(a[k], shape.number(b.at(first_row + first + i, k)), sum);
      sums[i] += sum;
    }
#pragma unroll
    for (uint32_t i = 0; i < 4; ++i) cells[p.sums + first + i][lane] = __float_as_uint(sums[i]);
  }
}

}  // namespace emulator
