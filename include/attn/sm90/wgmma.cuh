// Hopper's warpgroup MMA on plain register arrays: D[64, N] (+)= A[64, 16] B[16, N].
//
// A thread of warp w holds rows 16w + lane/4 and that plus 8. Accumulator element i lies in the
// second of those rows if i & 2, at column 8 (i / 4) + 2 (lane % 4) + (i & 1). Packing eight
// consecutive elements in pairs gives the four words of an A operand.
#pragma once

#include <cute/layout.hpp>
#include <cute/arch/mma_sm90.hpp>
#include <utility>

namespace attn::wgmma {

namespace gmma = cute::SM90::GMMA;
using Major = gmma::Major;

// The column of accumulator element i in the lanes that are multiples of 4.
__device__ constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

// Descriptor of an operand stored as panels of 128-byte rows with the 128-byte swizzle.
// `panel_bytes` separates panels along N, and matters only when N is the contiguous axis.
__device__ inline uint64_t descriptor(uint32_t shared_address, uint32_t panel_bytes) {
  constexpr uint64_t kEightRows = uint64_t{1024 >> 4} << 32, kSwizzle128 = uint64_t{1} << 62;
  return kSwizzle128 | kEightRows | ((shared_address >> 4) + ((panel_bytes >> 4) << 16));
}

// Moves a descriptor's start. Only the low word changes, so no carry is computed.
__device__ inline uint64_t advance(uint64_t descriptor, uint32_t bytes) {
  return (descriptor >> 32 << 32) | (static_cast<uint32_t>(descriptor) + (bytes >> 4));
}

// CUTLASS takes integer sums as unsigned.
template <class Word>
using Register = std::conditional_t<std::is_integral_v<Word>, uint32_t, Word>;

template <class Atom, class Sum, size_t... kIndex>
__device__ void issue(Sum* d, const uint32_t* a, uint64_t b, bool accumulate, std::index_sequence<kIndex...>) {
  Atom::fma(a[0], a[1], a[2], a[3], b, d[kIndex]..., accumulate ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
}

// With 8-bit elements, a step has 32 of them.
template <class T, Major kMajorB, class Sum, int kHalfN>
__device__ void mma_rs(Sum (&d)[kHalfN], const uint32_t* a, uint64_t b, bool accumulate) {
  using Shape = cute::Shape<cute::_64, cute::Int<2 * kHalfN>, cute::Int<32 / sizeof(T)>>;
  using Atom = decltype(gmma::rs_op_selector<T, T, Sum, Shape, Major::K, kMajorB>());
  issue<Atom>(reinterpret_cast<Register<Sum>*>(d), a, b, accumulate, std::make_index_sequence<kHalfN>{});
}

template <class Atom, size_t... kIndex>
__device__ void issue(float* d, uint64_t a, uint64_t b, bool accumulate, std::index_sequence<kIndex...>) {
  Atom::fma(a, b, d[kIndex]..., accumulate ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
}

// With A in shared memory too.
template <class T, Major kMajorB = Major::K, Major kMajorA = Major::K, int kHalfN>
__device__ void mma_ss(float (&d)[kHalfN], uint64_t a, uint64_t b, bool accumulate) {
  using Shape = cute::Shape<cute::_64, cute::Int<2 * kHalfN>, cute::Int<32 / sizeof(T)>>;
  using Atom = decltype(gmma::ss_op_selector<T, T, float, Shape, kMajorA, kMajorB>());
  issue<Atom>(d, a, b, accumulate, std::make_index_sequence<kHalfN>{});
}

// Gives an accumulator that an MMA will overwrite registers of its own. Left undefined, it may be put into those of
// another MMA's operand, and ptxas then serialises them all.
template <int kCount>
__device__ void reserve(int (&registers)[kCount]) {
#pragma unroll
  for (int& word : registers) asm volatile("" : "=r"(word));
}

// Keeps the compiler from moving accesses to these registers across a fence or a wait.
template <class Word, int kCount>
__device__ void pin(Word (&registers)[kCount]) {
#pragma unroll
  for (Word& word : registers) cute::warpgroup_fence_operand(reinterpret_cast<Register<Word>&>(word));
}

}  // namespace attn::wgmma
