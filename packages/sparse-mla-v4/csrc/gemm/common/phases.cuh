// What the two fused kernels share: barriers across the grid, and the work between their GEMMs.
// That work is done by the consumer warps.
#pragma once

#include "quantize/common/quantize.cuh"
#include "gemm.cuh"

namespace attn::v4 {

inline constexpr int kConsumerWarps = LargeTile::kConsumerThreads / 32, kPhases = 4;

// All CTAs are resident, so a wait cannot last. If one does, the kernel faults.
struct Phases {
  uint32_t* counters;  // one for each phase, at first 0

  // Every role calls both. A CTA arrives twice: for the consumer warps' stores, and for the staged ones.
  template <class Role>
  __device__ void arrive(const Role&, int phase) const {
    if (Role::kIsConsumer) sync();
    if (Role::kIsConsumer ? threadIdx.x == 0 : Role::kIsStore && lane_id() == 0) {
      cuda::ptx::fence_proxy_async(cuda::ptx::space_global);
      Counter(counters[phase]).fetch_add(1, cuda::memory_order_release);
    }
    __syncwarp();
  }

  template <class Role>
  __device__ void await(const Role&, int phase, CtaRange arriving = {}) const {
    if (Role::kIsStore) return;
    if (Role::kIsConsumer ? threadIdx.x == 0 : lane_id() == 0) {
      for (uint32_t polls = 0; Counter(counters[phase]).load(cuda::memory_order_acquire) < 2 * arriving.blocks;
           ++polls) {
        if (polls == 1u << 28) fault();
        __nanosleep(100);
      }
    }
    Role::kIsConsumer ? sync() : __syncwarp();
    cuda::ptx::fence_proxy_async(cuda::ptx::space_global);
  }

 private:
  using Counter = cuda::atomic_ref<uint32_t, cuda::thread_scope_device>;

  // Not a trap: for SM100, ptxas denies the raised register count to all code that can reach one.
  __device__ static void fault() { asm volatile("st.global.u32 [%0], 0;" ::"l"(uint64_t{0}) : "memory"); }

  __device__ static void sync() { asm volatile("bar.sync 1, %0;" ::"n"(LargeTile::kConsumerThreads) : "memory"); }
};

__device__ inline int consumer_warp(CtaRange ctas = {}) {
  return (blockIdx.x - ctas.first) * kConsumerWarps + threadIdx.x / 32;
}

// A CTA has few consumer warps, so each loads its next item before it works on one.
template <class Load, class Store>
__device__ void for_each_item(CtaRange ctas, int items, Load load, Store store) {
  const int warps = ctas.blocks * kConsumerWarps;
  auto next = load(min(consumer_warp(ctas), items - 1));
#pragma unroll 1
  for (int item = consumer_warp(ctas); item < items; item += warps) {
    const auto loaded = next;
    next = load(min(item + warps, items - 1));
    store(loaded);
  }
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
    Stem stem{Gemm::of<LargeTile>({codes, scales}, {weight, weight_scales}, stacked),
              Quantizer::of(Array<const Bf16>::of(x), codes, scales),
              Quantizer::of(Array<const Bf16>::of(stacked), latent, latent_scales),
              {data<float>(kv_gain), eps, rotation_of(positions, cos_sin)},
              Array<Bf16>::of(keys)};
    stem.latent.gain = data<float>(q_gain), stem.latent.eps = eps;
    return stem;
  }

  __device__ void quantize(CtaRange ctas) const {
    for_each_item(
        ctas, x.items, [&](int item) { return x.load(item); }, [&](const auto& loaded) { x.store<true>(loaded); });
  }

  __device__ void normalise() const {
    struct Row {
      Quantizer::Loaded latent;
      uint4 key[2];
      int64_t position;
    };
    const auto load = [&](int row) {
      const uint4* key = reinterpret_cast<const uint4*>(gemm.out.at(row) + latent.channels) + 2 * lane_id();
      return Row{latent.load(row), {key[0], key[1]}, key_transform.rotation.positions[row]};
    };
    for_each_item({}, gemm.rows, load, [&](const Row& row) {
      Piece key = Piece::of(row.key[0], row.key[1]);
      key_transform.apply<32>(key, key_transform.rotation.at(row.position));
      key.store(keys.at(row.latent.row) + lane_id() * kPiece);
      latent.store<false>(row.latent);
    });
  }
};

template <auto kKernel, class Params>
void launch_fused(const Target& target, int blocks, const Params& params) {
  check(cudaMemsetAsync(params.phases.counters, 0, kPhases * sizeof(uint32_t), target.stream), "clearing the counters");
  launch<kKernel, LargeTile::kThreads, sizeof(GemmMemory<LargeTile>), Start::kTogether>(target, blocks, params);
}

}  // namespace attn::v4
