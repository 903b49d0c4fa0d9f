// The parts of the fused kernel of root.cu: barriers across the grid, and the work before and after the stacked GEMM,
// which the consumer warps do.
#pragma once

#include <cooperative_groups.h>

#include "quantize/common/quantize.cuh"
#include "gemm.cuh"

namespace attn::v4 {

using StemTile = SmallTile<32>;
inline constexpr int kConsumerWarps = StemTile::kConsumerThreads / 32, kPhases = 4;

// All CTAs are resident, so a wait cannot last. If one does, the kernel faults.
struct Phases {
  uint32_t* counters;  // one for each phase

  // By all threads of the grid, for which it is also a barrier.
  __device__ void start() const {
    if (blockIdx.x == 0 && threadIdx.x < kPhases) counters[threadIdx.x] = 0;
    cooperative_groups::this_grid().sync();
  }

  // Any role may call these. Only the consumer warps have stores to announce.
  template <class Role>
  __device__ void arrive(const Role&, int phase) const {
    if (!Role::kIsConsumer) return;
    sync();
    if (threadIdx.x == 0) {
      cuda::ptx::fence_proxy_async(cuda::ptx::space_global);
      Counter(counters[phase]).fetch_add(1, cuda::memory_order_release);
    }
    __syncwarp();
  }

  template <class Role>
  __device__ void await(const Role&, int phase, CtaRange arriving) const {
    if (Role::kIsConsumer ? threadIdx.x == 0 : lane_id() == 0) {
      for (uint32_t polls = 0; Counter(counters[phase]).load(cuda::memory_order_acquire) < arriving.blocks; ++polls) {
        if (polls == 1u << 28) __trap();
        __nanosleep(100);
      }
    }
    Role::kIsConsumer ? sync() : __syncwarp();
    cuda::ptx::fence_proxy_async(cuda::ptx::space_global);
  }

 private:
  using Counter = cuda::atomic_ref<uint32_t, cuda::thread_scope_device>;

  __device__ static void sync() { asm volatile("bar.sync 1, %0;" ::"n"(StemTile::kConsumerThreads) : "memory"); }
};

// Each consumer warp of the range takes an item at a time. Few items go to as many CTAs as they can.
template <class Visit>
__device__ void for_each_item(CtaRange ctas, int items, Visit visit) {
  const int first = threadIdx.x / 32 * ctas.blocks + blockIdx.x - ctas.first;
#pragma unroll 1
  for (int item = uniform(first); item < items; item += kConsumerWarps * ctas.blocks) visit(item);
}

// From x to the normalised latent and key.
struct Stem {
  Gemm gemm;
  Quantizer x, latent;
  Transform key_transform;
  Array<Bf16> keys;

  // `codes`, `scales` and `stacked` are workspace.
  static Stem of(Tensor x, Tensor weight, Tensor weight_scales, Tensor q_gain, Tensor kv_gain, Tensor positions,
                 Tensor cos_sin, Tensor latent, Tensor latent_scales, Tensor keys, Tensor codes, Tensor scales,
                 Tensor stacked, float eps) {
    Stem stem{Gemm::of<StemTile>({codes, scales}, {weight, weight_scales}, stacked),
              Quantizer::of(Array<const Bf16>::of(x), codes, scales),
              Quantizer::of(Array<const Bf16>::of(stacked), latent, latent_scales),
              {data<float>(kv_gain), eps, rotation_of(positions, cos_sin)},
              Array<Bf16>::of(keys)};
    stem.latent.gain = data<float>(q_gain), stem.latent.eps = eps;
    return stem;
  }

  __device__ void quantize(CtaRange ctas) const {
    for_each_item(ctas, x.items, [&](int item) { x.store<true>(x.load(item)); });
  }

  // Each row has two items: its latent, and its key.
  __device__ void normalise(CtaRange ctas) const {
    for_each_item(ctas, 2 * gemm.rows, [&](int item) {
      const int row = item / 2;
      if (item % 2 == 0) return latent.store<false>(latent.load(row));
      Piece key = Piece::load(gemm.out.at(row) + latent.channels + lane_id() * kPiece);
      key_transform.apply<32>(key, key_transform.rotation.of(row));
      key.store(keys.at(row) + lane_id() * kPiece);
    });
  }
};

}  // namespace attn::v4
