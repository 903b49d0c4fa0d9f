// Where a page keeps a row, and in which numbers. docs/guide/sparse-mla.md draws the layouts.
#pragma once

#include <string_view>

#include <tvm/ffi/string.h>

#include "attn/common/launch.cuh"

namespace attn::mla {

// V3.2's rows are the same with and without their rotary channels.
enum class Format : uint32_t { kBf16, kV4, kV32, kV41, kV41Fp4, kIndexFp8, kIndexMxfp4 };

// For sets of quantised formats, in which bf16 has no bit.
__host__ __device__ constexpr uint32_t bit_of(Format format) { return (1u << uint32_t(format)) / 2; }

using LayoutName = tvm::ffi::String;

struct Layout {
  Format format;
  int scale_stride;
  int64_t row_stride, scales_offset;  // in bytes; the offset is from a page's start

  // The cache is [pages, P, bytes], or bf16 [pages, P, channels]. Without a name, the size of a row tells.
  static Layout of(const Tensor& cache, const LayoutName& name = {}) {
    struct Named {
      std::string_view name;
      Format format;
      int row_bytes, before_scales;
      bool is_split;  // all of a page's scales follow all of its data
    };
    static constexpr Named kLayouts[] = {{"v4", Format::kV4, 584, 576, true},
                                         {"v3.2", Format::kV32, 656, 512, false},
                                         {"v3.2-no-rope", Format::kV32, 528, 512, false},
                                         {"v4.1", Format::kV41, 528, 512, false},
                                         {"v4.1-split", Format::kV41, 528, 512, true},
                                         {"v4.1-fp4", Format::kV41Fp4, 288, 256, false},
                                         {"v4.1-fp4-split", Format::kV41Fp4, 288, 256, true},
                                         {"index-fp8", Format::kIndexFp8, 132, 128, true},
                                         {"index-mxfp4", Format::kIndexMxfp4, 68, 64, true}};
    if (cache.dtype().bits == 16) return {Format::kBf16, 0, 2 * cache.stride(1), 0};
    for (const Named& each : kLayouts) {
      if (name.empty() ? each.row_bytes != cache.size(2) : each.name != name.c_str()) continue;
      if (!each.is_split) return {each.format, each.row_bytes, each.row_bytes, each.before_scales};
      return {each.format, each.row_bytes - each.before_scales, each.before_scales, each.before_scales * cache.size(1)};
    }
    TVM_FFI_THROW(ValueError) << "this image has no layout '" << name << "' of " << cache.size(2) << " bytes a row";
    return {};
  }

  __device__ int64_t data_of(int64_t row) const { return row * row_stride; }
  __device__ int64_t scales_of(int64_t row) const { return scales_offset + row * scale_stride; }
};

}  // namespace attn::mla
