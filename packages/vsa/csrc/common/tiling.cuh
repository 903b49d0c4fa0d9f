// Where the 64-token tiles of a sequence lie. Kernels load them straight from the caller's tensors.
//
// A tile is either a run of consecutive tokens or a box of a raster-order video. It is loaded and
// multiplied as the smallest of 16, 32 and 64 rows that holds its valid tokens. TMA fills the other
// rows with zeros, so padding is never read, whatever it holds:
//
//   run  The load starts before the run's row 0, so that it ends with the last valid token.
//   box  Only the video's edge clips a box, so the load may round each side up to a power of two.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace attn::vsa {

inline constexpr int kTile = 64;   // rows of a query or key tile; a block is 1, 2 or 4 tiles
inline constexpr int kPanel = 64;  // channels in one 128-byte row of shared memory

inline constexpr int kSizeClasses = 3;
__host__ __device__ constexpr int size_class(int rows) { return (rows > 16) + (rows > 32); }
__host__ __device__ constexpr int rows_of_class(int size_class) { return 16 << size_class; }

// Each of a box's three sides is whole or clipped.
inline constexpr int kBoxClasses = 8;

// Which rows of a load are valid. Up to kTile, `content` counts them, and they are the last ones.
// From kFirstBox on it names the class of a box that has gaps.
struct Shape {
  static constexpr uint32_t kFirstBox = kTile + 1;

  uint32_t bits;  // content:8 | unused:2 | size class:2 | unused:20

  __host__ __device__ static Shape of(uint32_t content, uint32_t size) { return {content << 24 | size << 20}; }
  __device__ uint32_t content() const { return bits >> 24; }
  __host__ __device__ uint32_t size() const { return bits >> 20 & 3; }
};

// How to load one tile.
struct alignas(16) Place {
  Shape shape;
  int x, y;  // run: first row of the load, first token; box: its corner
  uint32_t z_and_map;

  __device__ static Place run(int first_token, int valid) {
    const int size = size_class(valid);
    return {Shape::of(valid, size), valid - rows_of_class(size), first_token, uint32_t(size)};
  }
  __device__ static Place box(Shape shape, int box_class, int x, int y, int z) {
    return {shape, x, y, uint32_t(z << 4 | (kSizeClasses + box_class))};
  }
  __device__ int z() const { return z_and_map >> 4; }
  __device__ int map() const { return z_and_map & 15; }
};

struct Box {
  uint64_t valid_rows;
  Shape shape;
  uint8_t line_shift, frame_shift;  // log2 of the loaded rows in a line, and in a frame
};

// What one row of a tile stands for.
struct Row {
  int token;
  bool exists;  // the tensor has that token
  bool valid;   // and it is not padding
};

struct Tiling {
  const Place* table;        // null: tile n is the run from token 64 n
  const int* block_lengths;  // without a table: each block's valid tokens; null: all
  int length, tiles;
  int tile_shift;  // log2 of the tiles in a block
  int video_start, video_height, video_width;
  Box boxes[kBoxClasses];

  __host__ __device__ int blocks() const { return ((tiles - 1) >> tile_shift) + 1; }

  __device__ Place place(int tile) const {
    if (table) {
      const uint4 words = __ldg(reinterpret_cast<const uint4*>(table + tile));
      return {{words.x}, int(words.y), int(words.z), words.w};
    }
    int valid = min(kTile, length - tile * kTile);
    if (block_lengths) {
      const int block = tile >> tile_shift, tokens_before = (tile - (block << tile_shift)) * kTile;
      valid = min(valid, max(__ldg(block_lengths + block), tokens_before) - tokens_before);
    }
    return Place::run(tile * kTile, valid);
  }

  // One bit for each loaded row of a tile that is not empty.
  __device__ uint64_t valid_rows(Shape shape) const {
    if (shape.content() >= Shape::kFirstBox) return boxes[shape.content() - Shape::kFirstBox].valid_rows;
    return ~uint64_t{0} << (rows_of_class(shape.size()) - shape.content());
  }

  // A run's 64 rows stand for all its tokens, padding included.
  __device__ Row row(const Place& place, int number) const {
    if (place.map() < kSizeClasses) {
      const int offset = (number + place.x) & (kTile - 1);
      const bool valid = offset < int(place.shape.content());
      return {place.y + offset, table ? valid : place.y + offset < length, valid};
    }
    const Box& box = boxes[place.map() - kSizeClasses];
    const int frame = place.z() + (number >> box.frame_shift);
    const int line = place.y + ((number & ((1 << box.frame_shift) - 1)) >> box.line_shift);
    const int column = place.x + (number & ((1 << box.line_shift) - 1));
    const bool valid = box.valid_rows >> number & 1;
    return {video_start + (frame * video_height + line) * video_width + column, valid, valid};
  }
};

// One tensor's TMA descriptors, by `Place::map`; only those that its tiling uses are set.
// Axes: channel, x, y, z, plane. TMA has five, so batch and head share the last.
struct TileMaps {
  CUtensorMap maps[kSizeClasses + kBoxClasses];
  int planes_per_batch, planes_per_head;

  __device__ int plane(int batch, int head) const { return batch * planes_per_batch + head * planes_per_head; }
};

// A tensor with the axes batch, head and one more, and contiguous rows behind those.
struct Strided {
  void* data;  // null: absent
  int64_t batch_stride, head_stride, row_stride;

  template <class T>
  __device__ T* row(int batch, int head, int number) const {
    return static_cast<T*>(data) + batch * batch_stride + head * head_stride + number * row_stride;
  }
};

}  // namespace attn::vsa
