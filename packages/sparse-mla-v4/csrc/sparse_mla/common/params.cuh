// What the launcher hands to the sparse MLA kernels of any architecture. A null pointer means absent.
#pragma once

#include <cuda/std/limits>
#include <cutlass/fast_math.h>
#include <cutlass/numeric_types.h>

#include "attn/common/launch.cuh"
#include "common/layout.cuh"

namespace attn::mla {

using Bf16 = cutlass::bfloat16_t;

inline constexpr int kValueDim = 512, kRotaryDim = 64;
inline constexpr int kGroupHeads = 64;  // the most that a CTA takes at once

// [T, H, ...]
template <class T>
struct ByHead {
  T* data;
  int64_t row_stride, head_stride;

  __device__ T* at(int row, int head) const { return data + row * row_stride + head * head_stride; }
};

// [T, groups, heads in a group, ...]
template <class T>
struct ByGroup {
  T* data;
  int64_t row_stride, group_stride, head_stride;
  cutlass::FastDivmod heads_per_group;

  __device__ T* at(int row, int head) const {
    int group, member;
    heads_per_group(group, member, head);
    return data + row * row_stride + group * group_stride + member * head_stride;
  }
};

struct Pool {
  const uint8_t* cache;
  int64_t page_bytes;
  Layout layout;
  cutlass::FastDivmod page_rows;
  uint32_t slots;

  const int* indices;
  int64_t index_stride;
  int width;
  const int* lengths;  // [requests, tokens]
  int64_t request_stride, token_stride;
  cutlass::FastDivmod tokens;

  __device__ const int* length_of(int row) const {
    int request, token;
    tokens(request, token, row);
    return lengths + request * request_stride + token * token_stride;
  }
  __device__ int length(int row) const { return lengths ? max(0, min(width, *length_of(row))) : width; }
};

// Stands in for the cosines and sines of a position beyond the table, so that no plausible number comes of it.
struct alignas(16) NanRow {
  float values[kRotaryDim];

  constexpr NanRow() {
    for (float& x : values) x = cuda::std::numeric_limits<float>::quiet_NaN();
  }
};
static __device__ constinit const NanRow kNanRow;

struct Rotation {
  const int64_t* positions;
  const float* cos_sin;
  int64_t table_rows, table_stride;

  __device__ int64_t position(int row) const { return positions ? positions[row] : -1; }

  // The query's cosines and sines; null for a negative position, which is not rotated.
  __device__ const float* of(int row) const { return at(position(row)); }
  __device__ const float* at(int64_t position) const {
    return position < 0 ? nullptr : position < table_rows ? cos_sin + position * table_stride : kNanRow.values;
  }
};

inline Rotation rotation_of(const OptionalTensor& positions, const OptionalTensor& cos_sin) {
  if (!positions.has_value()) return {};
  return {data<int64_t>(positions), data<float>(cos_sin), cos_sin.value().size(0), cos_sin.value().stride(0)};
}

struct Signals {
  const int* q_ready;
  int *o_ready, *status;
  cutlass::FastDivmod rows_per_flag;
  int ready_rows;
  uint64_t timeout_ns;
};

struct Results {
  int heads;
  const float* sink;
  ByHead<Bf16> out;
  float *lse, *max_logits;  // [T, H]
  ByGroup<uint8_t> fp8_values;
  ByGroup<uint32_t> fp8_scales;
  Rotation rotation;  // undone before quantising
  bool is_by_32;      // channels to an exponent, or else 128

  // Where the exponents of a head's channels from 128 x `block` on go: four of them, or one.
  __device__ uint8_t* exponents(int row, int head, int block) const {
    return reinterpret_cast<uint8_t*>(fp8_scales.at(row, head)) + block * (is_by_32 ? fp8_scales.head_stride : 1);
  }
};

// With several splits, each takes an even share of a query's selection, and the merge kernel joins them.
struct Partials {
  int splits;
  float* out;          // [T, H, splits, kValueDim], normalised, without the sink
  float2* statistics;  // [T, H, splits]: lse and the largest logit, both in base 2
};

struct Item {
  int row, first_head, end_head, split;
};

struct Params {
  ByHead<const Bf16> q;
  Rotation q_rotation;
  float q_eps, scale_log2;
  bool q_norm;
  Pool pools[2];
  uint32_t formats;  // the pools' quantised ones, by `bit_of`
  Signals signals;
  Results results;
  Partials partials;
  int rows, items, group_heads;
  cutlass::FastDivmod splits, head_groups;

  __device__ Item item(int number) const {
    int flat_group, split, row, group;
    splits(flat_group, split, number);
    head_groups(row, group, flat_group);
    return {row, group * group_heads, min((group + 1) * group_heads, results.heads), split};
  }
  __device__ int64_t part(const Item& item, int head) const {
    return (int64_t{item.row} * results.heads + head) * partials.splits + item.split;
  }
};

// Each architecture's folder defines it.
template <int kDim>
void launch_attention(const Target& target, int blocks, const Params& params);

void launch_merge(const Target& target, int rows, const Results& results, const Partials& partials);

}  // namespace attn::mla
