// Joins the splits of each row. A thread takes four channels.
#include "params.cuh"

namespace attn::fwd {
namespace {

constexpr int kThreads = 128;

struct MergeParams {
  Results results;
  int64_t rows;
};

template <class T>
__global__ void __launch_bounds__(kThreads) attention_merge(const __grid_constant__ MergeParams p) {
  const Results& results = p.results;
  const int64_t number = int64_t{blockIdx.x} * kThreads + threadIdx.x, row = number / (results.dim / 4);
  if (row >= p.rows) return;
  const int channel = number % (results.dim / 4) * 4;
  const float* lse = results.partial_lse + row * results.splits;
  const float* parts = results.partial_out + row * results.splits * results.dim + channel;

  // The time goes into waiting for loads, so a batch is under way at once.
  constexpr int kBatch = 16;
  float offset = kNoOffset, total = 0;
  float4 sum{};
  for (int first = 0; first < results.splits; first += kBatch) {
    float sizes[kBatch], top = offset;
    float4 batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const bool exists = first + i < results.splits;
      sizes[i] = exists ? lse[first + i] : -kInfinity;
      batch[i] = exists ? *reinterpret_cast<const float4*>(parts + (first + i) * results.dim) : float4{};
      top = fmaxf(top, sizes[i]);
    }

    // Rescale the sums to the largest lse so far, and add the batch.
    const float kept = fast_exp2(offset - top);
    offset = top, total *= kept, sum = {sum.x * kept, sum.y * kept, sum.z * kept, sum.w * kept};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float weight = fast_exp2(sizes[i] - top);
      total += weight;
      sum = {fmaf(weight, batch[i].x, sum.x), fmaf(weight, batch[i].y, sum.y), fmaf(weight, batch[i].z, sum.z),
             fmaf(weight, batch[i].w, sum.w)};
    }
  }

  // Normalise, with the sink, and store.
  const Ending ending(offset, total, results.sink ? results.sink[row % results.heads] * kLog2e : -kInfinity);
  const float m = ending.multiplier;
  *reinterpret_cast<uint2*>(results.out + row * results.dim + channel) = {pack<T>(sum.x * m, sum.y * m),
                                                                          pack<T>(sum.z * m, sum.w * m)};
  if (results.lse && channel == 0) results.lse[row] = ending.lse / kLog2e;
}

}  // namespace

template <class T>
void launch_merge(const Target& target, int64_t rows, const Results& results) {
  launch<attention_merge<T>, kThreads, 0>(target, divide_up(rows * results.dim / 4, kThreads),
                                          MergeParams{results, rows});
}

template void launch_merge<cutlass::half_t>(const Target&, int64_t, const Results&);
template void launch_merge<cutlass::bfloat16_t>(const Target&, int64_t, const Results&);

}  // namespace attn::fwd
