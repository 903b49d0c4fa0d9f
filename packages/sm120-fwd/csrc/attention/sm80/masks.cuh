// The mask types of attn_core.masks, as bits. Their contents may be anything: no value is used as an address.
#pragma once

#include <cutlass/fast_math.h>

#include "attn/common/launch.cuh"
#include "attn/common/warp.cuh"

namespace attn::fwd {

// Of the 32 keys from `first`, those in low:high.
__device__ inline uint32_t range_bits(int low, int high, int first) {
  const auto below = [&](int key) { return __funnelshift_lc(~0u, 0, max(key, first) - first); };
  return below(high) & ~below(low);
}

struct Slice {
  int q0, q1, k0, k1, type;

  // A query's keys. Sums that wrap around give some other range.
  __device__ int low(int query) const { return type & 2 ? max(k0, int(uint32_t(k0) + query - q0)) : k0; }
  __device__ int high(int query) const { return type & 1 ? min(k1, int(uint32_t(k1) + query + 1 - q1)) : k1; }

  __device__ Slice of_lane(int lane) const {
    const auto take = [&](int x) { return __shfl_sync(kWholeWarp, x, lane); };
    return {take(q0), take(q1), take(k0), take(k1), take(type)};
  }
};

// Rectangles of queries and keys. The ends are included.
struct Span {
  int first, last;
};

struct Mask {
  enum Kind { kNone, kDense, kSlices, kIntervals, kBlockLists } kind;
  // [batch, heads, rows, columns] with strides in elements. Slices have five columns: their fields.
  const void* data;
  int64_t batch_stride, head_stride, row_stride, column_stride;
  int rows, columns;
  cutlass::FastDivmod block_queries;
  int block_keys;

  static Mask of(int kind, const OptionalTensor& tensor, int block_queries, int block_keys) {
    if (!tensor.has_value()) return {};
    const Tensor x = tensor.value();
    return {Kind(kind),
            attn::data<void>(x),
            x.size(0) > 1 ? x.stride(0) : 0,
            x.size(1) > 1 ? x.stride(1) : 0,
            x.stride(2),
            x.stride(3),
            int(x.size(2)),
            int(x.size(3)),
            block_queries,
            block_keys};
  }

  template <class T>
  __device__ const T* row(int batch, int head, int number) const {
    return static_cast<const T*>(data) + batch * batch_stride + head * head_stride + number * row_stride;
  }

  // The whole warp visits each slice that reaches into the rectangle.
  template <class Visit>
  __device__ void for_each_slice(Span queries, Span keys, Visit visit) const {
#pragma unroll 1
    for (int first = 0; first < rows; first += 32) {
      const int* fields = row<int>(0, 0, min(first + lane_id(), rows - 1));
      const Slice mine{fields[0], fields[1], fields[2], fields[3], fields[4]};
      const bool reaches = first + lane_id() < rows && uint32_t(mine.type) < 4 && mine.q0 <= queries.last &&
                           mine.q1 > queries.first && mine.k0 <= keys.last && mine.k1 > keys.first;
#pragma unroll 1
      for (uint32_t left = __ballot_sync(kWholeWarp, reaches); left; left &= left - 1)
        visit(mine.of_lane(__ffs(left) - 1));
    }
  }

  // For the other kinds: which of the 32 keys from `first` a query sees. Those beyond the last key are arbitrary.
  __device__ uint32_t bits(int batch, int head, int query, int first) const {
    uint32_t seen = 0;
    if (kind == kDense) return dense_bits(row<uint8_t>(batch, head, query) + first * column_stride, columns - first);
    if (kind == kIntervals) {
      const int* bounds = row<int>(batch, head, query);
#pragma unroll 1
      for (int i = 0; i < columns; i += 2) {
        seen |= range_bits(i ? bounds[(i - 1) * column_stride] : 0, bounds[i * column_stride], first);
      }
      return seen;
    }
    const int* blocks = row<int>(batch, head, block_queries.div(query));
#pragma unroll 1
    for (int i = 0; i < columns; ++i) {
      const int64_t start = int64_t{blocks[i * column_stride]} * block_keys - first;
      if (start < 32 && start + block_keys > 0 && start + first >= 0)
        seen |= range_bits(start, min(start + block_keys, int64_t{32}), 0);
    }
    return seen;
  }

 private:
  __device__ uint32_t dense_bits(const uint8_t* flags, int count) const {
    uint32_t seen = 0;
    if (count >= 32 && column_stride == 1 && reinterpret_cast<uintptr_t>(flags) % 4 == 0) {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        seen |= (reinterpret_cast<const uint32_t*>(flags)[i] & 0x01010101) * 0x10204080 >> 28 << 4 * i;
    } else {
#pragma unroll 4
      for (int i = 0; i < min(count, 32); ++i) seen |= (flags[i * column_stride] & 1) << i;
    }
    return seen;
  }
};

// For each tile of queries, two bits for each tile of keys: whether it may see any cell, and whether it sees all.
struct Plan {
  uint2* words;  // [batch, heads, tiles of queries, `count`]
  int64_t batch_stride, head_stride;
  int count;

  static Plan of(const OptionalTensor& tensor) {
    if (!tensor.has_value()) return {};
    const Tensor x = tensor.value();
    return {data<uint2>(x), x.size(0) > 1 ? x.stride(0) / 2 : 0, x.size(1) > 1 ? x.stride(1) / 2 : 0,
            int(x.size(3) / 2)};
  }

  __device__ uint2* of_tile(int batch, int head, int tile) const {
    return words + batch * batch_stride + head * head_stride + int64_t{tile} * count;
  }
};

}  // namespace attn::fwd
