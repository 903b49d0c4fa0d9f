// What the emulator keeps for each CTA, in global memory, and how it reports a fault.
#pragma once

#include <cassert>
#include <cstdint>
#include <cstdio>

namespace emulator {

inline constexpr uint32_t kLanes = 128, kColumns = 512, kUnit = 32, kMostThreads = 1024;
inline constexpr uint32_t kSlots = 272;  // at least the CTAs that wait for each other
inline constexpr uint32_t kQueued = 64, kCopies = 1024, kBuckets = 1024, kLogged = 512;

enum class Kind : uint8_t { kF16, kF8, kMxf4, kMxf8 };

__device__ constexpr bool is_scaled(Kind kind) { return kind == Kind::kMxf4 || kind == Kind::kMxf8; }

struct Product {
  uint64_t a, b;  // descriptors; `a` may be an address in tensor memory
  uint32_t sums, shape, a_scales, b_scales;
  Kind kind;
  bool is_ws, is_pair, a_in_tensor_memory, accumulates;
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
  uint32_t buckets[kBuckets];      // the last copy, by its barrier
  uint32_t awaited[kMostThreads];  // an mbarrier's address, or a named barrier's number plus 1
  uint32_t waits_ended[kMostThreads], ended_waits[kMostThreads / 32][kLogged];
  Control control;
  uint32_t is_taken;
};

static __device__ State states[kSlots];
static __device__ uint32_t has_failed;

__device__ inline uint32_t thread_id() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }
__device__ inline uint32_t threads() { return blockDim.x * blockDim.y * blockDim.z; }
__device__ inline uint32_t block_id() { return blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z); }
__device__ inline State& state() { return states[block_id() % kSlots]; }

// A cluster is one CTA or a pair.
__device__ inline bool is_in_pair() { return __clusterSizeInBlocks() == 2; }
__device__ inline uint32_t own_rank() { return is_in_pair() ? block_id() % 2 : 0; }
__device__ inline State& state(uint32_t rank) { return states[(block_id() - own_rank() + rank) % kSlots]; }

// In a cluster, the address of a place in shared memory includes its CTA.
__device__ inline uint32_t shared_address(uint32_t offset, uint32_t rank = own_rank()) {
  if (is_in_pair()) asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(offset) : "r"(rank));
  return offset;
}

template <class T>
__device__ volatile T& live(T& x) {
  return x;
}

__device__ inline void print_waits() {
  const auto& awaited = state().awaited;
  for (uint32_t first = 0, last = 0; first < threads(); first = ++last) {
    const uint32_t what = live(awaited[first]);
    while (last + 1 < threads() && live(awaited[last + 1]) == what) ++last;
    if (what > 16) printf("threads %u-%u wait for the mbarrier at %u\n", first, last, what);
    if (what && what <= 16) printf("threads %u-%u wait at barrier %u\n", first, last, what - 1);
  }
}

// The first fault is printed with its block and thread, and ends the CUDA context.
static __device__ __noinline__ void fail(const char* message) {
  if (!atomicExch(&has_failed, 1)) print_waits(), __assert_fail(message, "emulator", 0, "tcgen05");
  while (live(has_failed)) __nanosleep(1000);
}

__device__ inline void require(bool condition, const char* message) {
  if (!condition) fail(message);
}

}  // namespace emulator
