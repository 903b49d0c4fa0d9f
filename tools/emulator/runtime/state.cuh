// What the emulator keeps for each CTA, in global memory, and how it reports a fault.
#pragma once

#include <cassert>
#include <cstdint>

namespace emulator {

inline constexpr uint32_t kLanes = 128, kColumns = 512, kUnit = 32, kMostThreads = 1024;
inline constexpr uint32_t kSlots = 272;  // at least the CTAs that wait for each other
inline constexpr uint32_t kQueued = 64, kCopies = 1024, kBuckets = 1024;

struct Product {
  uint64_t a, b;  // descriptors; `a` may be an address in tensor memory
  uint32_t sums, shape;
  bool is_ws, a_in_tensor_memory, accumulates;
};

// The products of one warp that have not run yet.
struct Queue {
  Product products[kQueued];
  uint32_t count, thread;
};

// A TMA load that has not started yet.
struct Copy {
  uint64_t source;
  uint32_t destination, barrier, rank;
  uint32_t numbers[5];  // coordinates, or with rank 0 the bytes
  uint32_t next;        // in its bucket, counted from 1
};

// Set to zero when a CTA starts.
struct Control {
  uint32_t exited, idle_polls;
  uint32_t at_barrier[16];
  uint32_t allocated;                      // a bit for each unit of columns
  uint32_t allocations[kColumns / kUnit];  // the columns of the one that starts there
  uint32_t has_relinquished;
  uint32_t is_running, running_queue, lanes_done;
  int lanes_left;
  uint32_t copies_made, copies_waiting;
};

struct State {
  uint32_t cells[kColumns][kLanes];
  uint32_t stored[kColumns][kLanes];                // by stores that have not landed
  uint32_t in_flight[kColumns / 32][kMostThreads];  // a bit for each column of those
  Queue queues[kMostThreads / 32];
  Copy copies[kCopies];
  uint32_t buckets[kBuckets];  // the last copy, by its barrier
  Control control;
  uint32_t is_taken;
};

static __device__ State states[kSlots];
static __device__ uint32_t has_failed;

__device__ inline uint32_t thread_id() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }
__device__ inline uint32_t threads() { return blockDim.x * blockDim.y * blockDim.z; }
__device__ inline uint32_t block_id() { return blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z); }
__device__ inline State& state() { return states[block_id() % kSlots]; }

template <class T>
__device__ volatile T& live(T& x) {
  return x;
}

// The first fault is printed with its block and thread, and ends the CUDA context.
static __device__ __noinline__ void fail(const char* message) {
  if (!atomicExch(&has_failed, 1)) __assert_fail(message, "emulator", 0, "tcgen05");
  while (live(has_failed)) __nanosleep(1000);
}

__device__ inline void require(bool condition, const char* message) {
  if (!condition) fail(message);
}

}  // namespace emulator
