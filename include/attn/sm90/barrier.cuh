// A shared-memory barrier that counts arrivals and TMA bytes (9.0 and later).
//
// Conditions and loops stay inside the PTX. As C++ branches they make the compiler treat the warp as
// divergent, which costs the code around them its uniform registers.
#pragma once

#include <cstdint>

namespace attn {

class Barrier {
 public:
  __device__ void init(uint32_t arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ void arrive(uint32_t arrivals = 1) { arrive_if(true, arrivals); }

  __device__ void arrive_if(bool condition, uint32_t arrivals = 1) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0], %1; }" ::"r"(address()),
        "r"(arrivals), "r"(int(condition))
        : "memory");
  }

  // At this barrier's twin in another CTA of the cluster.
  __device__ void arrive_in(uint32_t rank) {
    asm volatile(
        "{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
        "  mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(address()),
        "r"(rank)
        : "memory");
  }

  // Arrives once this thread's earlier cp.async copies have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  __device__ void arrive_expecting(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  // Returns once the phase of this parity has completed. Parity 1 passes on a fresh barrier.
  __device__ void wait(uint32_t parity) {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }" ::"r"(
                     address()),
                 "r"(parity)
                 : "memory");
  }

  // For a caller that has asked `test` earlier, to hide its latency.
  __device__ void wait_unless(bool has_completed, uint32_t parity) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p bra done;"
        "  again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; done: }" ::"r"(address()),
        "r"(parity), "r"(int(has_completed))
        : "memory");
  }

  __device__ bool test(uint32_t parity) {
    int done;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(address()), "r"(parity)
                 : "memory");
    return done;
  }

  __device__ uint64_t* handle() { return &state_; }

 private:
  __device__ uint32_t address() const { return __cvta_generic_to_shared(&state_); }

  uint64_t state_;
};

}  // namespace attn
