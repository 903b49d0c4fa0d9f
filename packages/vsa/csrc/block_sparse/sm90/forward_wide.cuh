// Block-sparse attention forward for blocks of 128 and 256 at D = 128, SM90. A persistent CTA computes 128 query rows,
// which share one list, against 128 keys at a time. An empty list yields out = 0, lse = -inf.
//
//   Warps  Role      Regs  Work
//   0-7    consumer   232  64 rows for each warpgroup, with Q in registers: S = Q K^T, softmax, O += P V
//   8      producer    40  reads the lists, and issues TMA. Q travels through the K stages
//
//   Barrier         Signalled by        Awaited by  Arrivals   Meaning
//   loaded[K|V][s]  producer            consumers   1 + bytes  stage s holds its next tile, and `contents[s]` names it
//   free[K|V][s]    each consumer warp  producer    8          stage s has been read
//   turn[c]         the other consumer  consumer c  named      consumer c may issue its MMAs
//
// A consumer issues the next tile's Q K^T together with the last tile's P V, and exponentiates while the other one's
// MMAs run. Shared memory: 4 K and 3 V stages of 32 KiB.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <cuda/ptx>

#include "attn/common/cache_hints.cuh"
#include "accumulator.cuh"
#include "attn/sm90/barrier.cuh"
#include "attn/sm90/panel.cuh"
#include "block_sparse/common/cursor.cuh"
#include "params.cuh"

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

namespace attn::vsa::wide {

inline constexpr int kHeadDim = 128, kPanels = kHeadDim / kPanel, kConsumerWarps = kWideTile / 16;
inline constexpr int kThreads = 32 * kConsumerWarps + 128, kRegisters = 232, kProducerRegisters = 40;
static_assert(32 * kConsumerWarps * kRegisters + 128 * kProducerRegisters <= 65536, "an SM has 64K registers");

using Stage = Panel<kWideTile>[kPanels];

template <uint32_t kStages>
struct Ring {
  Barrier loaded[kStages], free[kStages];

  __device__ void init(int stage) { loaded[stage].init(1), free[stage].init(kConsumerWarps); }
};

inline constexpr int kKeyStages = 4, kValueStages = 3;
// What a K stage holds: so many valid keys, which are its last rows; the complement of an item, for its Q; or this.
inline constexpr int kNoMoreItems = 0;

struct Memory {
  Stage k[kKeyStages], v[kValueStages];
  Ring<kKeyStages> keys;
  Ring<kValueStages> values;
  int contents[kKeyStages];
};
static_assert(sizeof(Memory) <= 227 * 1024, "a Hopper block has 227 KiB of shared memory");

// A tile of queries of one head.
struct Item {
  int batch, head, tile;

  __device__ Item(const WideParams& p, int number) {
    int flat_head;
    p.q_tiles(flat_head, tile, number);
    p.heads(batch, head, flat_head);
  }
  __device__ int rows(const WideParams& p) const { return min(kWideTile, p.queries - tile * kWideTile); }
};

class Producer {
 public:
  __device__ Producer(const WideParams& params, Memory& shared) : p_(params), shared_(shared) {}

  __device__ void run() {
    for (int number = blockIdx.x; number < p_.items; number = next_after(number)) {
      const Item item(p_, number);
      const int block = item.tile >> p_.tile_shift, kv_head = p_.heads_per_kv_head.div(item.head);
      const int tiles = max(0, p_.lists.count(item.batch, item.head, block)) << p_.tile_shift;
      announce(~number);
      load(shared_.k, shared_.keys, k_, p_.q, p_.q.plane(item.batch, item.head), item.tile, item.rows(p_));

      // Each lane looks up one listed tile, and the warp then loads those that have valid keys.
      for (int first = 0; first < tiles; first += 32) {
        const int at = first + lane_id();
        const uint32_t entry =
            at < tiles ? __ldg(p_.lists.entries(item.batch, item.head, block) + (at >> p_.tile_shift)) : -1;
        const uint32_t found = entry < p_.key_blocks ? look_up(entry, at & ((1 << p_.tile_shift) - 1)) : 0;
        for (uint32_t lanes = __ballot_sync(kWholeWarp, found & 0xff); lanes; lanes &= lanes - 1) {
          const uint32_t next = __shfl_sync(kWholeWarp, found, __ffs(lanes) - 1);
          announce(next & 0xff);
          load(shared_.k, shared_.keys, k_, p_.k, p_.k.plane(item.batch, kv_head), next >> 8, next & 0xff);
          shared_.values.free[v_.index].wait(v_.parity ^ 1);
          load(shared_.v, shared_.values, v_, p_.v, p_.v.plane(item.batch, kv_head), next >> 8, next & 0xff);
        }
      }
    }
    announce(kNoMoreItems);
    shared_.keys.loaded[k_.index].arrive_if(lane_id() == 0);
  }

 private:
  __device__ int next_after(int number) const {
    return gridDim.x + (p_.next_item ? uniform(lane_id() == 0 ? atomicAdd(p_.next_item, 1) : 0) : number);
  }

  // The number of a block's tile, above eight bits that count its valid keys.
  __device__ uint32_t look_up(int block, int part) const {
    const int tile = (block << p_.tile_shift) + part, before = part * kWideTile;
    int valid = min(kWideTile, p_.keys - tile * kWideTile);
    if (p_.block_lengths) valid = min(valid, max(__ldg(p_.block_lengths + block), before) - before);
    return uint32_t(tile) << 8 | max(valid, 0);
  }

  __device__ void announce(int content) {
    shared_.keys.free[k_.index].wait(k_.parity ^ 1);
    if (lane_id() == 0) shared_.contents[k_.index] = content;
  }

  // The load ends with the last valid row, and TMA zeroes the rows before the first.
  template <uint32_t kStages>
  __device__ void load(Stage* stages, Ring<kStages>& ring, Cursor<kStages>& at, const TileMaps& tensor, int plane,
                       int tile, int valid) {
    if (lane_id() == 0) {
      ring.loaded[at.index].arrive_expecting(sizeof(Stage));
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        cute::SM90_TMA_LOAD_5D::copy(tensor.maps, ring.loaded[at.index].handle(), kEvictNormal,
                                     &stages[at.index][panel], panel * kPanel, valid - kWideTile, tile * kWideTile, 0,
                                     plane);
      }
    }
    __syncwarp();
    at.advance();
  }

  const WideParams& p_;
  Memory& shared_;
  Cursor<kKeyStages> k_;
  Cursor<kValueStages> v_;
};

template <class T>
class Consumer {
 public:
  __device__ Consumer(const WideParams& params, Memory& shared, int number)
      : p_(params), shared_(shared), number_(number) {}

  __device__ void run() {
    if (number_ == 1) pass_turn();
    for (int content = wait_for_keys(); content != kNoMoreItems;) {
      const int item = ~content;
      take_queries();
      result_.reset();
      if ((content = wait_for_keys()) > 0) content = mainloop(content);
      epilogue(Item(p_, item));
    }
    if (number_ == 0) wait_turn();
  }

 private:
  // Runs through an item's key tiles, of which the first has arrived. Returns what the K stage after them holds.
  __device__ int mainloop(int valid) {
    float scores[kWideTile / 2];
    uint32_t weights[kWideTile / 4];
    float2 factors;

    // The first tile has no P V beside it.
    wait_turn();
    issue_scores(scores);
    pass_turn();
    cute::warpgroup_wait<0>();
    exponentiate(scores, valid, factors);
    result_.round(scores, weights);

    for (valid = wait_for_keys(); valid > 0;) {
      shared_.values.loaded[v_.index].wait(v_.parity);
      wait_turn();
      issue_scores(scores);
      issue_values(weights);
      pass_turn();

      // The softmax overlaps P V. So O, in the rare case that the offset has moved, is rescaled afterwards.
      cute::warpgroup_wait<1>();
      const bool has_moved = exponentiate(scores, valid, factors);
      valid = wait_for_keys();  // here, it also keeps ptxas from moving the next wait before the exponentials
      finish_values();
      if (has_moved) result_.rescale(factors);
      result_.round(scores, weights);
    }

    shared_.values.loaded[v_.index].wait(v_.parity);
    issue_values(weights);
    finish_values();
    return valid;
  }

  // S = Q K^T.
  __device__ void issue_scores(float (&scores)[kWideTile / 2]) {
    const uint64_t keys = shared_.k[k_.index][0].channels(0);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kHeadDim / 16; ++step) {
      const uint64_t part = wgmma::advance(keys, step / 4 * sizeof(Panel<kWideTile>) + step % 4 * 32);
      wgmma::mma_rs<T, wgmma::Major::K>(scores, q_ + 4 * step, part, step > 0);
    }
    cute::warpgroup_commit_batch();
  }

  // Turns the finished S into P, and says whether O must be rescaled by `factors`.
  __device__ bool exponentiate(float (&x)[kWideTile / 2], int valid, float2& factors) {
    wgmma::pin(x);
    release(shared_.keys, k_);
    if (__builtin_expect(valid < kWideTile, false)) {
      const int first = kWideTile - valid - lane_id() % 4 * 2;
#pragma unroll
      for (int i = 0; i < kWideTile / 2; ++i) x[i] = wgmma::column_of(i) < first ? -kInfinity : x[i];
    }
    const bool must_move = result_.must_move_for(result_.to_logits(x, x, {p_.scale_log2, p_.scale_log2}, ~uint64_t{0}));
    if (must_move) factors = result_.move_offset(x);
    result_.exponentiate(x);
    return must_move;
  }

  // O += P V.
  __device__ void issue_values(const uint32_t* weights) {
    wgmma::pin(result_.out);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kWideTile / 16; ++step) {
      wgmma::mma_rs<T, wgmma::Major::MN>(result_.out, weights + 4 * step, shared_.v[v_.index][0].rows(step), true);
    }
    cute::warpgroup_commit_batch();
  }

  __device__ void finish_values() {
    cute::warpgroup_wait<0>();
    wgmma::pin(result_.out);
    release(shared_.values, v_);
  }

  __device__ void take_queries() {
    const int row = threadIdx.x / 32 * 16 + lane_id() % 16;
#pragma unroll
    for (int step = 0; step < kHeadDim / 16; ++step) {
      shared_.k[k_.index][step / 4].load(row, step % 4 * 2 + lane_id() / 16, q_ + 4 * step);
    }
    // Without this fence the arrival can overtake the reads, and TMA then overwrites the stage too early.
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    __syncwarp();
    release(shared_.keys, k_);
  }

  __device__ void epilogue(const Item& item) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int offset = number_ * kTile + accumulator_row(half) - (kWideTile - item.rows(p_));
      result_.store(p_.results, item.batch, item.head, item.tile >> p_.tile_shift, half,
                    {item.tile * kWideTile + offset, offset >= 0, offset >= 0});
    }
  }

  __device__ int wait_for_keys() {
    shared_.keys.loaded[k_.index].wait(k_.parity);
    return uniform(lane_id() == 0 ? shared_.contents[k_.index] : 0);
  }

  template <uint32_t kStages>
  __device__ void release(Ring<kStages>& ring, Cursor<kStages>& at) {
    ring.free[at.index].arrive_if(lane_id() == 0);
    at.advance();
  }

  __device__ void wait_turn() const { asm volatile("bar.sync %0, 256;" ::"r"(1 + number_) : "memory"); }
  __device__ void pass_turn() const { asm volatile("bar.arrive %0, 256;" ::"r"(2 - number_) : "memory"); }

  const WideParams& p_;
  Memory& shared_;
  int number_;
  Cursor<kKeyStages> k_;
  Cursor<kValueStages> v_;
  uint32_t q_[kHeadDim / 4];
  Accumulator<T, kHeadDim> result_;
};

template <class T>
__global__ void __launch_bounds__(kThreads, 1) block_sparse_wide(const __grid_constant__ WideParams p) {
  extern __shared__ __align__(1024) uint8_t memory[];
  Memory& shared = *reinterpret_cast<Memory*>(memory);
  const int warp = uniform(threadIdx.x / 32);

  // Prefetch the TMA descriptors, and initialise the barriers.
  if (warp == 1 && lane_id() < 3)
    cute::prefetch_tma_descriptor((lane_id() == 0 ? p.q : lane_id() == 1 ? p.k : p.v).maps);
  if (threadIdx.x < kKeyStages) shared.keys.init(threadIdx.x);
  if (threadIdx.x < kValueStages) shared.values.init(threadIdx.x);
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  __syncthreads();

  // All that could overlap the stream's previous kernel.
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();

  // Specialise the warps. The producer gives its registers to the consumers.
  if (warp < kConsumerWarps) {
    cutlass::arch::warpgroup_reg_alloc<kRegisters>();
    Consumer<T>(p, shared, warp / 4).run();
  } else {
    cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    if (warp == kConsumerWarps) Producer(p, shared).run();
  }
}

}  // namespace attn::vsa::wide

template <class T>
void attn::vsa::launch_wide(const Target& target, int blocks, const WideParams& params) {
  launch<wide::block_sparse_wide<T>, wide::kThreads, sizeof(wide::Memory), Start::kEarly>(target, blocks, params);
}
