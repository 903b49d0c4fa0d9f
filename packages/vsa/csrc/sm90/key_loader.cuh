// The warp that feeds the key-gradient kernel.
#pragma once

#include "key_memory.cuh"

#include <cute/arch/cluster_sm90.hpp>

namespace attn::vsa {

template <int kHeadDim>
class KeyLoader {
 public:
  __device__ KeyLoader(const KeyGradientParams& params, KeyMemory<kHeadDim>& shared) : p_(params), shared_(shared) {}

  __device__ void run() {
    int number = blockIdx.x;
    for (uint32_t turn = 0;; ++turn) {
      const uint32_t buffer = turn % 2;
      const Task* source = find_task(number);
      Task& task = shared_.tasks[buffer];
      shared_.keys_free[buffer].wait(~(turn / 2) & 1);
      if (lane_id() == 0) task = source ? *source : Task{.tile = -1};
      __syncwarp();
      if (!source) {
        shared_.keys_loaded[buffer].arrive_if(lane_id() == 0);
        return;
      }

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
      const int tiles = uniform(place.shape.content() ? task.count << p_.queries.tile_shift : 0);
#pragma unroll 1
      for (int first = 0; first < tiles; first += 32) load_queries(task, batch, kv_head, first + lane_id(), tiles);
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
      number = next_number();
    }
  }

 private:
  __device__ int next_number() const {
    return gridDim.x + uniform(lane_id() == 0 ? atomicAdd(&p_.tasks.counters->next_task, 1) : 0);
  }

  // Task `number`, or if that is void the next one that nobody has taken. Null when none is left.
  __device__ const Task* find_task(int number) const {
    const int heavy = p_.tasks.counters->heavy;
    for (; number - heavy < p_.tasks.regular_count; number = next_number()) {
      const Task* task = number < heavy ? p_.tasks.heavy + number : p_.tasks.regular + (number - heavy);
      if (task->tile >= 0) return task;
    }
    return nullptr;
  }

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

}  // namespace attn::vsa
