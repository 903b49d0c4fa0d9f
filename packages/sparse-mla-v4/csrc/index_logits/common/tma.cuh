// How the kernels for 9.0 and 10.x load queries and keys.
#pragma once

#include "attn/sm90/barrier.cuh"
#include "attn/sm90/tensor_map.cuh"
#include "params.cuh"

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

namespace attn::v4 {

struct TmaParams : LogitsParams {
  CUtensorMap q_map, codes_map;  // an MXFP4 row arrives with 64 zeros after it

  static TmaParams of(const LogitsParams& p, uint32_t heads, uint32_t columns) {
    // A row of codes is described as elements of 16 bits.
    const int64_t row = kIndexDim / (p.q_scales ? 4 : 2),
                  queries = int64_t{p.tokens} * (p.blocks / p.request_blocks.divisor);
    const auto map = [](const uint8_t* bytes) { return const_cast<uint8_t*>(bytes); };
    return {p,
            tensor_map_16bit(
                map(p.q), {{row, 1, 64}, {heads, row, heads}, {queries, row * heads, std::min(columns, 128u) / heads}}),
            tensor_map_16bit(
                map(p.codes.data),
                {{row, 1, 64}, {p.page_rows, p.codes.group_stride / 2, kBoxKeys}, {p.pages, p.codes.row_stride / 2, 1}},
                CU_TENSOR_MAP_L2_PROMOTION_L2_256B)};
  }
};

// Calls `run<kHeads, kIsMxfp4>()`.
void with_heads_and_codes(int heads, const TmaParams& p, auto run) {
  if (p.q_scales) {
    heads == 32 ? run.template operator()<32, true>() : run.template operator()<64, true>();
  } else {
    heads == 32 ? run.template operator()<32, false>() : run.template operator()<64, false>();
  }
}

// Follows the barriers' initialisation.
__device__ inline void start(const TmaParams& p) {
  if (threadIdx.x == 0) cute::prefetch_tma_descriptor(&p.q_map), cute::prefetch_tma_descriptor(&p.codes_map);
  start(static_cast<const LogitsParams&>(p));
}

// What is read only once should not push the logits out of L2.
template <bool kIsReadOnce = false>
__device__ void load_box(const CUtensorMap& map, Barrier& barrier, void* box, int row, int page) {
  cute::SM90_TMA_LOAD_3D::copy(&map, barrier.handle(), kIsReadOnce ? kEvictFirst : kEvictNormal, box, 0, row, page);
}

}  // namespace attn::v4
