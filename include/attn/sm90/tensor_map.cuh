// TMA descriptors, encoded without linking libcuda.
#pragma once

#include <cuda.h>

#include <array>
#include <cute/arch/copy_sm90_desc.hpp>

#include "attn/common/cache_hints.cuh"
#include "attn/common/launch.cuh"

namespace attn {

struct Axis {
  int64_t size;
  int64_t stride;  // in elements
  uint32_t box;    // elements that one load takes along this axis
};

// Describes 16-bit elements, innermost axis first, for loads with the 128-byte swizzle.
// Elements outside an axis, negative coordinates included, arrive as zeros and are not read.
template <size_t kRank>
CUtensorMap tensor_map_16bit(void* base, const Axis (&axes)[kRank],
                             CUtensorMapL2promotion promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B) {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
          "looking up cuTensorMapEncodeTiled");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();

  std::array<cuuint64_t, kRank> sizes, byte_strides;
  std::array<cuuint32_t, kRank> box, steps;
  for (size_t i = 0; i < kRank; ++i) {
    sizes[i] = axes[i].size;
    // An axis of one element may carry any stride, which the encoder would reject.
    byte_strides[i] = axes[i].size == 1 ? 16 : 2 * axes[i].stride;
    box[i] = axes[i].box;
    steps[i] = 1;
  }
  CUtensorMap map;
  const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, kRank, base, sizes.data(),
                                 byte_strides.data() + 1, box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                                 CU_TENSOR_MAP_SWIZZLE_128B, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    TVM_FFI_THROW(RuntimeError) << "cuTensorMapEncodeTiled failed with CUresult " << status;
  }
  return map;
}

}  // namespace attn
