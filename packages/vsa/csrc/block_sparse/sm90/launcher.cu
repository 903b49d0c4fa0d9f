// The image's functions that launch the attention kernels.
#include <numbers>

#include "block_sparse/common/inversion.cuh"
#include "query_sums.cuh"

namespace attn::vsa {
namespace {

// The fields of `attn_vsa._backends.cuda.sm90_scheduler.Schedule`.
struct HostSchedule {
  int items, lead_tiles, wide_items, tail_width, tail_start;
};

void describe_mainloop(Mainloop& mainloop, const Tensor& q, const Tensor& k, const Tensor& v, const Layout& of_queries,
                       const Layout& of_keys, const Lists& lists, const OptionalTensor& block_lengths, double scale,
                       int consumers, HostSchedule cut) {
  mainloop.queries = of_queries.tiling(q.size(1));
  mainloop.keys = of_keys.tiling(k.size(1), block_lengths);
  of_queries.describe(mainloop.q, q, mainloop.queries);
  of_keys.describe(mainloop.k, k, mainloop.keys);
  of_keys.describe(mainloop.v, v, mainloop.keys);
  mainloop.lists = lists;
  const int lead_items_per_head = divide_up(cut.lead_tiles, consumers), rest = mainloop.queries.tiles - cut.lead_tiles;
  mainloop.schedule = {.items = cut.items,
                       .lead_tiles = cut.lead_tiles,
                       .lead_items = int(q.size(0) * q.size(2) * lead_items_per_head),
                       .wide_items = cut.wide_items,
                       .tail_width = cut.tail_width,
                       .tail_start = cut.tail_start,
                       .lead_items_per_head = std::max(1, lead_items_per_head),
                       .wide_items_per_head = divide_up(rest, consumers),
                       .tail_items_per_head = divide_up(rest, cut.tail_width)};
  mainloop.heads = int(q.size(2));
  mainloop.heads_per_kv_head = int(q.size(2) / k.size(2));
  mainloop.q_tiles = mainloop.queries.tiles;
  mainloop.scale_log2 = float(scale * std::numbers::log2e);
}

void forward(Tensor q, Tensor k, Tensor v, OptionalTensor table, Video video, int block_size,
             OptionalTensor block_lengths, Tensor indices, OptionalTensor counts, int dense_blocks, double scale,
             Tensor out, OptionalTensor lse, OptionalTensor coarse, OptionalTensor gate, OptionalTensor fine,
             OptionalTensor next_item, int blocks, int items, int lead_tiles, int wide_items, int tail_width,
             int tail_start) {
  const Target target(q);
  const Layout layout(table, video, block_size);
  ForwardParams params{.results = results_of(out, lse, coarse, gate, fine)};
  describe_mainloop(params.mainloop, q, k, v, layout, layout, lists_of(indices, counts, dense_blocks), block_lengths,
                    scale, kForwardConsumers, {items, lead_tiles, wide_items, tail_width, tail_start});
  params.mainloop.next_item = data<int>(next_item);
  with_types_of(q, [&]<class T, int kHeadDim>() { launch_forward<T, kHeadDim>(target, blocks, params); });
}

// k holds pairs of INT8 channels. It and v lie in runs, even if a table describes the queries.
void forward_int8(Tensor q, Tensor k, Tensor v, OptionalTensor table, Video video, int block_size,
                  OptionalTensor block_lengths, Tensor indices, OptionalTensor counts, int dense_blocks, double scale,
                  Tensor key_scales, Tensor factors, OptionalTensor order, Tensor out, OptionalTensor lse,
                  OptionalTensor coarse, OptionalTensor gate, OptionalTensor next_item, int blocks, int items,
                  int lead_tiles, int wide_items, int tail_width, int tail_start) {
  const Target target(q);
  Int8Params params{
      {.results = results_of(out, lse, coarse, gate, {})}, by_token(q), by_block(order), by_block(factors)};
  describe_mainloop(params.mainloop, q, k, v, Layout(table, video, block_size), Layout({}, {}, block_size),
                    lists_of(indices, counts, dense_blocks), block_lengths, scale, kForwardConsumers,
                    {items, lead_tiles, wide_items, tail_width, tail_start});
  params.mainloop.next_item = data<int>(next_item);
  params.mainloop.key_scales = by_block(key_scales);
  with_types_of(q, [&]<class T, int kHeadDim>() { launch_int8<T, kHeadDim>(target, blocks, params); });
}

void forward_wide(Tensor q, Tensor k, Tensor v, int block_size, OptionalTensor block_lengths, Tensor indices,
                  OptionalTensor counts, double scale, Tensor out, OptionalTensor lse, OptionalTensor next_item,
                  int blocks) {
  const Target target(q);
  const int q_tiles = divide_up(q.size(1), kWideTile);
  WideParams params{.lists = lists_of(indices, counts, 0),
                    .results = results_of(out, lse, {}, {}, {}),
                    .block_lengths = data<int>(block_lengths),
                    .next_item = data<int>(next_item),
                    .items = int(q.size(0) * q.size(2) * q_tiles),
                    .queries = int(q.size(1)),
                    .keys = int(k.size(1)),
                    .key_blocks = divide_up(k.size(1), block_size),
                    .tile_shift = std::countr_zero(unsigned(block_size / kWideTile)),
                    .heads = int(q.size(2)),
                    .heads_per_kv_head = int(q.size(2) / k.size(2)),
                    .q_tiles = q_tiles,
                    .scale_log2 = float(scale * std::numbers::log2e)};
  for (auto [tensor, x] : {std::pair{&params.q, &q}, {&params.k, &k}, {&params.v, &v}}) {
    tensor->maps[0] = map_of_runs(*x, planes_of(*tensor, *x), kWideTile, kWideTile);
  }
  with_types_of(q, [&]<class T, int>() { launch_wide<T>(target, std::min(blocks, params.items), params); });
}

void query_gradient(Tensor q, Tensor k, Tensor v, OptionalTensor table, Video video, int block_size,
                    OptionalTensor block_lengths, Tensor indices, OptionalTensor counts, int dense_blocks, double scale,
                    Tensor grad_out, Tensor statistics, Tensor grad_q, OptionalTensor grad_q_blocks,
                    OptionalTensor next_item, int blocks, int items, int lead_tiles, int wide_items, int tail_width,
                    int tail_start) {
  const Target target(q);
  const Layout layout(table, video, block_size);
  QueryGradientParams params{.statistics = data<Statistics>(statistics),
                             .grad_q = {by_token(grad_q), by_block(grad_q_blocks)},
                             .scale = float(scale)};
  describe_mainloop(params.mainloop, q, k, v, layout, layout, lists_of(indices, counts, dense_blocks), block_lengths,
                    scale, kQueryGradientConsumers, {items, lead_tiles, wide_items, tail_width, tail_start});
  layout.describe(params.grad_out, grad_out, params.mainloop.queries);
  params.mainloop.next_item = data<int>(next_item);
  with_types_of(q, [&]<class T, int kHeadDim>() { launch_query_gradient<T, kHeadDim>(target, blocks, params); });
}

void describe_key_gradients(KeyGradientParams& params, const Tensor& q, const Tensor& k, const Tensor& v,
                            const Tensor& grad_out, const Layout& layout, const OptionalTensor& block_lengths,
                            int dense_blocks, double scale) {
  params.queries = layout.tiling(q.size(1));
  params.keys = layout.tiling(k.size(1), block_lengths);
  layout.describe(params.q, q, params.queries);
  layout.describe(params.grad_out, grad_out, params.queries);
  layout.describe(params.k, k, params.keys);
  layout.describe(params.v, v, params.keys);
  params.kv_heads = int(k.size(2));
  params.q_blocks = params.queries.blocks();
  params.dense_blocks = std::max(1, dense_blocks);
  params.heads_per_kv_head = q.size(2) / k.size(2);
  params.dense_readers = params.heads_per_kv_head * dense_blocks;
  params.scale = float(scale);
  params.scale_log2 = float(scale * std::numbers::log2e);
}

void key_gradients(Tensor q, Tensor k, Tensor v, OptionalTensor table, Video video, int block_size,
                   OptionalTensor block_lengths, Tensor indices, OptionalTensor counts, int dense_blocks, double scale,
                   Tensor grad_out, Tensor statistics, Tensor grad_k, OptionalTensor grad_k_blocks, Tensor grad_v,
                   OptionalTensor grad_v_blocks, Tensor workspace, int blocks) {
  const Target target(q);
  const Layout layout(table, video, block_size);
  const Inversion inversion = inversion_of(q, k, layout, lists_of(indices, counts, dense_blocks), blocks);
  KeyGradientParams params{.statistics = data<Statistics>(statistics),
                           .tasks = inversion.run(target, data<char>(workspace)),
                           .grad_k = {by_token(grad_k), by_block(grad_k_blocks)},
                           .grad_v = {by_token(grad_v), by_block(grad_v_blocks)}};
  describe_key_gradients(params, q, k, v, grad_out, layout, block_lengths, dense_blocks, scale);
  with_types_of(q, [&]<class T, int kHeadDim>() { launch_key_gradients<T, kHeadDim>(target, blocks, params); });
}

int64_t backward_workspace(Tensor q, Tensor k, OptionalTensor table, Video video, int block_size, Tensor indices,
                           int dense_blocks, int blocks) {
  const Layout layout(table, video, block_size);
  return inversion_of(q, k, layout, lists_of(indices, {}, dense_blocks), blocks, kTilePairs).bytes() +
         query_sums_bytes(q, layout);
}

void backward(Tensor q, Tensor k, Tensor v, OptionalTensor table, Video video, int block_size,
              OptionalTensor block_lengths, Tensor indices, OptionalTensor counts, int dense_blocks, double scale,
              Tensor grad_out, Tensor statistics, Tensor grad_q, OptionalTensor grad_q_blocks, Tensor grad_k,
              OptionalTensor grad_k_blocks, Tensor grad_v, OptionalTensor grad_v_blocks, Tensor workspace, int blocks) {
  const Target target(q);
  const Layout layout(table, video, block_size);
  const Inversion inversion = inversion_of(q, k, layout, lists_of(indices, counts, dense_blocks), blocks, kTilePairs);
  BackwardParams params{{.statistics = data<Statistics>(statistics),
                         .tasks = inversion.run(target, data<char>(workspace)),
                         .grad_k = {by_token(grad_k), by_block(grad_k_blocks)},
                         .grad_v = {by_token(grad_v), by_block(grad_v_blocks)}},
                        clear_query_sums(target, q, layout, data<char>(workspace) + inversion.bytes()),
                        {by_token(grad_q), by_block(grad_q_blocks)}};
  describe_key_gradients(params, q, k, v, grad_out, layout, block_lengths, dense_blocks, scale);
  with_types_of(
      q, [&]<class T, int kHeadDim>() { launch_backward<T, kHeadDim>(target, blocks, q.size(0) * q.size(2), params); });
}

}  // namespace
}  // namespace attn::vsa

TVM_FFI_DLL_EXPORT_TYPED_FUNC(forward, attn::vsa::forward);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(forward_int8, attn::vsa::forward_int8);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(forward_wide, attn::vsa::forward_wide);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(backward, attn::vsa::backward);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(backward_workspace, attn::vsa::backward_workspace);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(query_gradient, attn::vsa::query_gradient);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(key_gradients, attn::vsa::key_gradients);
