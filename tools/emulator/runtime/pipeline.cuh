// When products run. One thread issues them, and would be slow alone, so each waiting thread takes a lane.
#pragma once

#include "product.cuh"

namespace emulator {

// Polls that fail with no progress in the CTA. They are counted, not timed, since other processes may hold the GPU.
inline constexpr uint32_t kPollsOfDeadlock = 1 << 20, kPollsOfRest = 256;

__device__ inline void note_progress() { live(state().control.idle_polls) = 0; }

// What a thread does while it waits.
static __device__ __noinline__ void help() {
  Control& control = state().control;
  const uint32_t together = __activemask();
  const int lane = live(control.lanes_left) > 0 ? atomicSub(&control.lanes_left, 1) - 1 : -1;
  if (lane >= 0) {
    __threadfence_block();
    const Queue& queue = state().queues[live(control.running_queue)];
    for (uint32_t i = 0; i < queue.count; ++i) multiply(queue.products[i], lane);
    __threadfence_block();
    atomicAdd(&control.lanes_done, 1);
    note_progress();
  } else {
    if (thread_id() % 32 == __ffs(together) - 1) {
      require(atomicAdd(&control.idle_polls, 1) < kPollsOfDeadlock,
              "deadlock: the CTA waits for what nobody will signal");
    }
    __nanosleep(200);
  }
  __syncwarp(together);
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
  while (atomicCAS(&control.is_running, 0, 1)) help();
  live(control.running_queue) = thread_id() / 32, live(control.lanes_done) = 0;
  __threadfence_block();
  atomicExch(&control.lanes_left, kLanes);
  // This thread takes a lane only once the others have had their chance, since it would work alone in its warp.
  __nanosleep(4000);
  while (live(control.lanes_done) < kLanes) help();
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

__device__ inline void commit(uint32_t barrier) {
  if (own_queue().thread == thread_id()) run_queue();
  asm volatile("fence.proxy.async.shared::cta; mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

}  // namespace emulator
