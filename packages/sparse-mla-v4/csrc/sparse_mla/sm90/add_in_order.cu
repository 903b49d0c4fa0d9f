// Adds the stored terms of a backward to their rows, in a fixed order. A CTA takes one row, and a thread eight channels.
#include "sparse_mla/common/params.cuh"
#include "attn/common/warp.cuh"

namespace attn::mla {
namespace {

constexpr int kThreads = 96, kBatch = 8;

struct OrderParams {
  const uint4* terms;
  const int64_t *order, *starts;
  float4* sums;
  int chunks;  // of eight channels, in a row
};

__global__ void __launch_bounds__(kThreads, 8) sparse_mla_add_in_order(const __grid_constant__ OrderParams p) {
  const int64_t start = p.starts[blockIdx.x], end = p.starts[blockIdx.x + 1];
  if (start == end || threadIdx.x >= p.chunks) return;
  float4* sums = p.sums + 2 * (int64_t{blockIdx.x} * p.chunks + threadIdx.x);
  float4 totals[2] = {sums[0], sums[1]};

  // The time goes into waiting for loads, so a batch is under way at once.
  for (int64_t first = start; first < end; first += kBatch) {
    uint4 batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      batch[i] = first + i < end ? __ldcs(p.terms + p.order[first + i] * p.chunks + threadIdx.x) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < 2 * kBatch; ++i) {
      const float2 a = unpack<Bf16>(i % 2 ? batch[i / 2].z : batch[i / 2].x),
                   b = unpack<Bf16>(i % 2 ? batch[i / 2].w : batch[i / 2].y);
      float4& total = totals[i % 2];
      total = {total.x + a.x, total.y + a.y, total.z + b.x, total.w + b.y};
    }
  }
  sums[0] = totals[0], sums[1] = totals[1];
}

// Row n of `sums` gets the rows of `terms` that `order` lists from starts[n] to starts[n + 1].
void add_in_order(Tensor terms, Tensor order, Tensor starts, Tensor sums) {
  const OrderParams params{data<uint4>(terms), data<int64_t>(order), data<int64_t>(starts), data<float4>(sums),
                           int(sums.size(1) / 8)};
  launch<sparse_mla_add_in_order, kThreads, 0>(Target(terms), sums.size(0), params);
}

}  // namespace
}  // namespace attn::mla

TVM_FFI_DLL_EXPORT_TYPED_FUNC(add_in_order, attn::mla::add_in_order);
