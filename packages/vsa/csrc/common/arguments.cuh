// From the arguments of the image's functions to the kernels' parameters.
// `attn_vsa._backends.cuda` has checked shapes, dtypes and alignment.
#pragma once

#include <cutlass/numeric_types.h>
#include <tvm/ffi/container/array.h>

#include <algorithm>
#include <bit>
#include <numeric>

#include "attn/sm90/tensor_map.cuh"
#include "params.cuh"

namespace attn::vsa {

// The video's first token, then the frames, height and width of its grid, then those of a block.
using Video = tvm::ffi::Optional<tvm::ffi::Array<int64_t>>;

// Calls `launch.template operator()<T, kHeadDim>()` for the activation x.
template <class Launch>
void with_types_of(const Tensor& x, Launch launch) {
  const auto with_head_dim = [&]<class T>() {
    x.size(3) == 64 ? launch.template operator()<T, 64>() : launch.template operator()<T, 128>();
  };
  x.dtype().code == kDLBfloat ? with_head_dim.template operator()<cutlass::bfloat16_t>()
                              : with_head_dim.template operator()<cutlass::half_t>();
}

// [B, S, H, ...]
inline Strided by_token(const Tensor& x) { return {data<void>(x), x.stride(0), x.stride(2), x.stride(1)}; }
inline Strided by_token(const OptionalTensor& x) { return x.has_value() ? by_token(x.value()) : Strided{}; }

// [B, H, blocks, ...]
inline Strided by_block(const Tensor& x) { return {data<void>(x), x.stride(0), x.stride(1), x.stride(2)}; }
inline Strided by_block(const OptionalTensor& x) { return x.has_value() ? by_block(x.value()) : Strided{}; }

inline Results results_of(const Tensor& out, const OptionalTensor& lse, const OptionalTensor& coarse,
                          const OptionalTensor& gate, const OptionalTensor& fine) {
  return {by_token(out), by_token(lse), by_block(coarse), by_token(gate), by_token(fine)};
}

inline Lists lists_of(const Tensor& indices, const OptionalTensor& counts, int dense_blocks) {
  return {by_block(indices), by_block(counts), int(indices.size(3)), dense_blocks};
}

// Sets how `tensor` numbers the batches and heads of x, [B, S, H, D], and returns their common axis.
inline Axis planes_of(TileMaps& tensor, const Tensor& x) {
  const int64_t batch = x.size(0) > 1 ? x.stride(0) : 0, head = x.size(2) > 1 ? x.stride(2) : 0;
  const int64_t plane = batch || head ? std::gcd(batch, head) : 1;
  tensor.planes_per_batch = batch / plane, tensor.planes_per_head = head / plane;
  return {((x.size(0) - 1) * batch + (x.size(2) - 1) * head) / plane + 1, plane, 1};
}

// For loads of `rows` rows from runs of `run` tokens.
inline CUtensorMap map_of_runs(const Tensor& x, const Axis& planes, int run, uint32_t rows) {
  const Axis channels{x.size(3), 1, kPanel}, within{run, x.stride(1), rows}, first_token{x.size(1), x.stride(1), 1};
  return tensor_map_16bit(data<void>(x), {channels, within, first_token, {1, 0, 1}, planes});
}

// How a call's sequences are cut into tiles. Sides are in TMA's order here: width, height, frames.
class Layout {
 public:
  using Sides = std::array<int, 3>;

  Layout(const OptionalTensor& table, const Video& video, int block_size) {
    common_.tile_shift = std::countr_zero(unsigned(block_size / kTile));
    if (!table.has_value()) return;
    const auto numbers = video.value();
    for (int axis = 0, room = kTile; axis < 3; room /= box_[axis++]) {
      grid_[axis] = numbers[3 - axis], block_[axis] = numbers[6 - axis];
      box_[axis] = std::min(block_[axis], room);
    }
    common_.table = data<Place>(table), common_.tiles = table.value().size(0);
    common_.video_start = numbers[0], common_.video_height = grid_[1], common_.video_width = grid_[0];
    for (int box_class = 0; box_class < kBoxClasses; ++box_class) plan_box(box_class);
  }

  const Sides& grid() const { return grid_; }
  const Sides& block() const { return block_; }
  const Sides& box() const { return box_; }

  Tiling tiling(int length, const OptionalTensor& block_lengths = {}) const {
    Tiling result = common_;
    result.length = length;
    if (!result.table) result.tiles = divide_up(length, kTile), result.block_lengths = data<int>(block_lengths);
    return result;
  }

  // An upper bound on the rows that all tiles of a sequence load, in which a clipped box counts as it is loaded.
  int64_t most_loaded_rows(int length) const {
    int64_t rows = int64_t{tiling(length).tiles} * kTile;
    for (int box_class = 1; box_class < kBoxClasses; ++box_class) {
      const Box& box = common_.boxes[box_class];
      if (!box.valid_rows) continue;
      int64_t boxes = 1;
      for (int axis = 0; axis < 3; ++axis) boxes *= box_class >> axis & 1 ? 1 : grid_[axis] / box_[axis];
      rows -= boxes * (kTile - rows_of_class(box.shape.size()));
    }
    return rows;
  }

  // Sets the descriptors with which `tiling` loads x, [B, S, H, D].
  void describe(TileMaps& tensor, const Tensor& x, const Tiling& tiling) const {
    const Axis channels{x.size(3), 1, kPanel}, planes = planes_of(tensor, x);
    const int64_t token = x.stride(1);
    const bool all_full = !tiling.table && !tiling.block_lengths && tiling.length % kTile == 0;
    for (int size = all_full ? size_class(kTile) : 0; size < kSizeClasses; ++size) {
      tensor.maps[size] = map_of_runs(x, planes, kTile, rows_of_class(size));
    }
    for (int box_class = 0; box_class < kBoxClasses; ++box_class) {
      if (!tiling.boxes[box_class].valid_rows) continue;
      const auto axis = [&](int i, int64_t tokens) {
        return Axis{grid_[i], tokens * token, uint32_t(loads_[box_class][i])};
      };
      tensor.maps[kSizeClasses + box_class] =
          tensor_map_16bit(data<uint16_t>(x) + tiling.video_start * token,
                           {channels, axis(0, 1), axis(1, grid_[0]), axis(2, grid_[0] * grid_[1]), planes});
    }
  }

 private:
  // Bit i of the class says that the video's edge clips axis i. A class that does not occur stays zero.
  void plan_box(int box_class) {
    Sides valid, &load = loads_[box_class];
    for (int axis = 0; axis < 3; ++axis) {
      valid[axis] = box_class >> axis & 1 ? grid_[axis] % box_[axis] : box_[axis];
      if (valid[axis] == 0 || valid[axis] > grid_[axis]) return;
      load[axis] = std::bit_ceil(unsigned(valid[axis]));
    }
    const auto volume = [](const Sides& sides) { return sides[0] * sides[1] * sides[2]; };
    for (int axis = 2; axis >= 0; --axis) {
      while (volume(load) < rows_of_class(0) && load[axis] < box_[axis]) load[axis] *= 2;
    }

    Box& box = common_.boxes[box_class];
    for (int row = 0; row < volume(load); ++row) {
      const bool inside =
          row % load[0] < valid[0] && row / load[0] % load[1] < valid[1] && row / load[0] / load[1] < valid[2];
      box.valid_rows |= uint64_t{inside} << row;
    }
    box.shape = Shape::of(valid == load ? volume(load) : Shape::kFirstBox + box_class, size_class(volume(load)));
    box.line_shift = std::countr_zero(unsigned(load[0]));
    box.frame_shift = std::countr_zero(unsigned(load[0] * load[1]));
  }

  Tiling common_{};
  Sides grid_{}, block_{}, box_{}, loads_[kBoxClasses];
};

}  // namespace attn::vsa
