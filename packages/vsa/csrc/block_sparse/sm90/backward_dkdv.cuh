// The gradients of k and v, SM90. A persistent CTA takes one task at a time: a key tile, which stays put
// while the query tiles that list it stream past in ascending order. Two consumer warpgroups take those in
// turn and add their sums at the end, so the bits do not depend on timing.
//
//   Warps  Role      Regs  Work
//   0-7    consumer  240   S' = K Q^T, dP' = V dO^T, dV += P' dO, dS' = P' (dP' - delta), dK += dS' Q
//   8      producer  24    takes tasks, walks their readers, and issues TMA
//
//   Barrier         Signalled by   Awaited by     Arrivals   Meaning
//   keys_loaded[i]  producer       consumer       1 + bytes  buffer i holds a task, its K and its V
//   keys_free[i]    consumer       producer       256        the task is done
//   loaded[n]       producer       one warpgroup  1 + bytes  step n has its Q, dO and statistics
//   free[s]         one warpgroup  producer       128        stage s has been read
//
// A task ends with an empty step for each warpgroup, through whose stage it hands the other one a sum.
// Shared memory at D = 128: 2 key buffers and 5 stages of 32 KiB each.
#pragma once

#include <cuda/ptx>
#include <cutlass/arch/reg_reconfig.h>

#include "backward_epilogue.cuh"
#include "backward_steps.cuh"

#include <cute/arch/cluster_sm90.hpp>

namespace attn::vsa {

// A place in the endless sequence of steps. Even ones go to one warpgroup and odd ones to the other.
class Step {
 public:
  static constexpr uint32_t kStages = 5;
  // Each warpgroup sees only every other lap of a stage, so a stage has a `loaded` barrier for each.
  static constexpr uint32_t kBarriers = 2 * kStages;
  static constexpr uint32_t kEnd = kSizeClasses;  // instead of a size class: the task is over

  __device__ explicit Step(uint32_t first) : barrier_(first) {}

  __device__ void advance(uint32_t steps) {
    barrier_ += steps;
    if (barrier_ >= kBarriers) barrier_ -= kBarriers, parity_ ^= 1;
  }
  __device__ uint32_t barrier() const { return barrier_; }
  __device__ uint32_t barrier_parity() const { return parity_; }
  __device__ uint32_t stage() const { return barrier_ - kStages * stage_parity(); }
  __device__ uint32_t stage_parity() const { return barrier_ >= kStages; }

 private:
  uint32_t barrier_, parity_ = 0;
};

template <int kHeadDim>
struct KeyMemory {
  struct Keys {
    Tile<kHeadDim> k, v;
  };
  union Stage {
    struct {
      Tile<kHeadDim> q, grad_out;
    };
    float4 sum[kHeadDim / 8][128];
  };
  static_assert(sizeof(Stage) == 2 * sizeof(Tile<kHeadDim>), "a warpgroup's fp32 sum fits into one stage");

  Keys keys[2];
  Stage stages[Step::kStages];
  Statistics statistics[Step::kStages];
  Task tasks[2];
  Shape key_shapes[2];
  uint32_t sizes[Step::kStages];
  uint32_t handed_over[2];  // the stage in which each warpgroup has left a sum
  Barrier keys_loaded[2], keys_free[2], loaded[Step::kBarriers], free[Step::kStages];

  // Called by the whole CTA.
  __device__ void init() {
    const uint32_t i = threadIdx.x;
    if (i < 2) keys_loaded[i].init(1), keys_free[i].init(256);
    if (i < Step::kBarriers) loaded[i].init(1);
    if (i < Step::kStages) free[i].init(128);
  }
};

// The producer warp, which issues TMA.
template <int kHeadDim>
class KeyProducer {
 public:
  __device__ KeyProducer(const KeyGradientParams& params, KeyMemory<kHeadDim>& shared) : p_(params), shared_(shared) {}

  __device__ void run() {
    int number = blockIdx.x;
    for (uint32_t turn = 0;; ++turn) {
      const uint32_t buffer = turn % 2;

      // Take a task, and publish it in a free buffer. A tile of -1 stops the consumers.
      const Task* source = find_task(p_.tasks, number);
      Task& task = shared_.tasks[buffer];
      shared_.keys_free[buffer].wait(~(turn / 2) & 1);
      if (lane_id() == 0) task = source ? *source : Task{.tile = -1};
      __syncwarp();
      if (!source) {
        shared_.keys_loaded[buffer].arrive_if(lane_id() == 0);
        return;
      }

      // Load its K and V.
      int batch, kv_head;
      p_.kv_heads(batch, kv_head, uniform(task.row));
      const Place place = p_.keys.place(task.tile);
      if (lane_id() == 0) {
        Barrier& loaded = shared_.keys_loaded[buffer];
        shared_.key_shapes[buffer] = place.shape;
        loaded.arrive_expecting(2 * Tile<kHeadDim>::bytes(place.shape));
        shared_.keys[buffer].k.load(p_.k, place, p_.k.plane(batch, kv_head), loaded);
        shared_.keys[buffer].v.load(p_.v, place, p_.v.plane(batch, kv_head), loaded);
      }

      // Stream its query tiles.
      const int tiles = uniform(place.shape.content() ? task.count << p_.queries.tile_shift : 0);
#pragma unroll 1
      for (int first = 0; first < tiles; first += 32) load_queries(task, batch, kv_head, first + lane_id(), tiles);

      // End the task with an empty step for each warpgroup.
#pragma unroll 1
      for (int group = 0; group < 2; ++group) {
        shared_.free[step_.stage()].wait(step_.stage_parity() ^ 1);
        // Electing joins the warp, so that no lane is still waiting when the stage's next phase completes.
        if (cute::elect_one_sync()) {
          shared_.sizes[step_.stage()] = Step::kEnd;
          shared_.loaded[step_.barrier()].arrive();
        }
        step_.advance(1);
      }
      number = take_task(p_.tasks);
    }
  }

 private:
  // Each lane locates one of the task's query tiles, and then issues its loads in turn.
  __device__ void load_queries(const Task& task, int batch, int kv_head, int position, int tiles) {
    Place place{};
    int head = 0, tile = 0;
    if (position < tiles) {
      const int shift = p_.queries.tile_shift, reader = task.first + (position >> shift);
      int block;
      if (reader < p_.dense_readers) {
        p_.dense_blocks(head, block, reader);
      } else {
        const int* readers = p_.tasks.readers + task.row * p_.tasks.readers_per_row + task.readers_start;
        p_.q_blocks(head, block, __ldg(readers + reader - p_.dense_readers));
      }
      head += kv_head * p_.heads_per_kv_head;
      tile = (block << shift) + (position & ((1 << shift) - 1));
      if (tile < p_.queries.tiles) place = p_.queries.place(tile);
    }

    for (uint32_t lanes = __ballot_sync(kWholeWarp, place.shape.content()); lanes; lanes &= lanes - 1) {
      const int lane = __ffs(lanes) - 1;
      const auto of_lane = [&](auto value) { return __shfl_sync(kWholeWarp, value, lane); };
      const Place next{{of_lane(place.shape.bits)}, of_lane(place.x), of_lane(place.y), of_lane(place.z_and_map)};
      const int next_head = of_lane(head), flat_head = batch * p_.kv_heads.divisor * p_.heads_per_kv_head + next_head;
      const int flat_tile = flat_head * p_.queries.tiles + of_lane(tile);
      const uint32_t stage = step_.stage();
      shared_.free[stage].wait(step_.stage_parity() ^ 1);
      if (cute::elect_one_sync()) {
        Barrier& loaded = shared_.loaded[step_.barrier()];
        shared_.sizes[stage] = next.shape.size();
        loaded.arrive_expecting(2 * Tile<kHeadDim>::bytes(next.shape) + sizeof(Statistics));
        shared_.stages[stage].q.load(p_.q, next, p_.q.plane(batch, next_head), loaded);
        shared_.stages[stage].grad_out.load(p_.grad_out, next, p_.grad_out.plane(batch, next_head), loaded);
        cute::SM90_BULK_COPY_G2S::copy(p_.statistics + flat_tile, loaded.handle(), shared_.statistics + stage,
                                       sizeof(Statistics));
      }
      step_.advance(1);
    }
  }

  const KeyGradientParams& p_;
  KeyMemory<kHeadDim>& shared_;
  Step step_{0};
};

// A consumer warpgroup.
template <class T, int kHeadDim>
class KeyConsumer {
  using Memory = KeyMemory<kHeadDim>;
  using Sum = float[kHeadDim / 2];

 public:
  __device__ KeyConsumer(const KeyGradientParams& params, Memory& shared, int group)
      : p_(params), shared_(shared), step_(group) {}

  __device__ void run() {
    for (uint32_t turn = 0;; ++turn) {
      const uint32_t buffer = turn % 2;
      shared_.keys_loaded[buffer].wait(turn / 2 % 2);
      if (uniform(shared_.tasks[buffer].tile) < 0) return;
#pragma unroll
      for (int i = 0; i < kHeadDim / 2; ++i) grad_k_[i] = grad_v_[i] = 0;

      // Mainloop: K stays in registers, and V in shared memory.
      const auto& keys = shared_.keys[buffer];
      keys.k.read(shared_.key_shapes[buffer], k_);
      for (uint32_t size = wait_step(); size != Step::kEnd;) {
        size = size == 2   ? attend<rows_of_class(2)>(keys.v)
               : size == 1 ? attend<rows_of_class(1)>(keys.v)
                           : attend<rows_of_class(0)>(keys.v);
      }
      epilogue(shared_.tasks[uniform(buffer)]);  // a fresh address, so that none is kept through the loop
      shared_.keys_free[buffer].arrive();
      step_.advance(2);
    }
  }

 private:
  __device__ uint32_t wait_step() {
    shared_.loaded[step_.barrier()].wait(step_.barrier_parity());
    return uniform(shared_.sizes[step_.stage()]);
  }

  // Folds a loaded query tile of kRows rows into both sums, and waits for the next step.
  //
  // An MMA is slower with A in shared memory, and there are registers for one of K and V only if S and
  // dP never coexist. So dP starts when P has been rounded, and the other warpgroup fills the gap.
  template <int kRows>
  __device__ uint32_t attend(const Tile<kHeadDim>& v) {
    const uint32_t stage = step_.stage();
    const Tile<kHeadDim>&q = shared_.stages[stage].q, &grad_out = shared_.stages[stage].grad_out;
    const Statistics& statistics = shared_.statistics[stage];

    // S' = K Q^T.
    float scores[kRows / 2];
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kHeadDim / 16; ++step) {
      wgmma::mma_rs<T, wgmma::Major::K>(scores, k_ + 4 * step, q.channels(step), step > 0);
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    wgmma::pin(scores);

    // P', from the queries' lse.
    uint32_t weights[kRows / 4];
    to_weights<T>(scores, statistics, p_.scale_log2, weights);

    // dP' = V dO^T, and dV += P' dO.
    float grad_weights[kRows / 2];
    wgmma::pin(weights);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kHeadDim / 16; ++step) {
      wgmma::mma_ss<T>(grad_weights, v.channels(step), grad_out.channels(step), step > 0);
    }
    cute::warpgroup_commit_batch();
    accumulate<T>(grad_v_, weights, grad_out);

    // dS' = P' (dP' - delta), and dK += dS' Q.
    cute::warpgroup_wait<1>();
    wgmma::pin(grad_weights);
    uint32_t grad_scores[kRows / 4];
    to_grad_scores<T>(weights, grad_weights, statistics, grad_scores);
    accumulate<T>(grad_k_, grad_scores, q);

    // Release the stage once both sums have read it.
    step_.advance(2);
    cute::warpgroup_wait<0>();
    wgmma::pin(grad_k_);
    wgmma::pin(grad_v_);
    shared_.free[stage].arrive();
    return wait_step();
  }

  // The first warpgroup completes and stores dK, the second dV.
  __device__ void epilogue(const Task& task) {
    const uint32_t group = threadIdx.x / 128, thread = threadIdx.x % 128;
    Sum &kept = grad_k_, &given = grad_v_;
    if (group) {
#pragma unroll
      for (int i = 0; i < kHeadDim / 2; ++i) cuda::std::swap(kept[i], given[i]);
    }

    // Each warpgroup hands the other its half of the other sum, through shared memory.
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

    if (uniform(task.pieces) > 1 && !join_pieces<kHeadDim / 2>(p_.tasks, task, kept)) return;
    int batch, kv_head;
    p_.kv_heads(batch, kv_head, task.row);
    gradient_epilogue<T>(kept, group ? 1 : p_.scale, group ? p_.grad_v : p_.grad_k, p_.keys, batch, kv_head, task.tile);
  }

  const KeyGradientParams& p_;
  Memory& shared_;
  Step step_;
  Sum grad_k_, grad_v_;
  uint32_t k_[kHeadDim / 4];
};

inline constexpr int kKeyGradientThreads = 3 * 128, kKeyConsumerRegisters = 240, kKeyProducerRegisters = 24;
static_assert(128 * (2 * kKeyConsumerRegisters + kKeyProducerRegisters) <= 65536, "an SM has 64K registers");

template <class T, int kHeadDim>
__global__ void __launch_bounds__(kKeyGradientThreads, 1)
    block_sparse_key_gradients(const __grid_constant__ KeyGradientParams p) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<KeyMemory<kHeadDim>*>(memory);
  const int warp = uniform(threadIdx.x / 32);

  shared.init();
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  __syncthreads();

  if (warp < 8) {
    cutlass::arch::warpgroup_reg_alloc<kKeyConsumerRegisters>();
    KeyConsumer<T, kHeadDim>(p, shared, warp / 4).run();
  } else {
    cutlass::arch::warpgroup_reg_dealloc<kKeyProducerRegisters>();
    if (warp == 8) KeyProducer<kHeadDim>(p, shared).run();
  }
}

template <class T, int kHeadDim>
void launch_key_gradients(const Target& target, int blocks, const KeyGradientParams& params) {
  static_assert(sizeof(KeyMemory<kHeadDim>) <= 227 * 1024, "a Hopper block has 227 KiB of shared memory");
  launch<block_sparse_key_gradients<T, kHeadDim>, kKeyGradientThreads, sizeof(KeyMemory<kHeadDim>)>(target, blocks,
                                                                                                    params);
}

}  // namespace attn::vsa
