// When products run. One thread issues them, and would be slow alone, so each waiting thread takes a lane.
#pragma once

#include "product.cuh"

namespace emulator {

// Polls that fail with no progress in the CTA. They are counted, not timed, since other processes may hold the GPU.
inline constexpr uint32_t kPollsOfDeadlock = 1 << 20, kPollsOfRest = 256;

__device__ inline void note_progress() {
  live(state(0).control.idle_polls) = 0;
  if (is_in_pair()) live(state(1).control.idle_polls) = 0;
}

// A thread that sleeps is waiting for another CTA or kernel, which may take long.
__device__ inline void note_sleep() {
  for (uint32_t rank = 0; rank <= is_in_pair(); ++rank) atomicMin(&state(rank).control.idle_polls, kPollsOfRest);
}

// ptxas counts on a warp staying together across our calls. Only a whole one is held: over a part, __syncwarp has left
// lanes stranded.
__device__ inline void rejoin(uint32_t together) {
  if (together == ~0u) __syncwarp();
}

// What a thread does while it waits.
static __device__ __noinline__ void help() {
  Control& control = state().control;
  const uint32_t together = __activemask();
  const int lane = live(control.lanes_left) > 0 ? atomicSub(&control.lanes_left, 1) - 1 : -1;
  if (lane >= 0) {
    __threadfence_block();
    const Queue& queue = state().queues[live(control.running_queue)];
    for (uint32_t i = 0; i < queue.count; ++i) multiply(queue.products[i], lane / kLanes, lane % kLanes);
    __threadfence();
    atomicAdd(&control.lanes_done, 1);
    note_progress();
  } else {
    if (thread_id() % 32 == __ffs(together) - 1) {
      require(atomicAdd(&control.idle_polls, 1) < kPollsOfDeadlock,
              "deadlock: the CTA waits for what nobody will signal");
    }
    __nanosleep(200);
  }
  rejoin(together);
}

// Real warps poll as one. Ours can split for good at a guarded instruction, and a lane that falls behind would miss a
// phase. So a lane's nth wait also ends if another lane's nth was the same and has ended.
__device__ inline bool has_ended(uint32_t barrier, uint32_t parity, bool has_passed) {
  uint32_t& count = state().waits_ended[thread_id()];
  volatile uint32_t& logged = state().ended_waits[thread_id() / 32][count % kLogged];
  const uint32_t wait = (count / kLogged + 1) << 18 | barrier | parity % 2;
  if (has_passed) logged = wait;
  if (!has_passed && logged != wait) return false;
  __threadfence_block();
  ++count;
  return true;
}

// Lets the other threads go as far as they can, which is too far if one lacks a wait.
__device__ inline void linger() {
  Control& control = state().control;
  while (live(control.idle_polls) < kPollsOfRest || live(control.is_running)) help();
}

__device__ inline Queue& own_queue() { return state().queues[thread_id() / 32]; }

__device__ inline void run_queue() {
  Control& control = state().control;
  if (own_queue().count == 0) return;
  const uint32_t lanes = kLanes << own_queue().products[0].is_pair;
  while (atomicCAS(&control.is_running, 0, 1)) help();
  live(control.running_queue) = thread_id() / 32, live(control.lanes_done) = 0;
  __threadfence_block();
  atomicExch(&control.lanes_left, lanes);
  // This thread takes a lane only once the others have had their chance, since it would work alone in its warp.
  __nanosleep(4000);
  while (live(control.lanes_done) < lanes) help();
  __threadfence_block();
  live(own_queue().count) = 0;
  atomicExch(&control.is_running, 0);
}

__device__ inline void issue(const Product& product, bool is_delayed) {
  note_progress();
  check(product);
  Queue& queue = own_queue();
  if (queue.count == kQueued || queue.thread != thread_id()) run_queue();
  queue.products[queue.count++] = product, queue.thread = thread_id();
  if (!is_delayed) run_queue();
}

// `ranks` has a bit for each CTA whose barrier is meant.
__device__ inline void commit(uint32_t barrier, uint32_t ranks) {
  require(ranks && ranks >> 1 >> is_in_pair() == 0, "a commit names a CTA outside the cluster");
  if (own_queue().thread == thread_id()) run_queue();
  asm volatile("fence.proxy.async;" ::: "memory");
  if (!is_in_pair()) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
    return;
  }
  for (; ranks; ranks &= ranks - 1) {
    const uint32_t address = shared_address(barrier, __ffs(ranks) - 1);
    asm volatile("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];" ::"r"(address) : "memory");
  }
}

}  // namespace emulator
