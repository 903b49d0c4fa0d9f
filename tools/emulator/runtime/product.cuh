// Where a tcgen05.mma finds its operands and leaves its sums, and one lane of its result.
#pragma once

#include "operands.cuh"

namespace emulator {

// With .ws, and in each CTA of a pair with M = 128, 64 rows take all lanes: the second half of N lies in lanes 64-127.
// A lane multiplies the A that it holds itself.
__device__ inline bool is_in_halves(const Product& p) { return p.is_ws || (p.is_pair && Shape{p.shape}.m() == 128); }
__device__ inline uint32_t columns_of(const Product& p) { return Shape{p.shape}.n() >> is_in_halves(p); }

__device__ inline void check_input(const Product& p, uint64_t address, uint32_t columns) {
  require(address >> 16 == 0, "A or a scale starts outside lane 0");
  for (uint32_t rank = 0; rank <= p.is_pair; ++rank) require_allocated(address, columns, state(rank));
  require(address + columns <= p.sums || address >= p.sums + columns_of(p), "the sums of a product overlap its input");
}

__device__ inline void check(const Product& p) {
  const Shape shape{p.shape};
  require(p.is_pair == is_in_pair() && own_rank() == 0, "a pair's products are issued by its first CTA, for both");
  shape.check_types(p.kind);
  shape.check_sizes(p);
  Matrix{p.b, shape.b_is_mn_major()}.check();
  require(p.sums >> 16 == 0, "the sums of a product start outside lane 0");
  for (uint32_t rank = 0; rank <= p.is_pair; ++rank) require_allocated(p.sums, columns_of(p), state(rank));
  if (is_scaled(p.kind)) check_input(p, p.a_scales, kLanes / 32), check_input(p, p.b_scales, (shape.n() + 31) / 32);
  if (!p.a_in_tensor_memory) return Matrix{p.a, shape.a_is_mn_major()}.check();
  require(p.kind == Kind::kF16 && !shape.a_is_mn_major(), "illegal shape: A in tensor memory has 16 bits, K-major");
  check_input(p, p.a, kRowWords);
}

// Each quarter of the lanes reads its own copy of the scales: that of row r is in its lane r % 32, r / 32 columns on.
__device__ inline uint32_t scale_word(uint32_t rank, uint32_t scales, uint32_t lane, uint32_t row) {
  return live(state(rank).cells[scales + row / 32][lane / 32 * 32 + row % 32]);
}

__device__ inline float scaled(float x, uint32_t one, uint32_t other) {
  return one == 255 || other == 255 ? __uint_as_float(kUnwritten) : ldexpf(x, int(one + other) - 254);
}

template <Kind kKind>
__device__ __noinline__ void multiply(const Product p, uint32_t rank, uint32_t lane) {
  constexpr uint32_t kAtOnce = 4;
  auto& cells = state(rank).cells;
  const Shape shape{p.shape};
  // Otherwise 64 rows take the first 16 lanes of each quarter.
  const bool is_spread = shape.m() == 64 && !p.is_ws;
  if (is_spread && lane % 32 >= 16) return;
  const uint32_t row = is_spread ? lane / 32 * 16 + lane % 16 : is_in_halves(p) ? lane % 64 : lane;
  Row a;
  if (p.a_in_tensor_memory) {
#pragma unroll
    for (uint32_t i = 0; i < kRowWords; ++i) a.words[i] = live(cells[p.a + i][lane]);
  } else {
    a = Matrix{p.a, shape.a_is_mn_major(), rank}.row(row);
  }
  // Each CTA of a pair holds one half of B.
  const uint32_t columns = columns_of(p), first_row = is_in_halves(p) ? lane / 64 * columns : 0, held = shape.n() >> p.is_pair;
  for (uint32_t first = 0; first < columns; first += kAtOnce) {
    float sums[kAtOnce];
#pragma unroll
    for (uint32_t i = 0; i < kAtOnce; ++i) {
      sums[i] = p.accumulates ? __uint_as_float(live(cells[p.sums + first + i][lane])) : 0;
    }
#pragma unroll
    for (uint32_t i = 0; i < kAtOnce; ++i) {
      const Row other = Matrix{p.b, shape.b_is_mn_major(), (first_row + first) / held}.row((first_row + first) % held + i);
      float halves[2] = {};
#pragma unroll
      for (uint32_t j = 0; j < kRowWords; ++j) halves[j / 4] += dot(a.words[j], other.words[j], kKind, shape.format());
#pragma unroll
      for (uint32_t j = 0; j < 2 && is_scaled(kKind); ++j) {
        const uint32_t byte = kKind == Kind::kMxf4 ? j : 0;
        halves[j] = scaled(halves[j], field(scale_word(rank, p.a_scales, lane, row), 8 * (shape.a_scale_byte() + byte), 8),
                           field(scale_word(rank, p.b_scales, lane, first + i), 8 * (shape.b_scale_byte() + byte), 8));
      }
      sums[i] += halves[0] + halves[1];
    }
#pragma unroll
    for (uint32_t i = 0; i < kAtOnce; ++i) cells[p.sums + first + i][lane] = __float_as_uint(sums[i]);
  }
}

__device__ inline void multiply(const Product& p, uint32_t rank, uint32_t lane) {
  if (p.kind == Kind::kF16) multiply<Kind::kF16>(p, rank, lane);
  if (p.kind == Kind::kF8) multiply<Kind::kF8>(p, rank, lane);
  if (p.kind == Kind::kMxf4) multiply<Kind::kMxf4>(p, rank, lane);
  if (p.kind == Kind::kMxf8) multiply<Kind::kMxf8>(p, rank, lane);
}

}  // namespace emulator
