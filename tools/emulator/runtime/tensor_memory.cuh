// Allocation, loads and stores. All are called by whole warps.
#pragma once

#include "state.cuh"

namespace emulator {

inline constexpr uint32_t kUnwritten = 0x7fff7fff;  // NaN as fp32, and twice as bf16 or fp16

__device__ inline uint32_t units(uint32_t column, uint32_t count) {
  return (2u << (column + count - 1) / kUnit) - (1u << column / kUnit);
}

__device__ inline void require_allocated(uint32_t column, uint32_t count, State& s = state()) {
  require(column + count <= kColumns && !(units(column, count) & ~live(s.control.allocated)),
          "tensor memory is used where it is not allocated");
}

// Odd clusters allocate from the top, so that a kernel which assumes column 0 fails.
__device__ inline uint32_t reserve(uint32_t count) {
  Control& control = state().control;
  require(count >= kUnit && count <= kColumns && __popc(count) == 1,
          "an allocation takes 32, 64, 128, 256 or 512 columns");
  require(!live(control.has_relinquished), "tensor memory is allocated after the permit was relinquished");
  for (uint32_t offset = 0;; offset += count) {
    require(offset < kColumns, "deadlock: the CTA allocates more than 512 columns");
    const uint32_t column = (block_id() >> is_in_pair()) % 2 ? kColumns - count - offset : offset;
    const uint32_t wanted = units(column, count), before = live(control.allocated);
    if (before & wanted || atomicCAS(&control.allocated, before, before | wanted) != before) continue;
    live(control.allocations[column / kUnit]) = count;
    return column;
  }
}

__device__ inline void allocate(uint32_t destination, uint32_t count) {
  const uint32_t lane = thread_id() % 32, column = __shfl_sync(~0u, lane == 0 ? reserve(count) : 0, 0);
  uint32_t* cells = state().cells[column];
  for (uint32_t i = lane; i < count * kLanes; i += 32) cells[i] = kUnwritten;
  if (lane == 0) *static_cast<volatile uint32_t*>(__cvta_shared_to_generic(shared_address(destination))) = column;
  __threadfence();
  __syncwarp();
}

__device__ inline void free(uint32_t address, uint32_t count) {
  Control& control = state().control;
  __syncwarp();
  require(live(state().queues[thread_id() % 32].count) == 0 && live(state(0).queues[thread_id() % 32].count) == 0,
          "tensor memory is freed before all products are complete");
  if (thread_id() % 32 == 0) {
    require(address < kColumns && address % kUnit == 0 && atomicExch(control.allocations + address / kUnit, 0) == count,
            "what is freed is not one allocation");
    atomicAnd(&control.allocated, ~units(address, count));
  }
  __syncwarp();
}

__device__ inline void require_own(uint32_t address, uint32_t lanes, uint32_t columns) {
  require(address == __shfl_sync(~0u, address, 0), "the threads of a warp give different addresses in tensor memory");
  require((address >> 16) / 32 == thread_id() % kLanes / 32 && (address >> 16) % lanes == 0,
          "tensor memory is used outside the warp's lanes");
  require_allocated(address & 0xffff, columns);
}

// This thread's first cell in a load of the shape 16x256b, whose layout is that of Hopper's accumulators.
__device__ inline uint32_t* fragment(uint32_t address, uint32_t count) {
  require_own(address, 16, 2 * count);
  return &state().cells[(address & 0xffff) + thread_id() % 4 * 2][(address >> 16) + thread_id() % 32 / 4];
}

// Likewise in a load or store of the shape 32x32b. The others follow every kLanes words.
__device__ inline uint32_t* cells(uint32_t address, uint32_t count, bool is_delayed_store) {
  const uint32_t lane = thread_id() % kLanes, column = address & 0xffff;
  require_own(address, 32, count);
  if (!is_delayed_store) return &state().cells[column][lane];
  for (uint32_t word = column / 32; word * 32 < column + count; ++word) {
    const uint32_t first = max(column, word * 32), last = min(column + count, word * 32 + 32);
    state().in_flight[word][thread_id()] |= ~0u >> (32 - (last - first)) << first % 32;
  }
  return &state().stored[column][lane];
}

__device__ inline void land_stores() {
  State& s = state();
  const uint32_t lane = thread_id() % kLanes;
  for (uint32_t word = 0; word < kColumns / 32; ++word) {
    for (uint32_t bits = s.in_flight[word][thread_id()]; bits; bits &= bits - 1) {
      const uint32_t column = 32 * word + __ffs(bits) - 1;
      s.cells[column][lane] = s.stored[column][lane];
    }
    s.in_flight[word][thread_id()] = 0;
  }
  __threadfence();
  __syncwarp();
}

}  // namespace emulator
