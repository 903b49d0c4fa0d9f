// How the gather warpgroup fills the ring. Four neighbouring threads look after one row of a stage.
//
// Copies are asynchronous, and a stage is completed two stages later. An FP8 row lands in the very chunks
// that will hold it as bf16, each copied and then widened by the same thread, so it needs no other room.
#pragma once

#include "../common/fp8.cuh"
#include "memory.cuh"

namespace attn::mla {

// Unless `is_read`, writes zeros and does not touch the source.
template <int kBytes>
__device__ void copy_async(void* destination, const void* source, bool is_read) {
  const uint32_t address = cute::cast_smem_ptr_to_uint(destination), bytes = is_read ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(source), "r"(bytes) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(address), "l"(source), "n"(kBytes), "r"(bytes)
                 : "memory");
  }
}

// The thread's number in its warpgroup. It is read afresh each time, or else the compiler keeps every
// offset that derives from it in a register, of which this warpgroup has few.
__device__ inline uint32_t gather_thread() {
  uint32_t thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread % 128;
}

template <int kDim>
class StageWriter {
  static constexpr int kPanels = Memory<kDim>::kPanels, kLag = 2;
  static constexpr bool kIsV4 = kDim == 512;
  static constexpr int kRotaryOffset = kIsV4 ? 448 : 528;
  static constexpr uint32_t kIsPending = 16, kIsFp8 = 32;

 public:
  __device__ explicit StageWriter(Memory<kDim>& shared) : shared_(shared) {}

  // Waits until the next stage may be written, and returns its number.
  __device__ uint32_t claim() {
    shared_.free[next_.index()].wait(next_.parity() ^ 1);
    return next_.index();
  }

  // Here eight lanes copy a row, so that each instruction reads whole lines.
  __device__ void copy_bf16(const uint8_t* source, bool is_valid) {
    const uint32_t thread = gather_thread();
#pragma unroll
    for (int round = 0; round < 2; ++round) {
      const uint32_t of_warp = thread % 32 / 8 + 4 * round, chunk = thread % 8;
      const auto* words = reinterpret_cast<const uint4*>(
          __shfl_sync(kWholeWarp, reinterpret_cast<uint64_t>(source), 4 * of_warp));
      const bool is_read = __shfl_sync(kWholeWarp, is_valid, 4 * of_warp);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        copy_async<16>(shared_.stages[next_.index()][panel].chunk(thread / 32 * 8 + of_warp, chunk),
                       words + 8 * panel + chunk, is_read);
      }
    }
  }

  __device__ void copy_fp8(const uint8_t* source, const uint8_t* scales, bool is_valid) {
    auto& stage = shared_.stages[next_.index()];
    const uint32_t thread = gather_thread(), row = thread / 4, quarter = thread % 4;
#pragma unroll
    for (int panel = 0; panel < kPanels - 1; ++panel) {
      copy_async<16>(stage[panel].chunk(row, 2 * quarter), source + 64 * panel + 16 * quarter, is_valid);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t chunk = quarter + 4 * half;
      copy_async<16>(stage[kPanels - 1].chunk(row, chunk), source + kRotaryOffset + 16 * chunk, is_valid);
    }
    if (quarter == 0) copy_async<kIsV4 ? 8 : 16>(&shared_.scales[next_.index()][row], scales, is_valid);
  }

  // Ends the copies into the claimed stage.
  __device__ void commit(bool is_fp8) {
    shift(kIsPending | (is_fp8 ? kIsFp8 : 0) | next_.index());
    next_.advance();
  }

  // Completes every stage that is under way.
  __device__ void drain() {
#pragma unroll 1
    for (int i = 0; i < kLag; ++i) shift(0);
  }

 private:
  __device__ void shift(uint32_t newest) {
    asm volatile("cp.async.commit_group; cp.async.wait_group %0;" ::"n"(kLag) : "memory");
    const uint32_t oldest = pending_ & 255, stage = oldest % kIsPending;
    pending_ = pending_ >> 8 | newest << 8 * (kLag - 1);
    __syncwarp();
    if (oldest & kIsFp8) widen(stage);
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    shared_.filled[stage].arrive_if(oldest & kIsPending);
  }

  __device__ void widen(uint32_t stage) {
    const uint32_t thread = gather_thread(), row = thread / 4;
    const uint32_t* scales = reinterpret_cast<const uint32_t*>(&shared_.scales[stage][row]);
    const auto chunk = [&](int panel, int half) {
      return shared_.stages[stage][panel].chunk(row, 2 * (thread % 4) + half);
    };
    uint4 ahead = *chunk(0, 0);
#pragma unroll
    for (int panel = 0; panel < kPanels - 1; ++panel) {
      const uint4 codes = ahead;
      if (panel + 2 < kPanels) ahead = *chunk(panel + 1, 0);
      const float scale =
          kIsV4 ? scale_of(scales[panel / 4] >> panel % 4 * 8 & 255) : __uint_as_float(scales[panel / 2]);
      *chunk(panel, 0) = from_e4m3(codes.x, codes.y, scale);
      *chunk(panel, 1) = from_e4m3(codes.z, codes.w, scale);
    }
  }

  Memory<kDim>& shared_;
  Cursor<Memory<kDim>::kStages> next_;
  uint32_t pending_ = 0;  // a byte for each of the last kLag commits, the oldest lowest
};

}  // namespace attn::mla
