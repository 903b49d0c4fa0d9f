// A thread's asynchronous copy from global to shared memory (8.0 and later).
#pragma once

#include <cstdint>

#include "attn/common/cache_hints.cuh"

namespace attn {

// Unless `is_read`, writes zeros and does not touch the source. What is read `kOnce` leaves L2 first.
template <int kBytes, bool kOnce = false>
__device__ void copy_async(void* destination, const void* source, bool is_read) {
  const uint32_t address = __cvta_generic_to_shared(destination), bytes = is_read ? kBytes : 0;
  if constexpr (kOnce) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], %2, %3, %4;" ::"r"(address), "l"(source),
                 "n"(kBytes), "r"(bytes), "l"(kEvictFirst)
                 : "memory");
  } else if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(source), "r"(bytes) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(address), "l"(source), "n"(kBytes), "r"(bytes)
                 : "memory");
  }
}

// Closes a group of this thread's copies.
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Returns once all of this thread's groups have landed, but for the latest kLeft.
template <int kLeft>
__device__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kLeft) : "memory");
}

}  // namespace attn
