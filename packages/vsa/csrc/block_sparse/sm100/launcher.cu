// The image's functions that launch the attention kernels.
#include <numbers>

#include "block_sparse/common/inversion.cuh"
#include "params.cuh"

namespace attn::vsa {
namespace {

void describe(Operands& operands, const Layout& layout, const Tensor& q, const Tensor& k, double scale,
              const Tensor& first_streamed, const Tensor& second_streamed) {
  layout.describe(operands.streamed[0], first_streamed, operands.streamed_tiles);
  layout.describe(operands.streamed[1], second_streamed, operands.streamed_tiles);
  operands.heads = q.size(2), operands.heads_per_kv_head = q.size(2) / k.size(2);
  operands.scale = scale, operands.scale_log2 = scale * std::numbers::log2e;
}

// Describes a kernel whose items are query tiles, and returns their number.
template <class Params>
int describe_sweep(Params& params, const Tensor& q, const Tensor& k, const Tensor& v, const Layout& layout,
                   const OptionalTensor& block_lengths, const Lists& lists, double scale,
                   const OptionalTensor& next_item, int item_tiles) {
  const Tiling& queries = params.operands.resident_tiles = layout.tiling(q.size(1));
  params.operands.streamed_tiles = layout.tiling(k.size(1), block_lengths);
  params.operands.resident[0] = by_token(q);
  describe(params.operands, layout, q, k, scale, k, v);
  const int lead_tiles = std::min(lists.dense_blocks << queries.tile_shift, queries.tiles);
  params.schedule = {lists, int(q.size(0) * q.size(2)), lead_tiles, data<int>(next_item)};
  return params.schedule.flat_heads * divide_up(queries.tiles, item_tiles);
}

void forward(Tensor q, Tensor k, Tensor v, OptionalTensor table, Video video, int block_size,
             OptionalTensor block_lengths, Tensor indices, OptionalTensor counts, int dense_blocks, double scale,
             Tensor out, OptionalTensor lse, OptionalTensor coarse, OptionalTensor gate, OptionalTensor fine,
             OptionalTensor next_item, int multiprocessors) {
  const Target target(q);
  ForwardParams params{.results = results_of(out, lse, coarse, gate, fine)};
  const int items = describe_sweep(params, q, k, v, Layout(table, video, block_size), block_lengths,
                                   lists_of(indices, counts, dense_blocks), scale, next_item, kForwardTiles);
  const int blocks = std::min(items, kForwardBlocksPerSm * multiprocessors);
  with_types_of(q, [&]<class T, int kHeadDim>() { launch_forward<T, kHeadDim>(target, blocks, params); });
}

void query_gradient(Tensor q, Tensor k, Tensor v, OptionalTensor table, Video video, int block_size,
                    OptionalTensor block_lengths, Tensor indices, OptionalTensor counts, int dense_blocks, double scale,
                    Tensor grad_out, Tensor statistics, Tensor grad_q, OptionalTensor grad_q_blocks,
                    OptionalTensor next_item, int multiprocessors) {
  const Target target(q);
  GradientParams<QuerySchedule> params{.statistics = data<Statistics>(statistics),
                                       .gradients = {{by_token(grad_q), by_block(grad_q_blocks)}}};
  params.operands.resident[1] = by_token(grad_out);
  const int items = describe_sweep(params, q, k, v, Layout(table, video, block_size), block_lengths,
                                   lists_of(indices, counts, dense_blocks), scale, next_item, 1);
  const int blocks = std::min(items, multiprocessors);
  with_types_of(q, [&]<class T, int kHeadDim>() { launch_gradients<T, kHeadDim>(target, blocks, params); });
}

void key_gradients(Tensor q, Tensor k, Tensor v, OptionalTensor table, Video video, int block_size,
                   OptionalTensor block_lengths, Tensor indices, OptionalTensor counts, int dense_blocks, double scale,
                   Tensor grad_out, Tensor statistics, Tensor grad_k, OptionalTensor grad_k_blocks, Tensor grad_v,
                   OptionalTensor grad_v_blocks, Tensor workspace, int blocks) {
  const Target target(q);
  const Layout layout(table, video, block_size);
  const Inversion inversion = inversion_of(q, k, layout, lists_of(indices, counts, dense_blocks), blocks);
  GradientParams<KeySchedule> params{
      .operands = {.resident = {by_token(k), by_token(v)},
                   .resident_tiles = layout.tiling(k.size(1), block_lengths),
                   .streamed_tiles = layout.tiling(q.size(1))},
      .schedule = {inversion.run(target, data<char>(workspace)), dense_blocks},
      .statistics = data<Statistics>(statistics),
      .gradients = {{by_token(grad_k), by_block(grad_k_blocks)}, {by_token(grad_v), by_block(grad_v_blocks)}}};
  describe(params.operands, layout, q, k, scale, q, grad_out);
  with_types_of(q, [&]<class T, int kHeadDim>() { launch_gradients<T, kHeadDim>(target, blocks, params); });
}

}  // namespace
}  // namespace attn::vsa

TVM_FFI_DLL_EXPORT_TYPED_FUNC(forward, attn::vsa::forward);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(query_gradient, attn::vsa::query_gradient);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(key_gradients, attn::vsa::key_gradients);
