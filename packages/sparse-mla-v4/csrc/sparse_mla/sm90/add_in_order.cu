// Adds the stored terms of a backward to their rows, in a fixed order. A CTA takes one row, and a thread eight channels.
#include "sparse_mla/common/params.cuh"
#include "attn/common/warp.cuh"

namespace attn::mla {
namespace {

constexpr int kBatch = 8;

struct OrderParams {
  const uint4* terms;
  const int64_t *order, *starts;
  float4* sums;
  cutlass::FastDivmod groups;
};

template <int kChunks>
__global__ void __launch_bounds__((kChunks + 31) / 32 * 32, 10)
    sparse_mla_add_in_order(const __grid_constant__ OrderParams p) {
  const int64_t start = p.starts[blockIdx.x];
  const int count = (p.starts[blockIdx.x + 1] - start) * p.groups.divisor, chunk = min(int(threadIdx.x), kChunks - 1);
  if (count == 0) return;
  const auto term_at = [&](int number) {
    int place, group;
    p.groups(place, group, number);
    return number < count ? int(p.order[start + place]) * p.groups.divisor + group : -1;
  };
  float4* sums = p.sums + 2 * (int64_t{blockIdx.x} * kChunks + chunk);
  float4 totals[2] = {sums[0], sums[1]};

  // The time goes into waiting for loads. So a batch is under way at once, and lanes look up the next batch meanwhile.
  for (int first = 0, own = term_at(lane_id() % kBatch); first < count; first += kBatch) {
    uint4 batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int term = __shfl_sync(kWholeWarp, own, i);
      batch[i] = term >= 0 ? __ldcs(p.terms + int64_t{term} * kChunks + chunk) : uint4{};
    }
    own = term_at(first + kBatch + lane_id() % kBatch);
#pragma unroll
    for (int i = 0; i < 2 * kBatch; ++i) {
      const float2 a = unpack<Bf16>(i % 2 ? batch[i / 2].z : batch[i / 2].x),
                   b = unpack<Bf16>(i % 2 ? batch[i / 2].w : batch[i / 2].y);
      float4& total = totals[i % 2];
      total = {total.x + a.x, total.y + a.y, total.z + b.x, total.w + b.y};
    }
  }
  if (threadIdx.x < kChunks) sums[0] = totals[0], sums[1] = totals[1];
}

// `terms` are [places, groups, D]. Row n of `sums` gets those whose places `order` lists from starts[n] to starts[n + 1].
void add_in_order(Tensor terms, Tensor order, Tensor starts, Tensor sums) {
  const OrderParams params{data<uint4>(terms), data<int64_t>(order), data<int64_t>(starts), data<float4>(sums),
                           int(terms.size(1))};
  if (sums.size(1) == kValueDim) {
    launch<sparse_mla_add_in_order<64>, 64, 0>(Target(terms), sums.size(0), params);
  } else {
    launch<sparse_mla_add_in_order<72>, 96, 0>(Target(terms), sums.size(0), params);
  }
}

}  // namespace
}  // namespace attn::mla

TVM_FFI_DLL_EXPORT_TYPED_FUNC(add_in_order, attn::mla::add_in_order);
