// What the pipeline's kernels share. Those of this folder compile for 8.0 and later.
// The arguments of every entry point have been checked, but not what their tensors hold.
#pragma once

#include "chain.cuh"
#include "fp8.cuh"
#include "sparse_mla/common/params.cuh"

namespace attn::v4 {

using mla::Bf16, mla::Rotation, mla::rotation_of, mla::scale_of;

inline constexpr int kHeadDim = 512, kIndexDim = 128;

// [rows, channels] or [rows, groups, channels]. A null pointer means absent.
template <class T>
struct Array {
  T* data;
  int64_t row_stride, group_stride, stride;

  static Array of(const OptionalTensor& tensor) {
    if (!tensor.has_value()) return {};
    const Tensor x = tensor.value();
    return {attn::data<T>(x), x.stride(0), x.ndim() == 3 ? x.stride(1) : 0, x.stride(x.ndim() - 1)};
  }
  __device__ T* at(int64_t row, int group = 0) const { return data + row * row_stride + group * group_stride; }
};

// A contiguous list of int32 or int64.
class Integers {
 public:
  explicit Integers(const OptionalTensor& x)
      : data_(data<void>(x)), is_wide_(x.has_value() && x.value().dtype().bits == 64) {}

  __device__ int64_t operator[](int64_t i) const {
    return is_wide_ ? static_cast<const int64_t*>(data_)[i] : static_cast<const int*>(data_)[i];
  }

  // For an optional list, which counts from 0 if it is absent.
  __device__ int64_t or_count(int64_t i) const { return data_ ? (*this)[i] : i; }

 private:
  const void* data_;
  bool is_wide_;
};

__device__ inline int index_or_none(int64_t index) { return uint64_t(index) <= INT32_MAX ? index : -1; }

// Each sequence's pages.
struct BlockTable {
  Array<const int> pages;
  uint32_t sequences, width;
  cutlass::FastDivmod page_rows;

  static BlockTable of(const Tensor& table, int page_rows) {
    return {Array<const int>::of(table), uint32_t(table.size(0)), uint32_t(table.size(1)), page_rows};
  }

  // The page of a sequence's row, which is negative if there is none, and the row within it.
  __device__ int2 find(int64_t sequence, int64_t number) const {
    int column, row;
    page_rows(column, row, number & INT32_MAX);
    const bool is_listed = uint64_t(sequence) < sequences && uint64_t(number) <= INT32_MAX && column < width;
    return {is_listed ? pages.at(sequence)[column * pages.stride] : -1, row};
  }

  // Its slot, or -1.
  __device__ int slot(int64_t sequence, int64_t number) const {
    const auto [page, row] = find(sequence, number);
    return index_or_none(int64_t{page} * page_rows.divisor + row);
  }
};

}  // namespace attn::v4
