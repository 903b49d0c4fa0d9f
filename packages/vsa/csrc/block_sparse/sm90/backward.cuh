// The gradients of q, k and v in one pass, SM90: five MMAs for a pair of tiles. A persistent CTA takes one task at a
// time: two neighbouring key tiles, which stay put while the query tiles that list either stream past. dQ is added to
// fp32 sums in global memory, once for both key tiles. The order of those additions, and so the last bit, varies.
//
//   Warps  Role             Regs  Work
//   0-7    key consumers    208   a key tile for each warpgroup: S' = K Q^T, dP' = V dO^T, dV += P' dO,
//                                 dS' = P' (dP' - delta), dK += dS' Q
//   8      producer         32    takes tasks, walks their readers, and issues TMA; see backward_pipeline.cuh
//   12-15  query consumer   64    dQ = dS K, which TMA adds to the sums
//
//   Barrier          Signalled by    Awaited by      Arrivals   Meaning
//   keys_loaded      producer        all consumers   2 + bytes  a task is published, with its K and its V
//   keys_free        all consumers   producer        384        K and V have been read
//   loaded[s]        producer        all consumers   1 + bytes  stage s has its Q, dO and statistics
//   free[s]          all consumers   producer        384        stage s has been read, or passed over
//   scores_ready[g]  key consumer g  query consumer  128        its dS' is in shared memory
//   scores_free[g]   query consumer  key consumer g  128        that has been read
//
// Shared memory at D = 128: 64 KiB of K and V, 3 stages of 32 KiB, and 32 KiB each for dS' and for dQ on its way out.
#pragma once

#include <cuda/ptx>
#include <cutlass/arch/reg_reconfig.h>

#include "backward_epilogue.cuh"
#include "backward_pipeline.cuh"

namespace attn::vsa {

template <class T, int kHeadDim>
class KeyTileConsumer {
 public:
  __device__ KeyTileConsumer(const BackwardParams& params, BackwardMemory<kHeadDim>& shared, int group)
      : p_(params), shared_(shared), group_(group) {}

  __device__ void run() {
    for (uint32_t turn = 0;; turn ^= 1) {
      shared_.keys_loaded.wait(turn);
      if (uniform(shared_.tasks[turn].tile) < 0) return;
#pragma unroll
      for (int i = 0; i < kHeadDim / 2; ++i) grad_k_[i] = grad_v_[i] = 0;
      const Shape shape{uniform(shared_.key_shapes[group_].bits)};
      is_full_ = shape.content() == kTile;
      shared_.k[group_].clear_unloaded(shape);

      // Mainloop.
      for (bool is_over = false; !is_over; stage_.advance()) {
        shared_.loaded[stage_.index].wait(stage_.parity);
        const StageInfo info{0, uniform(shared_.infos[stage_.index].size_and_takers)};
        is_over = !info.takers();
        if (info.takers() >> group_ & 1) {
          info.size() == 2   ? attend<rows_of_class(2)>()
          : info.size() == 1 ? attend<rows_of_class(1)>()
                             : attend<rows_of_class(0)>();
        }
        shared_.free[stage_.index].arrive();
      }

      // The next K and V load during the epilogue.
      cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
      shared_.keys_free.arrive();
      epilogue(shared_.tasks[uniform(turn)]);  // a fresh address, so that none is kept through the loop
    }
  }

 private:
  // Folds a loaded query tile of kRows rows into both sums.
  template <int kRows>
  __device__ void attend() {
    const Tile<kHeadDim>&q = shared_.stages[stage_.index].q, &grad_out = shared_.stages[stage_.index].grad_out;
    const Statistics& statistics = shared_.statistics[stage_.index];

    // S' = K Q^T, and P'.
    float scores[kRows / 2];
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kHeadDim / 16; ++step) {
      wgmma::mma_ss<T>(scores, shared_.k[group_].channels(step), q.channels(step), step > 0);
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    wgmma::pin(scores);
    uint32_t weights[kRows / 4];
    to_weights<T>(scores, statistics, p_.scale_log2, weights);

    // dP' = V dO^T, and dV += P' dO. With a fence of its own for dV, ptxas would start dP' beside S', and spill.
    float grad_weights[kRows / 2];
    wgmma::pin(weights);
    wgmma::pin(grad_v_);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kHeadDim / 16; ++step) {
      wgmma::mma_ss<T>(grad_weights, shared_.v[group_].channels(step), grad_out.channels(step), step > 0);
    }
    cute::warpgroup_commit_batch();
#pragma unroll
    for (int step = 0; step < kRows / 16; ++step) {
      wgmma::mma_rs<T, wgmma::Major::MN>(grad_v_, weights + 4 * step, grad_out.rows(step), true);
    }
    cute::warpgroup_commit_batch();

    // dS', and dK += dS' Q. While that runs, dS' goes to the query consumer.
    cute::warpgroup_wait<1>();
    wgmma::pin(grad_weights);
    uint32_t grad_scores[kRows / 4];
    to_grad_scores<T>(weights, grad_weights, statistics, grad_scores);
    if (!is_full_) drop_invalid_keys(grad_scores);
    accumulate<T>(grad_k_, grad_scores, q);
    hand_over(grad_scores);

    cute::warpgroup_wait<0>();
    wgmma::pin(grad_k_);
    wgmma::pin(grad_v_);
  }

  // dQ is a sum over the keys, to which an invalid one must add exactly 0.
  template <int kWords>
  __device__ void drop_invalid_keys(uint32_t (&words)[kWords]) const {
    const uint32_t thread = fresh_thread(), row = thread % 128 / 32 * 16 + thread % 32 / 4;
    const Shape shape = shared_.key_shapes[group_];
    const uint32_t valid = row < rows_of_class(shape.size()) ? p_.keys.valid_rows(shape) >> row : 0;
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i] = valid >> i % 2 * 8 & 1 ? words[i] : 0;
  }

  template <int kWords>
  __device__ void hand_over(const uint32_t (&words)[kWords]) {
    const uint32_t thread = fresh_thread(), row = thread % 128 / 32 * 16 + thread % 16;
    shared_.scores_free[group_][scores_.index].wait(scores_.parity ^ 1);
#pragma unroll
    for (int step = 0; step < kWords / 4; ++step) {
      shared_.grad_scores[group_][scores_.index].store(row, 2 * step + thread % 32 / 16, words + 4 * step);
    }
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    shared_.scores_ready[group_][scores_.index].arrive();
    scores_.advance();
  }

  __device__ void epilogue(const Task& task) {
    const int tile = 2 * uniform(task.tile) + group_;
    if (tile >= p_.keys.tiles) return;
    if (uniform(task.pieces) > 1 && !join_pieces<kHeadDim / 2>(p_.tasks, task, grad_k_, grad_v_)) return;
    int batch, kv_head;
    p_.kv_heads(batch, kv_head, task.row);
    gradient_epilogue<T>(grad_k_, p_.scale, p_.grad_k, p_.keys, batch, kv_head, tile);
    gradient_epilogue<T>(grad_v_, 1, p_.grad_v, p_.keys, batch, kv_head, tile);
  }

  const BackwardParams& p_;
  BackwardMemory<kHeadDim>& shared_;
  int group_;
  bool is_full_;
  StageCursor stage_;
  Cursor<kScoreBuffers> scores_;
  float grad_k_[kHeadDim / 2], grad_v_[kHeadDim / 2];
};

template <class T, int kHeadDim>
class QueryTileConsumer {
 public:
  __device__ QueryTileConsumer(const BackwardParams& params, BackwardMemory<kHeadDim>& shared, int warp)
      : p_(params), shared_(shared), warp_(warp) {}

  __device__ void run() {
    for (uint32_t turn = 0;; turn ^= 1) {
      shared_.keys_loaded.wait(turn);
      if (uniform(shared_.tasks[turn].tile) < 0) break;
      for (StageInfo info = next_info(); info.takers(); info = next_info()) {
        info.takers() == 3 ? add<2>(info, 0) : add<1>(info, info.takers() - 1);
      }
      shared_.keys_free.arrive();
    }
    cuda::ptx::cp_async_bulk_wait_group(cuda::ptx::n32_t<0>{});
  }

 private:
  // Of a stage it needs nothing else.
  __device__ StageInfo next_info() {
    shared_.loaded[stage_.index].wait(stage_.parity);
    const StageInfo seen = shared_.infos[stage_.index], info{uniform(seen.slab), uniform(seen.size_and_takers)};
    shared_.free[stage_.index].arrive();
    stage_.advance();
    return info;
  }

  // Adds what kTiles key tiles, from `first` on, give to one query tile. There are registers for one panel at a time.
  template <int kTiles>
  __device__ void add(StageInfo info, uint32_t first) {
    uint32_t buffers[kTiles];
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      const uint32_t count = counts_ >> 4 * (first + i);
      buffers[i] = count % kScoreBuffers;
      shared_.scores_ready[first + i][buffers[i]].wait(count / kScoreBuffers % 2);
    }
    counts_ = (counts_ + (kTiles == 2 ? 0x11 : 1 << 4 * first)) & 0x33;
#pragma unroll
    for (int panel = 0; panel < kHeadDim / kPanel; ++panel) {
      // dQ = dS K.
      float grad_q[kPanel / 2];
      cute::warpgroup_arrive();
#pragma unroll
      for (int step = 0; step < 4 * kTiles; ++step) {
        const uint32_t group = first + step / 4;
        const uint64_t k = wgmma::advance(shared_.k[group].rows(step % 4), panel * kPanelBytes);
        wgmma::mma_ss<T, wgmma::Major::MN, wgmma::Major::MN>(
            grad_q, shared_.grad_scores[group][buffers[step / 4]].rows(step % 4), k, step > 0);
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<0>();
      wgmma::pin(grad_q);
      if (panel == kHeadDim / kPanel - 1) {
#pragma unroll
        for (int i = 0; i < kTiles; ++i) shared_.scores_free[first + i][buffers[i]].arrive();
      }

      // The rows beyond a partial query tile hold garbage, and have no slab.
      if (warp_ * kSlabRows < rows_of_class(info.size())) send(grad_q, info.slab + warp_, panel);
    }
  }

  __device__ void send(const float (&grad_q)[kPanel / 2], int slab, int panel) {
    auto& outgoing = shared_.outgoing[outgoing_.index][warp_];
    outgoing_.advance();
    cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<kOutgoingPanels - 1>{});
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kPanel / 8; ++i) outgoing[i][lane_id()] = four_of(grad_q, i);
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    __syncwarp();
    if (cute::elect_one_sync()) {
      float* sums = p_.sums.slabs + (int64_t{slab} * kHeadDim + panel * kPanel) * kSlabRows;
      cuda::ptx::cp_reduce_async_bulk(cuda::ptx::space_global, cuda::ptx::space_shared, cuda::ptx::op_add, sums,
                                      &outgoing[0][0].x, sizeof(outgoing));
      cuda::ptx::cp_async_bulk_commit_group();
    }
  }

  const BackwardParams& p_;
  BackwardMemory<kHeadDim>& shared_;
  int warp_;
  StageCursor stage_;
  Cursor<kOutgoingPanels> outgoing_;
  uint32_t counts_ = 0;  // of the dS' that each key consumer has handed over, modulo 4, in four bits each
};

inline constexpr int kBackwardThreads = 4 * 128, kKeyRegisters = 208, kQueryRegisters = 64,
                     kBackwardProducerRegisters = 32;
static_assert(128 * (2 * kKeyRegisters + kQueryRegisters + kBackwardProducerRegisters) <= 65536,
              "an SM has 64K registers");

template <class T, int kHeadDim>
__global__ void __launch_bounds__(kBackwardThreads, 1) block_sparse_backward(const __grid_constant__ BackwardParams p) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<BackwardMemory<kHeadDim>*>(memory);
  const int warp = uniform(threadIdx.x / 32);

  shared.init();
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  __syncthreads();

  if (warp < 8) {
    cutlass::arch::warpgroup_reg_alloc<kKeyRegisters>();
    KeyTileConsumer<T, kHeadDim>(p, shared, warp / 4).run();
  } else if (warp < 12) {
    cutlass::arch::warpgroup_reg_dealloc<kBackwardProducerRegisters>();
    if (warp == 8) BackwardProducer<kHeadDim>(p, shared).run();
  } else {
    cutlass::arch::warpgroup_reg_dealloc<kQueryRegisters>();
    QueryTileConsumer<T, kHeadDim>(p, shared, warp - 12).run();
  }
}

// The postprocess: a warpgroup reads one query tile's sums back into an accumulator, and stores them as dq.
template <class T, int kHeadDim>
__global__ void __launch_bounds__(128) store_query_sums(const __grid_constant__ BackwardParams p) {
  const int tile = blockIdx.x % p.queries.tiles, flat_head = blockIdx.x / p.queries.tiles, warp = threadIdx.x / 32;
  const int64_t slab = flat_head * p.sums.slabs_per_head + __ldg(p.sums.first_slabs + tile) + warp;
  float grad_q[kHeadDim / 2] = {};
  if (warp * kSlabRows < rows_of_class(p.queries.place(tile).shape.size())) {
    const float4* sums = reinterpret_cast<const float4*>(p.sums.slabs + slab * kSlabRows * kHeadDim) + lane_id();
#pragma unroll
    for (int i = 0; i < kHeadDim / 8; ++i) add_four(grad_q, i, __ldcs(sums + 32 * i));
  }
  const int heads = p.kv_heads.divisor * p.heads_per_kv_head;
  gradient_epilogue<T>(grad_q, p.scale, p.grad_q, p.queries, flat_head / heads, flat_head % heads, tile);
}

template <class T, int kHeadDim>
void launch_backward(const Target& target, int blocks, int flat_heads, const BackwardParams& params) {
  launch<block_sparse_backward<T, kHeadDim>, kBackwardThreads, sizeof(BackwardMemory<kHeadDim>)>(target, blocks,
                                                                                                 params);
  launch<store_query_sums<T, kHeadDim>, 128, 0>(target, flat_heads * params.queries.tiles, params);
}

}  // namespace attn::vsa
