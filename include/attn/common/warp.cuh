// Small warp-level and scalar helpers that every architecture has.
#pragma once

#include <cutlass/numeric_types.h>

#include <cstdint>
#include <type_traits>

namespace attn {

inline constexpr uint32_t kWholeWarp = 0xffffffffu;

__device__ inline int lane_id() { return threadIdx.x % 32; }

// Whatever derives from it is computed where it is used. From threadIdx it would be kept in registers.
__device__ inline uint32_t fresh_thread() {
  uint32_t thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

// Tells the compiler that all lanes hold the same value, so that it can live in a uniform register.
template <class T>
__device__ T uniform(T value) {
  return __shfl_sync(kWholeWarp, value, 0);
}

// For a condition that is the same in all lanes. The compiler then knows that the warp stays together.
__device__ inline bool all_agree(bool condition) { return __all_sync(kWholeWarp, condition); }

// The sum over this lane and the lower ones.
template <class T>
__device__ T inclusive_sum(T x) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const T below = __shfl_up_sync(kWholeWarp, x, distance);
    if (lane_id() >= distance) x += below;
  }
  return x;
}

// Four neighbouring lanes, a quad, share one row of a tensor-core accumulator.
__device__ inline float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 1));
  return fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 2));
}

__device__ inline float quad_sum(float x) {
  x += __shfl_xor_sync(kWholeWarp, x, 1);
  return x + __shfl_xor_sync(kWholeWarp, x, 2);
}

// Word j of the quad's lane i becomes word i of its lane j.
__device__ inline void quad_transpose(uint32_t (&words)[4]) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool upper = lane_id() & distance;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & distance) continue;
      const int high = low | distance;
      const uint32_t received = __shfl_xor_sync(kWholeWarp, upper ? words[low] : words[high], distance);
      words[low] = upper ? received : words[low];
      words[high] = upper ? words[high] : received;
    }
  }
}

__device__ inline float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Rounds two floats to one word of T, `first` in the low half.
template <class T>
__device__ uint32_t pack(float first, float second) {
  uint32_t word;
  if constexpr (std::is_same_v<T, cutlass::bfloat16_t>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  } else {
    static_assert(std::is_same_v<T, cutlass::half_t>);
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  }
  return word;
}

template <class T>
__device__ float2 unpack(uint32_t word) {
  if constexpr (std::is_same_v<T, cutlass::bfloat16_t>) {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000u)};
  } else {
    return __half22float2(reinterpret_cast<const __half2&>(word));
  }
}

}  // namespace attn
