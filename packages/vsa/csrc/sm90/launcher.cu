// The image's entry point. `attn_vsa.backends.sm90` has checked shapes, dtypes and alignment.
#include <cutlass/numeric_types.h>

#include <bit>
#include <numbers>

#include "attn/tensor_map.cuh"
#include "params.cuh"

namespace attn::vsa {
namespace {

int divide_up(int64_t total, int64_t part) { return (total + part - 1) / part; }

// Views [B, S, H, D] as runs of `rows` tokens, loaded `box_rows` at a time.
CUtensorMap tile_map(const Tensor& x, int64_t rows, uint32_t box_rows) {
  return tensor_map_16bit(data<void>(x), {{x.size(3), 1, kPanel},
                                          {rows, x.stride(1), box_rows},
                                          {divide_up(x.size(1), rows), rows * x.stride(1), 1},
                                          {x.size(2), x.stride(2), 1},
                                          {x.size(0), x.stride(0), 1}});
}

Strides strides_of(const Tensor& x) { return {x.stride(0), x.stride(1), x.stride(2)}; }

template <class T>
auto launcher_for(int64_t head_dim) {
  return head_dim == 64 ? launch_forward<T, 64> : launch_forward<T, 128>;
}

void forward(Tensor q, Tensor k, Tensor v, Tensor indices, OptionalTensor counts, OptionalTensor block_lengths,
             Tensor out, OptionalTensor lse, OptionalTensor next_item, int block_size, double scale, int blocks,
             int items, int wide_items, int tail_width, int tail_start) {
  const Target target(q);
  const int q_tiles = divide_up(q.size(1), kTile);
  ForwardParams params{
      .q = tile_map(q, q.size(1), kTile),
      .out = data<void>(out),
      .lse = data<float>(lse),
      .indices = data<int>(indices),
      .counts = data<int>(counts),
      .block_lengths = data<int>(block_lengths),
      .next_item = data<int>(next_item),
      .index_strides = strides_of(indices),
      .count_strides = counts.has_value() ? strides_of(counts.value()) : Strides{},
      .schedule = {items, wide_items, tail_width, tail_start},
      .heads = int(q.size(2)),
      .heads_per_kv_head = int(q.size(2) / k.size(2)),
      .q_tiles = q_tiles,
      .wide_items_per_head = divide_up(q_tiles, kMembers),
      .tail_items_per_head = divide_up(q_tiles, tail_width),
      .q_length = int(q.size(1)),
      .k_length = int(k.size(1)),
      .k_tiles = divide_up(k.size(1), kTile),
      .max_count = int(indices.size(3)),
      .tile_shift = std::countr_zero(unsigned(block_size / kTile)),
      .scale_log2 = float(scale * std::numbers::log2e),
  };
  const bool all_full = !block_lengths.has_value() && k.size(1) % kTile == 0;
  for (int size = all_full ? kSizeClasses - 1 : 0; size < kSizeClasses; ++size) {
    params.k[size] = tile_map(k, kTile, rows_of_class(size));
    params.v[size] = tile_map(v, kTile, rows_of_class(size));
  }
  const auto launch_instance = q.dtype().code == kDLBfloat ? launcher_for<cutlass::bfloat16_t>(q.size(3))
                                                           : launcher_for<cutlass::half_t>(q.size(3));
  launch_instance(target, blocks, params);
}

}  // namespace
}  // namespace attn::vsa

TVM_FFI_DLL_EXPORT_TYPED_FUNC(forward, attn::vsa::forward);
