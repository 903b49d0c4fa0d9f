// From x to raw queries in one launch: quantise, the stacked GEMM, both norms, and the GEMM with wq_b.
#include "phases.cuh"

namespace attn::v4 {
namespace {

struct Params {
  Stem stem;
  Gemm queries;
  Phases phases;
};

__global__ void __launch_bounds__(LargeTile::kThreads, 1) v4_frontend(const __grid_constant__ Params p) {
  specialize_warps<LargeTile>(
      [] {},
      [&]<class Role>(Role& role) {
        const auto run = [&](const Gemm& gemm) { role.template run<LargeTile, Scaling::kByBlock>(gemm, {}); };
        const auto sync = [&](int phase) { p.phases.arrive(role, phase), p.phases.await(role, phase); };
        if (Role::kIsConsumer) p.stem.quantize({});
        sync(0);
        run(p.stem.gemm);
        sync(1);
        if (Role::kIsConsumer) p.stem.normalise();
        sync(2);
        run(p.queries);
      });
}

void frontend(Tensor x, Tensor weight, Tensor weight_scales, Tensor q_gain, Tensor kv_gain, Tensor positions,
              Tensor cos_sin, Tensor latent, Tensor latent_scales, Tensor keys, Tensor codes, Tensor scales,
              Tensor stacked, Tensor counters, double eps, int sms, Tensor wq_b, Tensor wq_b_scales, Tensor q) {
  const Target target(x);
  const Params params{Stem::of(x, weight, weight_scales, q_gain, kv_gain, positions, cos_sin, latent, latent_scales,
                               keys, codes, scales, stacked, eps),
                      Gemm::of<LargeTile>({latent, latent_scales}, {wq_b, wq_b_scales}, q),
                      {data<uint32_t>(counters)}};
  launch_fused<v4_frontend>(target, sms, params);
}

}  // namespace
}  // namespace attn::v4

TVM_FFI_DLL_EXPORT_TYPED_FUNC(frontend, attn::v4::frontend);
