// What the kernels that keep a key tile and stream its query tiles have in common.
//
// Their MMAs are transposed: a row is a key, a column a query. An invalid query has a weight of 0, and an invalid key
// spoils only its own row of dK and dV.
#pragma once

#include "params.cuh"
#include "tile.cuh"

namespace attn::vsa {

// The number of a task that no CTA has taken. Called by a whole warp.
__device__ inline int take_task(const Tasks& tasks) {
  return gridDim.x + uniform(lane_id() == 0 ? atomicAdd(&tasks.counters->next_task, 1) : 0);
}

// Task `number`, or if that is void the next one that nobody has taken. Null when none is left.
__device__ inline const Task* find_task(const Tasks& tasks, int number) {
  const int heavy = tasks.counters->heavy;
  for (; number - heavy < tasks.regular_count; number = take_task(tasks)) {
    const Task* task = number < heavy ? tasks.heavy + number : tasks.regular + (number - heavy);
    if (task->tile >= 0) return task;
  }
  return nullptr;
}

// Calls `visit(i, first, second)` with the values for the columns of accumulator elements 2i and 2i + 1.
template <int kWords, class Visit>
__device__ void for_each_pair(const float* values, Visit visit) {
#pragma unroll
  for (int part = 0; part < kWords / 4; ++part) {
    const float4 four = reinterpret_cast<const float4*>(values)[4 * part + lane_id() % 4];
    visit(4 * part, four.x, four.y), visit(4 * part + 1, four.x, four.y);
    visit(4 * part + 2, four.z, four.w), visit(4 * part + 3, four.z, four.w);
  }
}

// P', from S' and the queries' lse.
template <class T, int kWords>
__device__ void to_weights(const float* scores, const Statistics& statistics, float scale_log2,
                           uint32_t (&weights)[kWords]) {
  for_each_pair<kWords>(statistics.lse_log2, [&](int i, float first, float second) {
    weights[i] = pack<T>(fast_exp2(fmaf(scores[2 * i], scale_log2, -first)),
                         fast_exp2(fmaf(scores[2 * i + 1], scale_log2, -second)));
  });
}

// dS' = P' (dP' - delta). It takes the rounded P', for which there are registers.
template <class T, int kWords>
__device__ void to_grad_scores(const uint32_t* weights, const float* grad_weights, const Statistics& statistics,
                               uint32_t (&grad_scores)[kWords]) {
  for_each_pair<kWords>(statistics.delta, [&](int i, float first, float second) {
    const float2 weight = unpack<T>(weights[i]);
    grad_scores[i] = pack<T>(weight.x * (grad_weights[2 * i] - first), weight.y * (grad_weights[2 * i + 1] - second));
  });
}

__device__ inline float4 four_of(const float* sum, int i) {
  return {sum[4 * i], sum[4 * i + 1], sum[4 * i + 2], sum[4 * i + 3]};
}
__device__ inline void add_four(float* sum, int i, float4 x) {
  sum[4 * i] += x.x, sum[4 * i + 1] += x.y, sum[4 * i + 2] += x.z, sum[4 * i + 3] += x.w;
}

// Leaves this warp's sums of a task that is cut into pieces. The last to do so gets the total of all pieces, added in
// their own order, and returns true.
template <int kCount, class... Sums>
__device__ bool join_pieces(const Tasks& tasks, const Task& task, Sums&... sums) {
  const auto for_each_four = [&](int piece, auto visit) {
    float4* partial = tasks.partials + (task.first_partial + piece) * int(sizeof...(Sums) * kCount / 4 * 256);
    partial += threadIdx.x;
#pragma unroll
    for (int i = 0; i < kCount / 4; ++i) ((visit(sums, i, partial), partial += 256), ...);
  };
  for_each_four(task.piece, [](float* sum, int i, float4* partial) { __stcg(partial, four_of(sum, i)); });
  __threadfence();
  __syncwarp();
  int* arrivals = tasks.arrivals + task.first_partial * Tasks::kWarps + threadIdx.x / 32;
  const int pieces = uniform(task.pieces);
  if (uniform(lane_id() == 0 ? atomicAdd(arrivals, 1) : 0) != pieces - 1) return false;
  __threadfence();
#pragma unroll
  for (int i = 0; i < kCount; ++i) ((sums[i] = 0), ...);
#pragma unroll 1
  for (int piece = 0; piece < pieces; ++piece) {
    for_each_four(piece, [](float* sum, int i, const float4* partial) { add_four(sum, i, __ldcg(partial)); });
  }
  return true;
}

}  // namespace attn::vsa
