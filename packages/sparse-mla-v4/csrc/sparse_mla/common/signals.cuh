// Flags shared with kernels on other streams. Each function is called by one thread.
#pragma once

#include <cuda/atomic>
#include <cuda/ptx>

#include "params.cuh"

namespace attn::mla {

using Flag = cuda::atomic_ref<int, cuda::thread_scope_device>;

__device__ inline bool has_failed(const Signals& signals) {
  return signals.status && Flag(*signals.status).load(cuda::memory_order_relaxed);
}

__device__ inline bool is_ready(const Signals& signals, int row) {
  return Flag(const_cast<int&>(signals.q_ready[signals.rows_per_flag.div(row)])).load(cuda::memory_order_acquire);
}

// Whether the query became ready. If not, the status says which flag was late, and later waits end at once.
__device__ inline bool await_query(const Signals& signals, int row) {
  const uint64_t start = cuda::ptx::get_sreg_globaltimer();
  while (!is_ready(signals, row)) {
    if (has_failed(signals)) return false;
    if (cuda::ptx::get_sreg_globaltimer() - start > signals.timeout_ns) {
      atomicCAS(signals.status, 0, signals.rows_per_flag.div(row) + 1);
      return false;
    }
    __nanosleep(200);
  }
  return true;
}

// The stores of all threads that this one has synchronised with become visible before the flags do.
__device__ inline void announce(const Params& p, const Item& item) {
  if (has_failed(p.signals)) return;
  int* flags = p.signals.o_ready + 2 * int64_t{item.row};
  Flag(flags[item.first_head / kGroupHeads]).store(1, cuda::memory_order_release);
  if (p.results.heads <= kGroupHeads) Flag(flags[1]).store(1, cuda::memory_order_release);
}

}  // namespace attn::mla
