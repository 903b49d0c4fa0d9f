// The image's entry point. Its first arguments are the fields of attn_core's `SparseMlaArgs`, which has been checked.
#include <algorithm>
#include <numbers>

#include "params.cuh"

namespace attn::mla {
namespace {

template <class T>
ByHead<T> by_head(const OptionalTensor& x) {
  return x.has_value() ? ByHead<T>{data<T>(x), x.value().stride(0), x.value().stride(1)} : ByHead<T>{};
}

template <class T>
ByGroup<T> by_group(const OptionalTensor& tensor, int per_head) {
  if (!tensor.has_value()) return {};
  const Tensor x = tensor.value();
  return {data<T>(x), x.stride(0), x.stride(1), per_head * x.stride(2), int(x.size(2) / per_head)};
}

Pool pool_of(const Tensor& cache, const Tensor& indices, const OptionalTensor& lengths, const LayoutName& layout) {
  const int element_bytes = cache.dtype().bits / 8;
  const int64_t slots = std::min(cache.size(0) * cache.size(1), int64_t{1} << 31);
  Pool pool{.cache = data<uint8_t>(cache),
            .page_bytes = cache.stride(0) * element_bytes,
            .layout = Layout::of(cache, layout),
            .page_rows = int(std::clamp<int64_t>(cache.size(1), 1, INT32_MAX)),
            .slots = uint32_t(slots),
            .indices = data<int>(indices),
            .index_stride = indices.stride(0),
            .width = slots ? int(indices.size(1)) : 0,
            .lengths = data<int>(lengths)};
  if (lengths.has_value()) {
    pool.request_stride = lengths.value().stride(0), pool.token_stride = lengths.value().stride(1);
    pool.tokens = int(lengths.value().size(1));
  }
  return pool;
}

void attend(Tensor q, Tensor cache, Tensor indices, OptionalTensor lengths, OptionalTensor extra_cache,
            OptionalTensor extra_indices, OptionalTensor extra_lengths, OptionalTensor sink, OptionalTensor q_positions,
            OptionalTensor q_cos_sin, OptionalTensor o_positions, OptionalTensor o_cos_sin, OptionalTensor q_ready,
            OptionalTensor out, OptionalTensor lse, OptionalTensor max_logits, OptionalTensor o_values,
            OptionalTensor o_scales, OptionalTensor o_ready, OptionalTensor status, double scale, double q_eps,
            double timeout, int rows_per_flag, int ready_rows, LayoutName layout, LayoutName extra_layout, bool q_norm,
            int o_block, int blocks, int group_heads, int splits, OptionalTensor partial_out,
            OptionalTensor partial_statistics) {
  const Target target(q);
  const int rows = q.size(0), heads = q.size(1), head_groups = divide_up(heads, group_heads);
  const Pool pool = pool_of(cache, indices, lengths, layout);
  const Pool extra = extra_cache.has_value()
                         ? pool_of(extra_cache.value(), extra_indices.value(), extra_lengths, extra_layout)
                         : Pool{};
  const Params params{
      .q = by_head<const Bf16>(q),
      .q_rotation = rotation_of(q_positions, q_cos_sin),
      .q_eps = float(q_eps),
      .scale_log2 = float(scale * std::numbers::log2e),
      .q_norm = q_norm,
      .pools = {pool, extra},
      .formats = bit_of(pool.layout.format) | bit_of(extra.layout.format),
      .signals = {data<int>(q_ready), data<int>(o_ready), data<int>(status), rows_per_flag, ready_rows,
                  uint64_t(std::min(timeout * 1e9, 1e18))},
      .results = {heads, data<float>(sink), by_head<Bf16>(out), data<float>(lse), data<float>(max_logits),
                  by_group<uint8_t>(o_values, kValueDim), by_group<uint32_t>(o_scales, 128 / o_block),
                  rotation_of(o_positions, o_cos_sin), o_block == 32},
      .partials = {splits, data<float>(partial_out), data<float2>(partial_statistics)},
      .rows = rows,
      .items = rows * head_groups * splits,
      .group_heads = group_heads,
      .splits = splits,
      .head_groups = head_groups};
  (q.size(2) == kValueDim ? launch_attention<512> : launch_attention<576>)(target, blocks, params);
  if (splits > 1) launch_merge(target, rows, params.results, params.partials);
}

}  // namespace
}  // namespace attn::mla

TVM_FFI_DLL_EXPORT_TYPED_FUNC(attend, attn::mla::attend);
