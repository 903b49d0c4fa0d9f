// One FP8 GEMM.
#include "gemm.cuh"
#if __CUDA_ARCH_LIST__ >= 1000
#include "gemm/sm100/scaled.cuh"
#endif

namespace attn::v4 {
namespace {

struct Params {
  Gemm gemm;
  bool is_bounded;
};

// With few rows a GEMM's time goes into reading its weight, so one warp brings the CTA's first tiles into L2 while they
// wait for x. It keeps to the rate of the memory, or other loads would queue behind its own.
template <class Tile, class IsOver>
__device__ void prefetch_weight(const Gemm& p, IsOver is_over) {
  constexpr int kBytesPerClock = 14;  // an SM's share
  constexpr int kStepBytes = sizeof(Panel<Tile::kColumns>), kMostSteps = 192 * 1024 / kStepBytes;
  const uint32_t start = clock();
#pragma unroll 1
  for (int count = 0, tile = blockIdx.x, step = 0; count < kMostSteps && tile < p.tiles && !all_agree(is_over());) {
    if (all_agree(uint32_t(clock()) - start < count * kStepBytes / kBytesPerClock)) continue;
    const Corner corner = p.corner<Tile>(tile);
    asm volatile(
        "{ .reg .pred p; elect.sync _|p, -1;"
        "  @p cp.async.bulk.prefetch.tensor.3d.L2.global.L2::cache_hint [%0, {%1, %2, 0}], %3; }" ::"l"(&p.weight),
        "r"(64 * step), "r"(corner.group * p.columns + corner.column), "l"(p.weight_hint));
    if (++count, ++step == p.steps) tile += gridDim.x, step = 0;
  }
}

template <class Tile, Scaling kScaling>
__global__ void __launch_bounds__(Tile::kThreads, 1) v4_linear(const __grid_constant__ Params params) {
  const Gemm& p = params.gemm;
  const auto start = [&](auto& shared) {
    if (threadIdx.x == 0) cute::prefetch_tma_descriptor(&p.x), cute::prefetch_tma_descriptor(&p.weight);
    // A later kernel that is let in early might take the SMs that a bounded launch leaves free.
    if (!params.is_bounded) admit_next();
    if (Tile::kIsSmall && uniform(threadIdx.x / 32) == Tile::kThreads / 32 - 1) {
      prefetch_weight<Tile>(p, [&] { return shared.started.test(0); });
    }
    await_turn();
    shared.started.arrive_if(threadIdx.x == 0);
  };
#if __CUDA_ARCH_LIST__ >= 1000
  if constexpr (kScaling == Scaling::kByRow) {
    run_scaled<Tile::kCtas>(p, start);
  } else
#endif
    specialize_warps<Tile>(start, [&](auto& role) { role.template run<Tile, kScaling>(p, {}); });
}

// `tile_columns` is 0 for the large tile, which the flags need.
void linear(Tensor x, Tensor x_scales, Tensor weight, Tensor weight_scales, Tensor out, OptionalTensor flags,
            OptionalTensor counters, int rows_per_flag, int tile_columns, int band, int sms, bool is_bounded) {
  const Target target(x);
  const auto run = [&]<class Tile, Scaling kScaling>() {
    Params params{Gemm::of<Tile>({x, x_scales}, {weight, weight_scales}, out, band), is_bounded};
    params.gemm.readiness = {data<int>(flags), data<uint32_t>(counters), rows_per_flag};
    const int blocks = std::min(sms / Tile::kCtas, params.gemm.tiles) * Tile::kCtas;
    launch<v4_linear<Tile, kScaling>, Tile::kThreads, sizeof(GemmMemory<Tile>), kChained, Tile::kCtas>(target, blocks,
                                                                                                       params);
  };
  if (weight_scales.dtype().code != kDLFloat) {
#if __CUDA_ARCH_LIST__ >= 1000
    tile_columns || sms == 1 ? run.operator()<ScaledTile<1>, Scaling::kByRow>()
                             : run.operator()<ScaledTile<2>, Scaling::kByRow>();
#else
    tile_columns ? run.operator()<SmallTile<64>, Scaling::kByRow>() : run.operator()<LargeTile, Scaling::kByRow>();
#endif
  } else if (tile_columns == 16) {
    run.operator()<SmallTile<16>, Scaling::kByBlock>();
  } else if (tile_columns == 64) {
    run.operator()<SmallTile<64>, Scaling::kByBlock>();
  } else if (tile_columns == 128) {
    run.operator()<SmallTile<128>, Scaling::kByBlock>();
  } else {
    run.operator()<LargeTile, Scaling::kByBlock>();
  }
}

}  // namespace
}  // namespace attn::v4

TVM_FFI_DLL_EXPORT_TYPED_FUNC(linear, attn::v4::linear);
