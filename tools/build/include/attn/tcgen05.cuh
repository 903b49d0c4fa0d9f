// The tensor cores and tensor memory of 10.0 and 10.3, in the forms that the emulator has calibrated.
//
// Tensor memory has 128 lanes of 512 words. An address is lane << 16 | column. Warp w reaches lanes
// 32 (w % 4) to 32 (w % 4) + 31, a thread one lane.
#pragma once

#include <cute/arch/mma_sm100_desc.hpp>

#include "attn/barrier.cuh"

namespace attn::tcgen05 {

using Major = cute::UMMA::Major;

// By a whole warp. The address arrives in shared memory, and another CTA of this SM may then allocate.
template <int kColumns>
__device__ void allocate(uint32_t& address) {
  const uint32_t destination = __cvta_generic_to_shared(&address);
  asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;" ::"r"(destination), "n"(kColumns)
               : "memory");
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;");
}

template <int kColumns>
__device__ void free(uint32_t address) {
  asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;" ::"r"(address), "n"(kColumns) : "memory");
}

// Barriers order accesses to tensor memory only together with these.
__device__ inline void before_barrier() { asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory"); }
__device__ inline void after_barrier() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }

__device__ inline void wait(Barrier& barrier, uint32_t parity) {
  barrier.wait(parity);
  after_barrier();
}

// Arrives once this thread's stores have landed.
__device__ inline void publish(Barrier& barrier) {
  asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory");
  before_barrier();
  barrier.arrive();
}

// Arrives once all products that this thread has issued are complete.
__device__ inline void commit(Barrier& barrier) {
  const uint32_t address = __cvta_generic_to_shared(barrier.handle());
  asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(address) : "memory");
}

// Of rows of 128 swizzled bytes. An MN-major operand continues `panel_bytes` on after every 64 of its M or N.
__device__ inline uint64_t descriptor(const void* start, uint32_t panel_bytes = 16) {
  constexpr uint64_t kEightRows = 1024 / 16, kVersion = 1, kSwizzle128 = 2;
  const uint32_t address = __cvta_generic_to_shared(start);
  return kSwizzle128 << 61 | kVersion << 46 | kEightRows << 32 | (panel_bytes / 16) << 16 | (address & 0x3ffff) / 16;
}

// Two products of 64 x 64 x 16 at once, which fill the tensor core where one would fill half. Lanes 0-63 of `sum` get
// lanes 0-63 of `a` times the first 64 of B's 128, and lanes 64-127 get their own `a` times the other 64.
// `a` is 8 columns of two 16-bit values each.
template <class T, Major kMajorOfB>
__device__ void multiply_halves(uint32_t sum, uint32_t a, uint64_t b, bool accumulates) {
  const uint32_t shape = cute::UMMA::make_instr_desc<T, T, float, 64, 128, Major::K, kMajorOfB>().desc_;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %4, 0; tcgen05.mma.ws.cta_group::1.kind::f16 [%0], [%1], %2, %3, p, 0; }"
               ::"r"(sum), "r"(a), "l"(b), "r"(shape), "r"(int(accumulates)) : "memory");
}

#define ATTN_FOUR(as, x, i) as(x[i]), as(x[i + 1]), as(x[i + 2]), as(x[i + 3])
#define ATTN_SIXTEEN(as, x, i) \
  ATTN_FOUR(as, x, i), ATTN_FOUR(as, x, i + 4), ATTN_FOUR(as, x, i + 8), ATTN_FOUR(as, x, i + 12)

// 32 columns of this thread's lane. With the wait in the same statement, no use can move before it.
__device__ inline void load(uint32_t address, float* x) {
  asm volatile("tcgen05.ld.sync.aligned.32x32b.x32.b32 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13,"
               " %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30,"
               " %31}, [%32]; tcgen05.wait::ld.sync.aligned;"
               : ATTN_SIXTEEN("=f", x, 0), ATTN_SIXTEEN("=f", x, 16) : "r"(address) : "memory");
}

// 16 columns. They land by `publish`.
__device__ inline void store(uint32_t address, const uint32_t* x) {
  asm volatile("tcgen05.st.sync.aligned.32x32b.x16.b32 [%16], {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12,"
               " %13, %14, %15};" ::ATTN_SIXTEEN("r", x, 0), "r"(address) : "memory");
}

#undef ATTN_SIXTEEN
#undef ATTN_FOUR

}  // namespace attn::tcgen05
