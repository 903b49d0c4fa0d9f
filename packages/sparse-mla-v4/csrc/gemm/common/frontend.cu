// From x to raw queries in one launch: quantise, the stacked GEMM, both norms, and the GEMM with wq_b.
#include "phases.cuh"

namespace attn::v4 {
namespace {

enum Phase { kStacked, kNormalised };

struct Params {
  Stem stem;
  Gemm queries;
  Phases phases;
};

using QueryTile = SmallTile<64>;

__global__ void __launch_bounds__(QueryTile::kThreads, 1) v4_frontend(const __grid_constant__ Params p) {
  // The store warp has nothing to store, and brings each weight into L2 while its GEMM waits for x.
  const auto quantize = [&](auto& shared) {
    if (const uint32_t warp = uniform(threadIdx.x / 32); warp < kConsumerWarps) {
      p.stem.quantize({});
      shared.started.arrive_if(threadIdx.x == 0);
    } else if (warp == QueryTile::kThreads / 32 - 1) {
      prefetch_weight<StemTile, 28>(p.stem.gemm, [&] { return shared.started.test(0); });
    }
    p.phases.start();
  };
  specialize_warps<QueryTile>(quantize, [&]<class Role>(Role& role) {
    role.template run<StemTile, Scaling::kByBlock>(p.stem.gemm, {});
    p.phases.arrive(role, kStacked);
    if (Role::kIsConsumer || Role::kIsStore) p.phases.await(role, kStacked);
    if (Role::kIsStore) return prefetch_weight<QueryTile>(p.queries, [] { return false; });
    if (Role::kIsConsumer) p.stem.normalise({});
    p.phases.arrive(role, kNormalised), p.phases.await(role, kNormalised);
    role.template run<QueryTile, Scaling::kByBlock>(p.queries, {});
  });
}

// Returns whether it could be launched.
bool frontend(Tensor x, Tensor weight, Tensor weight_scales, Tensor q_gain, Tensor kv_gain, Tensor positions,
              Tensor cos_sin, Tensor latent, Tensor latent_scales, Tensor keys, Tensor codes, Tensor scales,
              Tensor stacked, Tensor counters, double eps, int sms, Tensor wq_b, Tensor wq_b_scales, Tensor q) {
  const Target target(x);
  const Params params{Stem::of(x, weight, weight_scales, q_gain, kv_gain, positions, cos_sin, latent, latent_scales,
                               keys, codes, scales, stacked, eps),
                      Gemm::of<QueryTile>({latent, latent_scales}, {wq_b, wq_b_scales}, q),
                      {data<uint32_t>(counters)}};
  return launch<v4_frontend, QueryTile::kThreads, sizeof(GemmMemory<QueryTile>), Start::kTogether>(target, sms, params);
}

}  // namespace
}  // namespace attn::v4

TVM_FFI_DLL_EXPORT_TYPED_FUNC(frontend, attn::v4::frontend);
