// A warpgroup of the key-gradient kernel. Its products are transposed: a row is a key, a column a query.
// An invalid query has a weight of 0, and an invalid key spoils only its own row, so nothing is masked.
#pragma once

#include "gradient_store.cuh"
#include "key_memory.cuh"

namespace attn::vsa {

template <class T, int kHeadDim>
class KeyMath {
  using Memory = KeyMemory<kHeadDim>;
  using Sum = float[kHeadDim / 2];

 public:
  __device__ KeyMath(const KeyGradientParams& params, Memory& shared, int group)
      : p_(params), shared_(shared), step_(group) {}

  __device__ void run() {
    for (uint32_t turn = 0;; ++turn) {
      const uint32_t buffer = turn % 2;
      shared_.keys_loaded[buffer].wait(turn / 2 % 2);
      if (uniform(shared_.tasks[buffer].tile) < 0) return;
#pragma unroll
      for (int i = 0; i < kHeadDim / 2; ++i) grad_k_[i] = grad_v_[i] = 0;

      const auto& keys = shared_.keys[buffer];
      keys.k.read(shared_.key_shapes[buffer], k_);
      for (uint32_t size = wait_step(); size != Step::kEnd;) {
        size = size == 2   ? attend<rows_of_class(2)>(keys.v)
               : size == 1 ? attend<rows_of_class(1)>(keys.v)
                           : attend<rows_of_class(0)>(keys.v);
      }
      finish(shared_.tasks[uniform(buffer)]);  // a fresh address, so that none is kept through the loop
      shared_.keys_free[buffer].arrive();
      step_.advance(2);
    }
  }

 private:
  __device__ uint32_t wait_step() {
    shared_.loaded[step_.barrier()].wait(step_.barrier_parity());
    return uniform(shared_.sizes[step_.stage()]);
  }

  // Calls `visit(i, first, second)` with the values for the columns of accumulator elements 2i and 2i + 1.
  template <int kRows, class Visit>
  __device__ static void for_each_pair(const float* values, Visit visit) {
#pragma unroll
    for (int part = 0; part < kRows / 16; ++part) {
      const float4 four = reinterpret_cast<const float4*>(values)[4 * part + lane_id() % 4];
      visit(4 * part, four.x, four.y), visit(4 * part + 1, four.x, four.y);
      visit(4 * part + 2, four.z, four.w), visit(4 * part + 3, four.z, four.w);
    }
  }

  // Folds a loaded query tile of kRows rows into both sums, and waits for the next step.
  //
  // A product is slower with A in shared memory, and there are registers for one of K and V only if S and
  // dP never coexist. So dP starts when P has been rounded, and the other warpgroup fills the gap.
  template <int kRows>
  __device__ uint32_t attend(const Tile<kHeadDim>& v) {
    const uint32_t stage = step_.stage();
    const Tile<kHeadDim>&q = shared_.stages[stage].q, &grad_out = shared_.stages[stage].grad_out;
    const Statistics& statistics = shared_.statistics[stage];

    float scores[kRows / 2];
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kHeadDim / 16; ++step) {
      wgmma::multiply<T, wgmma::Major::K>(scores, k_ + 4 * step, q.channels(step), step > 0);
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    wgmma::pin(scores);
    uint32_t weights[kRows / 4];
    for_each_pair<kRows>(statistics.lse_log2, [&](int i, float first, float second) {
      weights[i] = pack<T>(fast_exp2(fmaf(scores[2 * i], p_.scale_log2, -first)),
                           fast_exp2(fmaf(scores[2 * i + 1], p_.scale_log2, -second)));
    });

    float grad_weights[kRows / 2];
    wgmma::pin(weights);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kHeadDim / 16; ++step) {
      wgmma::multiply_shared<T>(grad_weights, v.channels(step), grad_out.channels(step), step > 0);
    }
    cute::warpgroup_commit_batch();
    accumulate(grad_v_, weights, grad_out);

    cute::warpgroup_wait<1>();
    wgmma::pin(grad_weights);
    uint32_t grad_scores[kRows / 4];
    for_each_pair<kRows>(statistics.delta, [&](int i, float first, float second) {
      const float2 weight = unpack<T>(weights[i]);
      grad_scores[i] = pack<T>(weight.x * (grad_weights[2 * i] - first), weight.y * (grad_weights[2 * i + 1] - second));
    });
    accumulate(grad_k_, grad_scores, q);

    step_.advance(2);
    cute::warpgroup_wait<0>();
    wgmma::pin(grad_k_);
    wgmma::pin(grad_v_);
    shared_.free[stage].arrive();
    return wait_step();
  }

  template <int kWords>
  __device__ static void accumulate(Sum& sum, uint32_t (&factors)[kWords], const Tile<kHeadDim>& tile) {
    wgmma::pin(factors);
    wgmma::pin(sum);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kWords / 4; ++step) {
      wgmma::multiply<T, wgmma::Major::MN>(sum, factors + 4 * step, tile.rows(step), true);
    }
    cute::warpgroup_commit_batch();
  }

  __device__ static float4 four_of(const Sum& sum, int i) {
    return {sum[4 * i], sum[4 * i + 1], sum[4 * i + 2], sum[4 * i + 3]};
  }
  __device__ static void add_four(Sum& sum, int i, float4 x) {
    sum[4 * i] += x.x, sum[4 * i + 1] += x.y, sum[4 * i + 2] += x.z, sum[4 * i + 3] += x.w;
  }

  // The first warpgroup completes and stores dK, the second dV.
  __device__ void finish(const Task& task) {
    const uint32_t group = threadIdx.x / 128, thread = threadIdx.x % 128;
    Sum &kept = grad_k_, &given = grad_v_;
    if (group) {
#pragma unroll
      for (int i = 0; i < kHeadDim / 2; ++i) cuda::std::swap(kept[i], given[i]);
    }
#pragma unroll
    for (int i = 0; i < kHeadDim / 8; ++i) shared_.stages[step_.stage()].sum[i][thread] = four_of(given, i);
    if (thread == 0) shared_.handed_over[group] = step_.stage();
    asm volatile("bar.sync 1, 256;" ::: "memory");
    const uint32_t theirs = shared_.handed_over[group ^ 1];
#pragma unroll
    for (int i = 0; i < kHeadDim / 8; ++i) add_four(kept, i, shared_.stages[theirs].sum[i][thread]);
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    asm volatile("bar.sync 1, 256;" ::: "memory");
    shared_.free[step_.stage()].arrive();

    if (uniform(task.pieces) > 1 && !join_pieces(task, kept)) return;
    int batch, kv_head;
    p_.kv_heads(batch, kv_head, task.row);
    store_gradient<T>(kept, group ? 1 : p_.scale, group ? p_.grad_v : p_.grad_k, p_.keys, batch, kv_head, task.tile);
  }

  // Leaves this warp's part of a split key tile. The last to do so adds all of them, in their own order.
  __device__ bool join_pieces(const Task& task, Sum& sum) const {
    const auto partial = [&](int piece, int i) {
      return p_.tasks.partials + ((task.first_partial + piece) * (kHeadDim / 8) + i) * 256 + threadIdx.x;
    };
#pragma unroll
    for (int i = 0; i < kHeadDim / 8; ++i) __stcg(partial(task.piece, i), four_of(sum, i));
    __threadfence();
    __syncwarp();
    int* arrivals = p_.tasks.arrivals + task.first_partial * Tasks::kWarps + threadIdx.x / 32;
    const int pieces = uniform(task.pieces);
    if (uniform(lane_id() == 0 ? atomicAdd(arrivals, 1) : 0) != pieces - 1) return false;
    __threadfence();
#pragma unroll
    for (float& x : sum) x = 0;
#pragma unroll 1
    for (int piece = 0; piece < pieces; ++piece) {
#pragma unroll
      for (int i = 0; i < kHeadDim / 8; ++i) add_four(sum, i, __ldcg(partial(piece, i)));
    }
    return true;
  }

  const KeyGradientParams& p_;
  Memory& shared_;
  Step step_;
  Sum grad_k_, grad_v_;
  uint32_t k_[kHeadDim / 4];
};

}  // namespace attn::vsa
