// An operand in shared memory, for ldmatrix, stmatrix, TMA and Hopper's warpgroup MMA.
#pragma once

#include "attn/sm90/wgmma.cuh"

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/util.hpp>

namespace attn {

// 128 bytes of some rows, with the 128-byte swizzle.
template <int kRows>
struct alignas(1024) Panel {
  uint4 chunks[kRows][8];

  __device__ uint4* chunk(uint32_t row, uint32_t number) { return &chunks[0][0] + ((8 * row | row % 8) ^ number); }

  // Four 8 x 8 matrices, of which each lane names one row. `eights` further rows of eight cost no arithmetic.
  template <class Atom = cute::SM75_U32x4_LDSM_N>
  __device__ void load(uint32_t row, uint32_t number, uint32_t* words, int eights = 0) {
    const auto& source = *reinterpret_cast<const cute::uint128_t*>(chunk(row, number) + 64 * eights);
    Atom::copy(source, words[0], words[1], words[2], words[3]);
  }
  __device__ void store(uint32_t row, uint32_t number, const uint32_t* words) {
    auto& destination = *reinterpret_cast<cute::uint128_t*>(chunk(row, number));
    cute::SM90_U32x4_STSM_N::copy(words[0], words[1], words[2], words[3], destination);
  }

  // As an operand of a sum over the channels, or over the rows; then the following panels extend N.
  __device__ uint64_t channels(int step) const { return wgmma::advance(descriptor(), step * 32); }
  __device__ uint64_t rows(int step) const { return wgmma::advance(descriptor(), step * 16 * sizeof(chunks[0])); }

 private:
  __device__ uint64_t descriptor() const { return wgmma::descriptor(cute::cast_smem_ptr_to_uint(this), sizeof(Panel)); }
};

}  // namespace attn
