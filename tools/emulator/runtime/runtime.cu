// The functions that forms.py calls from a rewritten kernel.
#include "copies.cuh"
#include "pipeline.cuh"

using namespace emulator;

extern "C" {

__device__ void emulator_enter() {
  State& s = state();
  if (thread_id() == 0) {
    while (atomicCAS(&s.is_taken, 0, 1)) __nanosleep(1000);
    __threadfence();
    s.control = {};
    for (Queue& queue : s.queues) queue.count = 0;
    __threadfence();
  }
  __barrier_sync(0);
  for (auto& words : s.in_flight) words[thread_id()] = 0;
  s.awaited[thread_id()] = s.waits_ended[thread_id()] = 0;
  for (uint32_t i = thread_id() % 32; i < kLogged; i += 32) s.ended_waits[thread_id() / 32][i] = 0;
  __barrier_sync(0);
}

__device__ void emulator_leave() {
  Control& control = state().control;
  __threadfence();
  if (atomicAdd(&control.exited, 1) + 1 < threads()) return;
  require(live(control.allocated) == 0, "tensor memory is not freed");
  require(live(control.copies_waiting) == 0, "a TMA load is never awaited");
  __threadfence();
  atomicExch(&state().is_taken, 0);
}

__device__ void emulator_allocate(uint32_t destination, uint32_t count, uint32_t ctas) {
  require(__clusterSizeInBlocks() == ctas, "the cluster must be the cta_group");
  allocate(destination, count);
}

__device__ void emulator_free(uint32_t address, uint32_t count) { emulator::free(address, count); }

__device__ void emulator_relinquish() {
  __syncwarp();
  live(state().control.has_relinquished) = 1;
}

__device__ uint32_t* emulator_cells(uint32_t address, uint32_t count, uint32_t is_delayed_store) {
  return cells(address, count, is_delayed_store);
}

__device__ uint32_t* emulator_fragment(uint32_t address, uint32_t count) { return fragment(address, count); }

__device__ void emulator_land_stores(uint32_t is_delayed) {
  if (is_delayed) linger();
  land_stores();
}

__device__ void emulator_multiply(uint64_t a, uint64_t b, uint32_t sums, uint32_t shape, uint32_t a_scales,
                                  uint32_t b_scales, uint32_t kind, uint32_t is_ws, uint32_t is_pair,
                                  uint32_t a_in_tensor_memory, uint32_t accumulates, uint32_t is_delayed) {
  constexpr uint32_t kAddress = 0x3fffffff;  // CuTe leaves the number of a scale's byte in the highest bits
  issue({a, b, sums, shape, a_scales & kAddress, b_scales & kAddress, Kind(kind), bool(is_ws), bool(is_pair), bool(a_in_tensor_memory),
         bool(accumulates)},
        is_delayed);
}

__device__ void emulator_require_every_lane(uint32_t mask) { require(!mask, "disabling output lanes is not emulated"); }

__device__ void emulator_commit(uint32_t barrier, uint32_t ranks) { commit(barrier, ranks); }

__device__ void emulator_sleep() { note_sleep(); }

__device__ void emulator_copy(uint64_t source, uint32_t destination, uint32_t barrier, uint32_t rank, uint32_t n0,
                              uint32_t n1, uint32_t n2, uint32_t n3, uint32_t n4) {
  hold_back({source, destination, barrier, rank, {n0, n1, n2, n3, n4}});
}

// After each test of an mbarrier.
__device__ uint32_t emulator_polled(uint32_t barrier, uint32_t parity, uint32_t has_passed) {
  const uint32_t together = __activemask();
  has_passed = has_ended(barrier, parity, has_passed);
  live(state().awaited[thread_id()]) = has_passed ? 0 : barrier;
  if (!has_passed) start_copies(barrier);
  rejoin(together);
  has_passed ? note_progress() : help();
  rejoin(together);
  return has_passed;
}

// Around a named barrier, which a thread enters only once it is sure to open. A count of 0 means the whole CTA.
__device__ void emulator_before_barrier(uint32_t id, uint32_t count) {
  Control& control = state().control;
  atomicAdd(control.at_barrier + id, 1);
  live(state().awaited[thread_id()]) = id + 1;
  while (live(control.at_barrier[id]) < (count ? count : threads() - live(control.exited))) help();
  live(state().awaited[thread_id()]) = 0;
  note_progress();
}

__device__ void emulator_after_barrier(uint32_t id) { atomicSub(state().control.at_barrier + id, 1); }

}  // extern "C"
