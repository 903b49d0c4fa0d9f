// Writes the table of a tiling: each segment of the prefix in blocks of its own, then the video's blocks.
#include "arguments.cuh"

namespace attn::vsa {
namespace {

constexpr int kThreads = 128;

// A thread describes one block.
struct Blocks {
  Place* table;
  int* lengths;
  int count, tile_shift;
};

struct RunParams {
  Blocks blocks;
  int first_token, tokens;
};

// A segment of the prefix: its tiles are runs of consecutive tokens.
__global__ void __launch_bounds__(kThreads) describe_runs(const __grid_constant__ RunParams p) {
  const int block = blockIdx.x * kThreads + threadIdx.x, shift = p.blocks.tile_shift;
  if (block >= p.blocks.count) return;
  p.blocks.lengths[block] = min(kTile << shift, p.tokens - block * (kTile << shift));
  for (int tile = block << shift; tile < (block + 1) << shift; ++tile) {
    p.blocks.table[tile] = Place::run(p.first_token + tile * kTile, max(0, min(kTile, p.tokens - tile * kTile)));
  }
}

struct BoxParams {
  Blocks blocks;
  Layout::Sides grid, block, box;
  Tiling tiling;
};

// The video: its tiles are boxes of the grid.
__global__ void __launch_bounds__(kThreads) describe_boxes(const __grid_constant__ BoxParams p) {
  const int block = blockIdx.x * kThreads + threadIdx.x, shift = p.blocks.tile_shift;
  if (block >= p.blocks.count) return;
  int length = 0;
  for (int tile = 0; tile < 1 << shift; ++tile) {
    // Find the box's corner. Its class has a bit for each axis on which the grid cuts it short.
    int corner[3], box_class = 0, tokens = 1;
#pragma unroll
    for (int axis = 0, block_rest = block, tile_rest = tile; axis < 3; ++axis) {
      const int blocks = (p.grid[axis] - 1) / p.block[axis] + 1, boxes = p.block[axis] / p.box[axis];
      corner[axis] = block_rest % blocks * p.block[axis] + tile_rest % boxes * p.box[axis];
      block_rest /= blocks, tile_rest /= boxes;
      const int extent = max(0, min(p.box[axis], p.grid[axis] - corner[axis]));
      box_class |= (extent < p.box[axis]) << axis;
      tokens *= extent;
    }
    length += tokens;
    p.blocks.table[(block << shift) + tile] =
        tokens ? Place::box(p.tiling.boxes[box_class].shape, box_class, corner[0], corner[1], corner[2])
               : Place::run(0, 0);
  }
  p.blocks.lengths[block] = length;
}

void describe_tiles(Tensor table, Video video, int block_size, Tensor block_lengths, tvm::ffi::Array<int64_t> prefix) {
  const Target target(table);
  const Layout layout(table, video, block_size);
  const Tiling tiling = layout.tiling(0);
  int first_block = 0, first_token = 0;
  const auto next_blocks = [&](int count) {
    const int first = std::exchange(first_block, first_block + count);
    return Blocks{data<Place>(table) + (first << tiling.tile_shift), data<int>(block_lengths) + first, count,
                  tiling.tile_shift};
  };
  for (const int tokens : prefix) {
    const RunParams params{next_blocks(divide_up(tokens, block_size)), first_token, tokens};
    if (tokens) launch<describe_runs, kThreads, 0>(target, divide_up(params.blocks.count, kThreads), params);
    first_token += tokens;
  }
  const BoxParams params{next_blocks(tiling.blocks() - first_block), layout.grid(), layout.block(), layout.box(),
                         tiling};
  launch<describe_boxes, kThreads, 0>(target, divide_up(params.blocks.count, kThreads), params);
}

}  // namespace
}  // namespace attn::vsa

TVM_FFI_DLL_EXPORT_TYPED_FUNC(describe_tiles, attn::vsa::describe_tiles);
