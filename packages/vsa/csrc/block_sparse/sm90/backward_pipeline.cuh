// The shared memory of backward.cuh, whose head lists the barriers, and the producer warp that fills it.
#pragma once

#include "attn/sm90/panel.cuh"
#include "backward_steps.cuh"
#include "block_sparse/common/cursor.cuh"

#include <cute/arch/cluster_sm90.hpp>

namespace attn::vsa {

// Of Q and dO; of dS' for each key consumer; and of dQ's panels on their way out.
inline constexpr uint32_t kBackwardStages = 3, kScoreBuffers = 2, kOutgoingPanels = 2;

// The producer and all three consumers pass through every stage.
using StageCursor = Cursor<kBackwardStages>;

// What a stage holds.
struct alignas(8) StageInfo {
  int slab;  // the first of the query tile's sums
  uint32_t size_and_takers;

  // A bit for each of the task's key tiles that the query tile lists. None: the task is over.
  __device__ uint32_t takers() const { return size_and_takers & 3; }
  __device__ uint32_t size() const { return size_and_takers >> 2; }
};

template <int kHeadDim>
struct BackwardMemory {
  struct Stage {
    Tile<kHeadDim> q, grad_out;
  };

  Tile<kHeadDim> k[2], v[2];
  Stage stages[kBackwardStages];
  Panel<kTile> grad_scores[2][kScoreBuffers];
  float4 outgoing[kOutgoingPanels][4][kSlabRows * kPanel / 4 / 32][32];  // for each warp, from its slab
  Statistics statistics[kBackwardStages];
  Task tasks[2];
  Shape key_shapes[2];
  StageInfo infos[kBackwardStages];
  Barrier keys_loaded, keys_free, loaded[kBackwardStages], free[kBackwardStages];
  Barrier scores_ready[2][kScoreBuffers], scores_free[2][kScoreBuffers];

  // Called by the whole CTA.
  __device__ void init() {
    const uint32_t i = threadIdx.x;
    if (i == 0) keys_loaded.init(2), keys_free.init(3 * 128);
    if (i < kBackwardStages) loaded[i].init(1), free[i].init(3 * 128);
    if (i < 2 * kScoreBuffers) scores_ready[i % 2][i / 2].init(128), scores_free[i % 2][i / 2].init(128);
  }
};
static_assert(sizeof(BackwardMemory<128>) <= 227 * 1024, "a Hopper block has 227 KiB of shared memory");

template <int kHeadDim>
class BackwardProducer {
 public:
  __device__ BackwardProducer(const BackwardParams& params, BackwardMemory<kHeadDim>& shared)
      : p_(params), shared_(shared) {}

  __device__ void run() {
    int number = blockIdx.x;
    for (uint32_t turn = 0;; turn ^= 1, number = take_task(p_.tasks)) {
      // Take a task, and publish it. A tile of -1 stops the consumers.
      const Task* source = find_task(p_.tasks, number);
      Task& task = shared_.tasks[turn];
      shared_.keys_free.wait(turn ^ 1);
      if (lane_id() == 0) task = source ? *source : Task{.tile = -1};
      __syncwarp();
      if (!source) {
        shared_.keys_loaded.arrive_if(lane_id() < 2);
        return;
      }
      load_keys(task);

      // Stream its query tiles. Each that only the first key tile takes is followed by one for the second alone, so
      // that neither warpgroup waits through a run of the other's. Two tiles of one block have none of those.
      Reader first{0}, second{p_.keys.tile_shift ? positions(task) : 0};
      for (bool second_is_due = false;;) {
        uint32_t entry = second_is_due ? next_entry<true>(task, second) : 0;
        if (!entry) entry = next_entry<false>(task, first);
        if (!entry && second_is_due) break;
        second_is_due = (entry & 3) <= 1;
        if (entry) load_queries(task, entry);
      }

      // End the task with an empty stage.
      shared_.free[stage_.index].wait(stage_.parity ^ 1);
      // Electing joins the warp, so that no lane is still waiting when the stage's next phase completes.
      if (cute::elect_one_sync()) {
        shared_.infos[stage_.index] = {};
        shared_.loaded[stage_.index].arrive();
      }
      stage_.advance();
    }
  }

 private:
  // Walks the task's inverted list, of which each lane holds one entry.
  struct Reader {
    int next;
    uint32_t pending = 0, entry = 0;
  };

  __device__ int positions(const Task& task) const { return uniform(task.count) << p_.queries.tile_shift; }

  // Two lanes publish and load a key tile each.
  __device__ void load_keys(const Task& task) {
    int batch, kv_head;
    p_.kv_heads(batch, kv_head, task.row);
    const int tile = 2 * task.tile + lane_id();
    const Place place = lane_id() < 2 && tile < p_.keys.tiles ? p_.keys.place(tile) : Place{};
    if (lane_id() < 2) {
      shared_.key_shapes[lane_id()] = place.shape;
      shared_.keys_loaded.arrive_expecting(place.shape.content() ? 2 * Tile<kHeadDim>::bytes(place.shape) : 0);
    }
    if (place.shape.content()) {
      shared_.k[lane_id()].load(p_.k, place, p_.k.plane(batch, kv_head), shared_.keys_loaded);
      shared_.v[lane_id()].load(p_.v, place, p_.v.plane(batch, kv_head), shared_.keys_loaded);
    }
    __syncwarp();
  }

  // A query tile, numbered within the heads of the group, and in the two lowest bits its takers.
  __device__ uint32_t entry_at(const Task& task, int position) const {
    const int shift = p_.queries.tile_shift, number = task.first + (position >> shift) - p_.dense_readers;
    const int end = task.first + task.count - p_.dense_readers;
    if (number >= end) return 0;
    uint32_t reader, takers = 3;
    if (number < 0) {
      int member, block;
      p_.dense_blocks(member, block, number + p_.dense_readers);
      reader = member * p_.q_blocks.divisor + block;
    } else {
      const int* at = p_.tasks.readers + task.row * p_.tasks.readers_per_row + task.readers_start + number;
      reader = __ldg(at);
      if (shift == 0) {  // a reader that lists both blocks has two entries, side by side. The first serves for both.
        const uint32_t before = number > 0 && position > 0 ? __ldg(at - 1) : reader;
        const uint32_t after = number + 1 < end ? __ldg(at + 1) : reader;
        takers = reader & 1 ? (before == reader - 1 ? 0 : 2) : (after == reader + 1 ? 3 : 1);
        reader >>= 1;
      }
    }
    const uint32_t present = (shared_.key_shapes[0].content() > 0) | (shared_.key_shapes[1].content() > 0) << 1;
    return ((reader << shift) + (position & ((1 << shift) - 1))) << 2 | (takers & present);
  }

  // The next that the first key tile takes, or that only the second does. 0 if there is none.
  template <bool kSecondOnly>
  __device__ uint32_t next_entry(const Task& task, Reader& reader) const {
    for (; !reader.pending; reader.next += 32) {
      if (reader.next >= positions(task)) return 0;
      reader.entry = entry_at(task, reader.next + lane_id());
      reader.pending = __ballot_sync(kWholeWarp, kSecondOnly ? (reader.entry & 3) == 2 : reader.entry & 1);
    }
    const int lane = __ffs(reader.pending) - 1;
    reader.pending &= reader.pending - 1;
    return __shfl_sync(kWholeWarp, reader.entry, lane);
  }

  __device__ void load_queries(const Task& task, uint32_t entry) {
    const int shift = p_.queries.tile_shift, row = uniform(task.row);
    int batch, head, member, block;
    p_.kv_heads(batch, head, row);
    p_.q_blocks(member, block, entry >> 2 >> shift);
    const int tile = (block << shift) + (entry >> 2 & ((1 << shift) - 1));
    if (tile >= p_.queries.tiles) return;
    const Place place = p_.queries.place(tile);
    const int slab = __ldg(p_.sums.first_slabs + tile);
    if (all_agree(!place.shape.content())) return;
    head = head * p_.heads_per_kv_head + member;
    const int flat_head = row * p_.heads_per_kv_head + member, flat_tile = flat_head * p_.queries.tiles + tile;

    const uint32_t stage = stage_.index;
    shared_.free[stage].wait(stage_.parity ^ 1);
    if (cute::elect_one_sync()) {
      Barrier& loaded = shared_.loaded[stage];
      shared_.infos[stage] = {flat_head * p_.sums.slabs_per_head + slab, place.shape.size() << 2 | (entry & 3)};
      loaded.arrive_expecting(2 * Tile<kHeadDim>::bytes(place.shape) + sizeof(Statistics));
      shared_.stages[stage].q.load(p_.q, place, p_.q.plane(batch, head), loaded);
      shared_.stages[stage].grad_out.load(p_.grad_out, place, p_.grad_out.plane(batch, head), loaded);
      cute::SM90_BULK_COPY_G2S::copy(p_.statistics + flat_tile, loaded.handle(), shared_.statistics + stage,
                                     sizeof(Statistics));
    }
    stage_.advance();
  }

  const BackwardParams& p_;
  BackwardMemory<kHeadDim>& shared_;
  StageCursor stage_;
};

}  // namespace attn::vsa
