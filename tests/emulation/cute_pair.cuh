// What CuTe's products by a pair of CTAs share.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/tensor.hpp>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/tmem_allocator_sm100.hpp>

using namespace cute;

// Allocates tensor memory, whose address goes to `base`, and makes `done` a barrier for one arrival.
__device__ inline void begin_pair(int columns, uint32_t& base, uint64_t& done) {
  TMEM::Allocator2Sm allocator;
  if (threadIdx.x < 32) allocator.allocate(columns, &base), allocator.release_allocation_lock();
  if (threadIdx.x == 0) initialize_barrier(done, 1);
  __syncthreads();
}

__device__ auto matrix(auto* start, auto rows, auto columns) {
  return make_tensor(make_gmem_ptr(start), make_shape(rows, columns), LayoutRight{});
}

// A copy in shared memory, K-major with the 128-byte swizzle.
template <class T>
__device__ auto staged(auto source, T* room) {
  auto shared =
      make_tensor(make_smem_ptr(room), UMMA::tile_to_mma_shape(UMMA::Layout_K_SW128_Atom<T>{}, shape(source)));
  for (int i = threadIdx.x; i < size(source); i += 128) shared(i) = source(i);
  return shared;
}

// Waits for the product, copies its sums to `out`, and frees the tensor memory.
__device__ void end_pair(int columns, const uint32_t& base, uint64_t& done, auto sums, auto out) {
  wait_barrier(done, 0);

  const auto load = make_tmem_copy(SM100_TMEM_LOAD_16dp256b8x{}, sums);
  auto destination = load.get_slice(threadIdx.x).partition_D(out);
  auto results = make_tensor<float>(shape(destination));
  copy(load, load.get_slice(threadIdx.x).partition_S(sums), results);
  cutlass::arch::fence_view_async_tmem_load();
  copy(results, destination);
  cluster_sync();
  if (threadIdx.x < 32) TMEM::Allocator2Sm{}.free(base, columns);
}
