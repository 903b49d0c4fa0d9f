// The image's entry point. Its arguments have been checked, but not what their tensors hold.
#include <array>

#include "tiling.cuh"

namespace attn::fwd {
namespace {

Heads heads_of(const Tensor& x, bool is_packed) {
  return {data<uint16_t>(x), is_packed ? 0 : x.stride(0), x.stride(1), x.stride(2)};
}

template <class T, int... kTiling>
void run(const Target& target, int tiling, const Params& p, int padded_bytes, std::integer_sequence<int, kTiling...>) {
  constexpr std::array launchers{launch_attention<T, kTiling>...};
  launchers[tiling](target, p.tiles * p.all_units * p.splits.divisor, p, padded_bytes);
  const int64_t tokens = int64_t{p.queries} * (p.q_offsets ? 1 : p.batch);
  if (p.results.splits > 1) launch_merge<T>(target, tokens * p.results.heads, p.results);
}

// Packed tensors have a batch of 1.
void attend(Tensor q, Tensor k, Tensor v, OptionalTensor q_offsets, OptionalTensor k_offsets, OptionalTensor q_lengths,
            OptionalTensor k_starts, OptionalTensor k_lengths, OptionalTensor page_table, OptionalTensor mask,
            OptionalTensor plan, OptionalTensor sink, OptionalTensor slopes, Tensor out, OptionalTensor lse,
            OptionalTensor partial_out, OptionalTensor partial_lse, int kind, int block_queries, int block_keys,
            int left, int right, double scale, double softcap, int tiling, int pack, int tiles, int splits, int section,
            int padded_bytes) {
  const Target target(q);
  const bool is_packed = q_offsets.has_value(), is_paged = page_table.has_value();
  const int units = q.size(2) / pack;
  const Params params{.q = heads_of(q, is_packed),
                      .k = heads_of(k, k_offsets.has_value()),
                      .v = heads_of(v, k_offsets.has_value()),
                      .results = {data<uint16_t>(out), data<float>(lse), data<float>(sink), data<float>(partial_out),
                                  data<float>(partial_lse), int(q.size(2)), int(q.size(3)), splits},
                      .batch = int(is_packed ? q_offsets.value().size(0) - 1 : q.size(0)),
                      .queries = int(q.size(1)),
                      .keys = int(k.size(1) * (is_paged ? page_table.value().size(1) : 1)),
                      .q_offsets = data<int>(q_offsets),
                      .k_offsets = data<int>(k_offsets),
                      .q_lengths = data<int>(q_lengths),
                      .k_starts = data<int>(k_starts),
                      .k_lengths = data<int>(k_lengths),
                      .page_table = data<int>(page_table),
                      .table_stride = is_paged ? page_table.value().stride(0) : 0,
                      .pages = uint32_t(k.size(0)),
                      .page_rows = int(k.size(1)),
                      .left = left,
                      .right = right,
                      .mask = Mask::of(kind, mask, block_queries, block_keys),
                      .plan = Plan::of(plan),
                      .scale = float(scale),
                      .softcap = float(softcap),
                      .slopes = data<float>(slopes),
                      .slopes_stride = slopes.has_value() ? slopes.value().stride(0) : 0,
                      .pack = pack,
                      .units = units,
                      .units_per_kv_head = int(units / k.size(2)),
                      .splits = splits,
                      .section_items = section * tiles,
                      .tiles = tiles,
                      .section = section,
                      .all_units = int(units * q.size(0))};
  const auto tilings = std::make_integer_sequence<int, std::tuple_size_v<Tilings>>{};
  if (q.dtype().code == kDLBfloat) {
    run<cutlass::bfloat16_t>(target, tiling, params, padded_bytes, tilings);
  } else {
    run<cutlass::half_t>(target, tiling, params, padded_bytes, tilings);
  }
}

}  // namespace
}  // namespace attn::fwd

TVM_FFI_DLL_EXPORT_TYPED_FUNC(attend, attn::fwd::attend);
