// The tensor cores and tensor memory of 10.0 and 10.3, in the forms that the emulator has calibrated.
//
// Tensor memory has 128 lanes of 512 words. An address is lane << 16 | column. Warp w reaches lanes
// 32 (w % 4) to 32 (w % 4) + 31. With kCtas = 2, the two CTAs of a cluster act as a pair: both allocate and free,
// and the first issues MMAs and commits for both.
#pragma once

#include <cute/arch/mma_sm100_desc.hpp>

#include "attn/sm90/barrier.cuh"

#include <cute/arch/cluster_sm90.hpp>

namespace attn::tcgen05 {

using Major = cute::UMMA::Major;

// By a whole warp. The address arrives in shared memory, and another CTA of this SM may then allocate.
template <int kColumns, int kCtas = 1>
__device__ void allocate(uint32_t& address) {
  const uint32_t destination = __cvta_generic_to_shared(&address);
  asm volatile("tcgen05.alloc.cta_group::%2.sync.aligned.shared::cta.b32 [%0], %1;" ::"r"(destination), "n"(kColumns),
               "n"(kCtas)
               : "memory");
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::%0.sync.aligned;" ::"n"(kCtas));
}

template <int kColumns, int kCtas = 1>
__device__ void free(uint32_t address) {
  asm volatile("tcgen05.dealloc.cta_group::%2.sync.aligned.b32 %0, %1;" ::"r"(address), "n"(kColumns), "n"(kCtas)
               : "memory");
}

// Barriers order accesses to tensor memory only together with these.
__device__ inline void before_barrier() { asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory"); }
__device__ inline void after_barrier() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }

// At a named barrier.
__device__ inline void sync(uint32_t number, uint32_t threads) {
  before_barrier();
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
  after_barrier();
}

// Of all threads of the CTA, or of the pair.
template <int kCtas>
__device__ void sync_cluster() {
  before_barrier();
  __syncthreads();
  if (kCtas > 1) cute::cluster_sync();
  after_barrier();
}

// A warp's one arrival at the barrier in the CTA that issues the MMAs.
template <int kCtas>
__device__ void report(Barrier& barrier) {
  before_barrier();
  __syncwarp();
  if (threadIdx.x % 32 == 0) kCtas == 1 ? barrier.arrive() : barrier.arrive_in(0);
  __syncwarp();
}

// The first lane that this warp reaches, as an address.
__device__ inline uint32_t own_lanes() { return threadIdx.x / 32 % 4 * 32 << 16; }

__device__ inline void wait(Barrier& barrier, uint32_t parity) {
  barrier.wait(parity);
  after_barrier();
}

__device__ inline void land_stores() { asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory"); }

// Arrives once this thread's stores have landed.
__device__ inline void publish(Barrier& barrier) {
  land_stores();
  before_barrier();
  barrier.arrive();
}

// Arrives once all MMAs that this thread has issued are complete.
template <int kCtas = 1>
__device__ void commit(Barrier& barrier) {
  const uint32_t address = __cvta_generic_to_shared(barrier.handle());
  if constexpr (kCtas == 1) {
    asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(address)
                 : "memory");
  } else {
    asm volatile(
        "tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%0], %1;" ::"r"(
            address),
        "h"(uint16_t{0b11})
        : "memory");
  }
}

// Of rows of 128 swizzled bytes. An MN-major operand continues `panel_bytes` on after every 64 of its M or N.
__device__ inline uint64_t descriptor(const void* start, uint32_t panel_bytes = 16) {
  constexpr uint64_t kEightRows = 1024 / 16, kVersion = 1, kSwizzle128 = 2;
  const uint32_t address = __cvta_generic_to_shared(start);
  return kSwizzle128 << 61 | kVersion << 46 | kEightRows << 32 | (panel_bytes / 16) << 16 | (address & 0x3ffff) / 16;
}

#define ATTN_MMA(form, operands, as_a, ...)                                                                           \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %4, 0; tcgen05.mma" form " [%0], " operands "; }" ::"r"(sum), as_a(a), \
               "l"(b), "r"(shape), "r"(int(accumulates))__VA_OPT__(, ) __VA_ARGS__                                    \
               : "memory")

// Two MMAs of 64 x kN / 2 x 16 at once, which fill the tensor core where one would fill half. Lanes 0-63 of `sum`
// get A times the first half of B, and lanes 64-127 the other half. In a pair each CTA has its own A, and half of B.
// `a` is a descriptor, or 8 columns of two 16-bit values each: then each half of the lanes multiplies its own.
template <class T, Major kMajorOfB, int kN = 128, int kCtas = 1, class A>
__device__ void mma_halves(uint32_t sum, A a, uint64_t b, bool accumulates) {
  const uint32_t shape = cute::UMMA::make_instr_desc<T, T, float, 64 * kCtas, kN, Major::K, kMajorOfB>().desc_;
  if constexpr (sizeof(A) == 4 && kCtas == 1) ATTN_MMA(".ws.cta_group::1.kind::f16", "[%1], %2, %3, p, 0", "r");
  if constexpr (sizeof(A) == 8 && kCtas == 1) ATTN_MMA(".ws.cta_group::1.kind::f16", "%1, %2, %3, p, 0", "l");
  if constexpr (sizeof(A) == 4 && kCtas == 2) ATTN_MMA(".cta_group::2.kind::f16", "[%1], %2, %3, p", "r");
  if constexpr (sizeof(A) == 8 && kCtas == 2) ATTN_MMA(".cta_group::2.kind::f16", "%1, %2, %3, p", "l");
}

// One MMA of 128 x kN x 16, with A and the sums as in `mma_halves` for twice that N. All lanes take the same B.
template <class T, Major kMajorOfB, int kN>
__device__ void mma_whole(uint32_t sum, uint32_t a, uint64_t b, bool accumulates) {
  const uint32_t shape = cute::UMMA::make_instr_desc<T, T, float, 128, kN, Major::K, kMajorOfB>().desc_;
  ATTN_MMA(".cta_group::1.kind::f16", "[%1], %2, %3, p", "r");
}

// Over 32 bytes of each row, both K-major. With kM = 64, the rows take the first 16 lanes of each warp.
template <class T, int kM, int kN>
__device__ void mma(uint32_t sum, uint64_t a, uint64_t b, bool accumulates) {
  const uint32_t shape = cute::UMMA::make_instr_desc<T, T, float, kM, kN, Major::K, Major::K>().desc_;
  if constexpr (sizeof(T) == 2) ATTN_MMA(".cta_group::1.kind::f16", "%1, %2, %3, p", "l");
  if constexpr (sizeof(T) == 1) ATTN_MMA(".cta_group::1.kind::f8f6f4", "%1, %2, %3, p", "l");
}

// Likewise for 128 rows of MXFP4, with the first or second `half` of the four scales in each row's word.
// Every warp's lanes hold all words: that of row r in lane r % 32 of column r / 32.
template <int kN>
__device__ void mma_mxfp4(uint32_t sum, uint64_t a, uint64_t b, uint32_t a_scales, uint32_t b_scales, int half,
                          bool accumulates) {
  using Code = cutlass::float_e2m1_t;
  using Scale = cutlass::float_ue8m0_t;
  auto described = cute::UMMA::make_instr_desc_block_scaled<Code, Code, float, Scale, 128, kN, Major::K, Major::K>();
  described.a_sf_id_ = described.b_sf_id_ = 2 * half;
  const uint32_t shape = described.desc_;
  ATTN_MMA(".cta_group::1.kind::mxf4.block_scale.scale_vec::2X", "%1, %2, %3, [%5], [%6], p", "l", "r"(a_scales),
           "r"(b_scales));
}

// Likewise for 128 rows of e4m3 in each CTA, with one `byte` of those words. In a pair each CTA has half of B, but all
// of B's scales.
template <int kN, int kCtas>
__device__ void mma_scaled(uint32_t sum, uint64_t a, uint64_t b, uint32_t a_scales, uint32_t b_scales, int byte,
                           bool accumulates) {
  using Code = cutlass::float_e4m3_t;
  using Scale = cutlass::float_ue8m0_t;
  auto described =
      cute::UMMA::make_instr_desc_block_scaled<Code, Code, float, Scale, 128 * kCtas, kN, Major::K, Major::K>();
  described.a_sf_id_ = described.b_sf_id_ = byte;
  const uint32_t shape = described.desc_;
  if constexpr (kCtas == 1) {
    ATTN_MMA(".cta_group::1.kind::mxf8f6f4.block_scale", "%1, %2, %3, [%5], [%6], p", "l", "r"(a_scales),
             "r"(b_scales));
  } else {
    ATTN_MMA(".cta_group::2.kind::mxf8f6f4.block_scale", "%1, %2, %3, [%5], [%6], p", "l", "r"(a_scales),
             "r"(b_scales));
  }
}

#undef ATTN_MMA

#define ATTN_FOUR(as, x, i) as(x[i]), as(x[i + 1]), as(x[i + 2]), as(x[i + 3])
#define ATTN_SIXTEEN(as, x, i) \
  ATTN_FOUR(as, x, i), ATTN_FOUR(as, x, i + 4), ATTN_FOUR(as, x, i + 8), ATTN_FOUR(as, x, i + 12)

// 32 columns of this thread's lane. With the wait in the same statement, no use can move before it.
__device__ inline void load(uint32_t address, float* x) {
  asm volatile(
      "tcgen05.ld.sync.aligned.32x32b.x32.b32 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13,"
      " %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30,"
      " %31}, [%32]; tcgen05.wait::ld.sync.aligned;"
      : ATTN_SIXTEEN("=f", x, 0), ATTN_SIXTEEN("=f", x, 16)
      : "r"(address)
      : "memory");
}

// 16 lanes, from a multiple of 16, by 2 kCount columns, in the layout of Hopper's accumulators (attn/sm90/wgmma.cuh).
template <int kCount>
__device__ void load_fragment(uint32_t address, float (&x)[kCount]) {
  static_assert(kCount % (kCount < 32 ? 8 : 32) == 0);
#pragma unroll
  for (int i = 0; kCount < 32 && i < kCount; i += 8) {
    asm volatile("tcgen05.ld.sync.aligned.16x256b.x2.b32 {%0, %1, %2, %3, %4, %5, %6, %7}, [%8];"
                 : ATTN_FOUR("=f", x, i), ATTN_FOUR("=f", x, i + 4)
                 : "r"(address + 2 * i)
                 : "memory");
  }
#pragma unroll
  for (int i = 0; i + 32 <= kCount; i += 32) {
    asm volatile(
        "tcgen05.ld.sync.aligned.16x256b.x8.b32 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13,"
        " %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, [%32];"
        : ATTN_SIXTEEN("=f", x, i), ATTN_SIXTEEN("=f", x, i + 16)
        : "r"(address + 2 * i)
        : "memory");
  }
  asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory");
#pragma unroll
  for (float& each : x) asm volatile("" : "+f"(each));
}

// 4 columns of this thread's lane.
__device__ inline void store(uint32_t address, uint4 x) {
  asm volatile("tcgen05.st.sync.aligned.32x32b.x4.b32 [%4], {%0, %1, %2, %3};" ::"r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w),
               "r"(address)
               : "memory");
}

// 16 columns.
__device__ inline void store(uint32_t address, const uint32_t* x) {
  asm volatile(
      "tcgen05.st.sync.aligned.32x32b.x16.b32 [%16], {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12,"
      " %13, %14, %15};" ::ATTN_SIXTEEN("r", x, 0),
      "r"(address)
      : "memory");
}

#undef ATTN_SIXTEEN
#undef ATTN_FOUR

}  // namespace attn::tcgen05
