// A decode step is a chain of short kernels, so from 9.0 on each is launched while the one before still runs.
#pragma once

#include "attn/common/launch.cuh"

namespace attn {

inline constexpr Start kChained = __CUDA_ARCH_LIST__ >= 900 ? Start::kEarly : Start::kInTurn;

// Lets the next such kernel start.
__device__ inline void admit_next() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// Comes before such a kernel touches global memory.
__device__ inline void await_turn() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

__device__ inline void take_turn() { admit_next(), await_turn(); }

__device__ inline void prefetch(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

}  // namespace attn
