// TMA loads that start only when a thread waits for their barrier.
#pragma once

#include <cuda/ptx>

#include "state.cuh"

namespace emulator {

__device__ inline uint32_t& bucket_of(uint32_t barrier) { return state().buckets[barrier / 8 % kBuckets]; }

__device__ inline void hold_back(Copy copy) {
  State& s = state();
  require(atomicAdd(&s.control.copies_waiting, 1) < kCopies / 2, "too many TMA loads are never awaited");
  const uint32_t number = atomicAdd(&s.control.copies_made, 1) % kCopies;
  do {
    copy.next = live(bucket_of(copy.barrier));
    s.copies[number] = copy;
    __threadfence_block();
  } while (atomicCAS(&bucket_of(copy.barrier), copy.next, number + 1) != copy.next);
}

template <int kRank = 5>
__device__ void start(const Copy& copy) {
  namespace ptx = cuda::ptx;
  void* destination = __cvta_shared_to_generic(shared_address(copy.destination));
  auto* barrier = static_cast<uint64_t*>(__cvta_shared_to_generic(shared_address(copy.barrier)));
  if constexpr (kRank == 0) {
    const void* source = __cvta_global_to_generic(copy.source);
    ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, destination, source, copy.numbers[0], barrier);
  } else if (copy.rank == kRank) {
    int32_t coordinates[kRank];
    for (int i = 0; i < kRank; ++i) coordinates[i] = copy.numbers[i];
    const auto* map = reinterpret_cast<const void*>(copy.source);
    ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, destination, map, coordinates, barrier);
  } else {
    start<kRank - 1>(copy);
  }
}

__device__ inline void start_copies(uint32_t barrier) {
  if (!live(bucket_of(barrier))) return;
  for (uint32_t number = atomicExch(&bucket_of(barrier), 0); number;) {
    __threadfence_block();
    const Copy copy = state().copies[number - 1];
    start(copy);
    atomicSub(&state().control.copies_waiting, 1);
    number = copy.next;
  }
}

}  // namespace emulator
