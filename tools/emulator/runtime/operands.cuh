// What the descriptors of a tcgen05.mma mean, and their rules. An operand's row is 32 bytes in every kind.
#pragma once

#include <cuda_fp8.h>

#include "tensor_memory.cuh"

namespace emulator {

inline constexpr uint32_t kRowWords = 8;

struct Row {
  uint32_t words[kRowWords];
};

__device__ inline uint32_t field(uint64_t word, int first, int bits) { return word >> first & ((1u << bits) - 1); }

// The instruction descriptor.
struct Shape {
  uint32_t bits;

  __device__ uint32_t m() const { return 16 * field(bits, 24, 5); }
  __device__ uint32_t n() const { return 8 * field(bits, 17, 6); }
  __device__ uint32_t format() const { return field(bits, 7, 3); }
  __device__ bool a_is_mn_major() const { return field(bits, 15, 1); }
  __device__ bool b_is_mn_major() const { return field(bits, 16, 1); }
  // Where in their words the scales of a row start.
  __device__ uint32_t a_scale_byte() const { return field(bits, 29, 2); }
  __device__ uint32_t b_scale_byte() const { return field(bits, 4, 2); }

  __device__ void check_types(Kind kind) const {
    const uint32_t refused = kind == Kind::kF16 ? 0xe080604f : kind == Kind::kF8 ? 0xe081e04f : kind == Kind::kMxf4 ? 0xa001e05f : 0x8001e04f;
    require(!(bits & refused), "illegal shape: it has a bit that is reserved or not emulated");
    const bool is_fp32 = field(bits, 4, 2) == 1, are_alike = format() == field(bits, 10, 3);
    require(kind != Kind::kF16 || (is_fp32 && are_alike && format() < 2),
            "illegal shape: it takes fp32 sums, and A and B both of fp16 or both of bf16");
    require(kind != Kind::kF8 || (is_fp32 && are_alike && format() == 0),
            "illegal shape: it takes fp32 sums, and A and B of e4m3");
    require(kind != Kind::kMxf4 || (are_alike && format() == 1 && field(bits, 23, 1)),
            "illegal shape: it takes A and B of e2m1, and UE8M0 scales");
    require(kind != Kind::kMxf8 || (are_alike && format() == 0 && field(bits, 23, 1)),
            "illegal shape: it takes A and B of e4m3, and UE8M0 scales");
  }

  __device__ void check_sizes(const Product& p) const {
    const auto has_n = [&](uint32_t step) { return n() >= step && n() <= 256 && n() % step == 0; };
    if (p.is_ws) {
      require(m() == 64 && (n() == 64 || n() == 128 || n() == 256),
              "illegal shape: .ws takes M = 64, and N = 64, 128 or 256");
    } else if (p.is_pair) {
      require(m() == (is_scaled(p.kind) ? 256 : 128) && has_n(32), "illegal shape: a pair takes M = 128, or with scales 256, and N = 32, 64, ... 256");
    } else if (m() == 64 && !is_scaled(p.kind) && !p.a_in_tensor_memory) {
      require(has_n(8), "illegal shape: M = 64 takes N = 8, 16, ... 256");
    } else {
      require(m() == 128 && has_n(16), "illegal shape: it takes M = 128, and N = 16, 32, ... 256");
    }
  }
};

// An operand in the shared memory of the cluster's CTA `rank`.
struct Matrix {
  uint64_t bits;
  bool is_mn_major;
  uint32_t rank = 0;

  __device__ uint32_t start() const { return 16 * field(bits, 0, 14); }

  __device__ Row row(uint32_t number) const {
    const uint32_t leading = 16 * field(bits, 16, 14), stride = 16 * field(bits, 32, 14);
    Row row;
#pragma unroll
    for (uint32_t i = 0; i < kRowWords; ++i) {
      if (is_mn_major) {
        const uint32_t first = number % 64 * 2 + number / 64 * leading + i % 4 * 256 + i / 4 * stride;
        row.words[i] = at<uint16_t>(first) | at<uint16_t>(first + 128) << 16;
      } else {
        row.words[i] = at<uint32_t>(number % 8 * 128 + number / 8 * stride + 4 * i);
      }
    }
    return row;
  }

  __device__ void check() const {
    require(field(bits, 61, 3) == 2, "illegal descriptor: it takes the 128-byte swizzle");
    require(field(bits, 46, 15) == 1 && !(bits & 0xc000c000),
            "illegal descriptor: it takes version 1, and no other flag");
    require(start() % 1024 <= (is_mn_major ? 0 : 128 - sizeof(Row)),
            "illegal descriptor: it starts inside a swizzle pattern");
  }

 private:
  template <class T>
  __device__ uint32_t at(uint32_t offset) const {
    const uint32_t address = start() + offset;
    const void* own = __cvta_shared_to_generic(address ^ (address >> 7 & 7) << 4);
    return *static_cast<const T*>(is_in_pair() ? __cluster_map_shared_rank(own, rank) : own);
  }
};

// The sum of the products of the numbers in two words.
__device__ inline float dot(uint32_t a, uint32_t b, Kind kind, uint32_t format) {
  const auto sum = [&](uint32_t bits, auto number) {
    float total = 0;
#pragma unroll
    for (uint32_t i = 0; i < 32; i += bits) total = fmaf(number(field(a, i, bits)), number(field(b, i, bits)), total);
    return total;
  };
  const auto half = [](uint32_t x) { return __half2float(__ushort_as_half(x)); };
  if (kind == Kind::kF8 || kind == Kind::kMxf8) return sum(8, [](uint32_t x) { return __half2float(__nv_cvt_fp8_to_halfraw(x, __NV_E4M3)); });
  // The two exponent bits of e2m1 go to the bottom of fp16's, whose bias is 14 more.
  if (kind == Kind::kMxf4) return sum(4, [&](uint32_t x) { return half(x % 8 << 9 | x / 8 << 15) * 0x1p14f; });
  return format ? sum(16, [](uint32_t x) { return __uint_as_float(x << 16); }) : sum(16, half);
}

}  // namespace emulator
