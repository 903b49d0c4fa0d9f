// The work of a CSA layer that needs only x, in one launch, for few rows. Two ranges of CTAs run side by side, with a
// barrier at each |:
//
//   first range   quantises x  |  the stacked FP8 GEMM  |  both norms
//   second range  the indexer's bf16 GEMM  |  its new keys  |  its state
#include "compress/common/compressor.cuh"
#include "phases.cuh"

namespace attn::v4 {
namespace {

enum Phase { kQuantized, kStacked, kProjected, kCompressed };

struct Params {
  Stem stem;
  Gemm index;
  Compressor<float, kIndexDim> compressor;
  Integers state_slots;
  CtaRange first, second;
  Phases phases;
};

template <class Role>
__device__ void run_stem(Role& role, const Params& p) {
  if (Role::kIsConsumer) p.stem.quantize(p.first);
  p.phases.arrive(role, kQuantized), p.phases.await(role, kQuantized, p.first);
  role.template run<StemTile, Scaling::kByBlock>(p.stem.gemm, p.first);
  if (!Role::kIsConsumer) return;
  p.phases.arrive(role, kStacked), p.phases.await(role, kStacked, p.first);
  p.stem.normalise(p.first);
}

template <class Role>
__device__ void run_indexer(Role& role, const Params& p, float* pooled) {
  const auto& rows = p.compressor.rows;
  role.template run<StemTile, Scaling::kNone>(p.index, p.second);
  if (!Role::kIsConsumer) return;
  p.phases.arrive(role, kProjected), p.phases.await(role, kProjected, p.second);
  for_each_item(p.second, rows.tokens, [&](int token) {
    if (!p.compressor.writes_entry(token)) return;
    p.compressor.pooled(token, 4 * lane_id()).store(pooled + 4 * lane_id());
    __syncwarp();
    p.compressor.finish(token, pooled);
    __syncwarp();
  });

  // In a ring, the new rows of the state replace those that the first keys have read.
  p.phases.arrive(role, kCompressed), p.phases.await(role, kCompressed, p.second);
  for_each_item(p.second, rows.tokens, [&](int token) {
    if (rows.is_kept(p.state_slots[token])) rows.save(token, p.state_slots[token], lane_id(), 32);
  });
}

__global__ void __launch_bounds__(StemTile::kThreads, 1) v4_root(const __grid_constant__ Params p) {
  __shared__ __align__(16) float pooled[kConsumerWarps][kIndexDim];
  const auto run = [&](auto& role) {
    blockIdx.x < p.second.first ? run_stem(role, p) : run_indexer(role, p, pooled[threadIdx.x / 32 % kConsumerWarps]);
  };
  specialize_warps<StemTile>([&](auto&) { p.phases.start(); }, run);
}

// Returns whether it could be launched.
bool root(Tensor x, Tensor weight, Tensor weight_scales, Tensor q_gain, Tensor kv_gain, Tensor positions,
          Tensor cos_sin, Tensor latent, Tensor latent_scales, Tensor keys, Tensor codes, Tensor scales, Tensor stacked,
          Tensor counters, double eps, int sms, Tensor unquantized, Tensor index_weight, OptionalTensor index_rows,
          Tensor unrounded_rows, Tensor state, Tensor ape, Tensor gain, Tensor block_table, Tensor cache,
          Tensor sequences, Tensor entry_slots, Tensor state_slots, double index_eps, bool is_hadamard) {
  const Target target(x);
  auto values = Array<const float>::of(unrounded_rows), gates = values;
  gates.data += ape.size(1);
  Params params{Stem::of(x, weight, weight_scales, q_gain, kv_gain, positions, cos_sin, latent, latent_scales, keys,
                         codes, scales, stacked, eps),
                Gemm::of<StemTile>({x}, {index_weight}, unrounded_rows),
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
  params.index.out = Array<Bf16>::of(index_rows), params.index.unrounded = Array<float>::of(unrounded_rows);
  params.first = {0, sms / 2}, params.second = {sms / 2, sms - sms / 2};
  return launch<v4_root, StemTile::kThreads, sizeof(GemmMemory<StemTile>), Start::kTogether>(target, sms, params);
}

}  // namespace
}  // namespace attn::v4

TVM_FFI_DLL_EXPORT_TYPED_FUNC(root, attn::v4::root);
