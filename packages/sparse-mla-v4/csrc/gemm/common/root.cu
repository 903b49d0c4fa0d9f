// The work of a CSA layer that needs only x, in one launch. The CTAs begin as two ranges, so that memory-bound and
// tensor-bound work run side by side:
//
//   first range   quantises x ............................. |  the stacked  |  both norms, and
//   second range  the indexer's bf16 GEMM  |  its new keys  |  FP8 GEMM     |  the indexer's state
#include "compress/common/compressor.cuh"
#include "phases.cuh"

namespace attn::v4 {
namespace {

// The released models' 576 columns are three of these. Without scales, a thread has the registers for it.
using IndexTile = Tile<LargeTile::kGroups, LargeTile::kWaves, 192>;

enum Phase { kQuantized, kProjected, kCompressed, kStacked };

struct Params {
  Stem stem;
  Gemm index;
  Compressor<float, kIndexDim> compressor;
  Integers state_slots;
  CtaRange first, second;
  Phases phases;
};

// Each consumer warp takes a run of the tokens, and visits those that are wanted.
template <class Wanted, class Visit>
__device__ void for_each_token(CtaRange ctas, int tokens, Wanted is_wanted, Visit visit) {
  const int warps = ctas.blocks * kConsumerWarps, run = (tokens + warps - 1) / warps,
            last = min((consumer_warp(ctas) + 1) * run, tokens);
  for (int first = consumer_warp(ctas) * run; first < last; first += 32) {
    const int token = first + lane_id();
#pragma unroll 1
    for (uint32_t left = __ballot_sync(kWholeWarp, token < last && is_wanted(token)); left; left &= left - 1) {
      visit(first + __ffs(left) - 1);
    }
  }
}

__device__ void write_index_keys(CtaRange ctas, const Compressor<float, kIndexDim>& compressor) {
  __shared__ __align__(16) float rows[kConsumerWarps][kIndexDim];
  float* pooled = rows[threadIdx.x / 32];
  for_each_token(
      ctas, compressor.rows.tokens, [&](int token) { return compressor.writes_entry(token); },
      [&](int token) {
        compressor.pooled(token, 4 * lane_id()).store(pooled + 4 * lane_id());
        __syncwarp();
        compressor.finish(token, pooled);
        __syncwarp();
      });
}

__global__ void __launch_bounds__(LargeTile::kThreads, 1) v4_root(const __grid_constant__ Params p) {
  const auto run_role = [&]<class Role>(Role& role) {
    // Quantise x on some CTAs, while the others project and compress the indexer's keys.
    if (blockIdx.x < p.second.first) {
      if (Role::kIsConsumer) p.stem.quantize(p.first);
      p.phases.arrive(role, kQuantized);
    } else {
      role.template run<IndexTile, Scaling::kNone>(p.index, p.second);
      p.phases.arrive(role, kProjected);
      if (Role::kIsConsumer) p.phases.await(role, kProjected, p.second), write_index_keys(p.second, p.compressor);
      p.phases.arrive(role, kCompressed);
    }

    // The stacked GEMM, on all CTAs.
    p.phases.await(role, kQuantized, p.first);
    role.template run<LargeTile, Scaling::kByBlock>(p.stem.gemm, {});
    p.phases.arrive(role, kStacked);
    if (!Role::kIsConsumer) return;

    // Save the indexer's state. In a ring, the new rows replace those that the first keys have read.
    p.phases.await(role, kCompressed, p.second);
    const auto& rows = p.compressor.rows;
    for_each_token(
        {}, rows.tokens, [&](int token) { return rows.is_kept(p.state_slots[token]); },
        [&](int token) { rows.save(token, p.state_slots[token], lane_id(), 32); });

    // Both norms.
    p.phases.await(role, kStacked);
    p.stem.normalise();
  };
  specialize_warps<LargeTile>([] {}, run_role);
}

void root(Tensor x, Tensor weight, Tensor weight_scales, Tensor q_gain, Tensor kv_gain, Tensor positions,
          Tensor cos_sin, Tensor latent, Tensor latent_scales, Tensor keys, Tensor codes, Tensor scales, Tensor stacked,
          Tensor counters, double eps, int sms, Tensor unquantized, Tensor index_weight, Tensor index_rows,
          Tensor unrounded_rows, Tensor state, Tensor ape, Tensor gain, Tensor block_table, Tensor cache,
          Tensor sequences, Tensor entry_slots, Tensor state_slots, double index_eps, bool is_hadamard) {
  const Target target(x);
  auto values = Array<const float>::of(unrounded_rows), gates = values;
  gates.data += ape.size(1);
  Params params{Stem::of(x, weight, weight_scales, q_gain, kv_gain, positions, cos_sin, latent, latent_scales, keys,
                         codes, scales, stacked, eps),
                Gemm::of<IndexTile>({x}, {index_weight}, index_rows),
                {Projections<float>::of(values, gates, positions, ape, state),
                 BlockTable::of(block_table, state.size(1)),
                 Integers(sequences),
                 Integers(entry_slots),
                 {data<float>(gain), float(index_eps), rotation_of(positions, cos_sin), is_hadamard},
                 Cache::of(cache)},
                Integers(state_slots),
                {0, 0},
                {0, 0},
                {data<uint32_t>(counters)}};
  params.stem.latent.unquantized = Array<Bf16>::of(unquantized);
  params.index.unrounded = Array<float>::of(unrounded_rows);
  // The two ranges take about equally long if a quarter of the SMs quantise.
  const int second = divide_up(params.index.tiles, divide_up(params.index.tiles, sms * 3 / 4));
  params.first = {0, sms - second}, params.second = {sms - second, second};
  launch_fused<v4_root>(target, sms, params);
}

}  // namespace
}  // namespace attn::v4

TVM_FFI_DLL_EXPORT_TYPED_FUNC(root, attn::v4::root);
