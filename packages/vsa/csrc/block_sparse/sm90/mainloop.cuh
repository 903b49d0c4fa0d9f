// The mainloop of the forward and query-gradient kernels. A persistent CTA computes neighbouring 64-row
// query tiles of one head, each on a consumer warpgroup. L2 traffic bounds these kernels, so a
// key tile is loaded once for all consumers that list it, and only its valid rows.
//
//   Warps of the last warpgroup
//   0  scheduler   merges the consumers' lists into batches of loads
//   1  K producer  one thread issues TMA for the Q and K tiles
//   2  V producer  one thread issues TMA for the dO and V tiles
//
//   Barrier         Signalled by         Awaited by           Arrivals            Meaning
//   batch_ready[i]  scheduler            producers, consumer  32                  batch i is written
//   batch_free[i]   producers, consumer  scheduler            2 + 128 a consumer  all are done with batch i
//   loaded[K|V][n]  producer             its consumers        1 + bytes           load n of the sequence has arrived
//   free[K|V][s]    its consumers        producer             128 a consumer      stage s has been read; the producer
//                                                                     arrives for those that skip it
//
// Shared memory at D = 128: 7 K and 6 V stages of 16 KiB, and 16 KiB for the plan.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "pipeline.cuh"
#include "tile.cuh"
#include "tile_scheduler.cuh"

#include <cute/arch/cluster_sm90.hpp>

namespace attn::vsa {

template <int kHeadDim, bool kInt8 = false>
struct MainloopMemory {
  static constexpr bool kHasInt8Keys = kInt8;

  Tile<kInt8 ? kPanel : kHeadDim> k[kStages<kKeys>];
  Tile<kHeadDim> v[kStages<kValues>];
  Pipeline pipeline;
  SchedulerState scheduler;
  float4 key_scales[kInt8 ? kPlaces : 1];  // by place, so a scale outlives its stage

  template <Operand kOperand>
  __device__ auto& stage(LoadInfo info) {
    if constexpr (kOperand == kKeys) {
      return k[info.stage(kKeys)];
    } else {
      return v[info.stage(kValues)];
    }
  }
};
static_assert(sizeof(MainloopMemory<128>) <= 227 * 1024, "a Hopper block has 227 KiB of shared memory");

// The thread that issues TMA for one operand's stages.
template <Operand kOperand, class Stages, int kConsumers>
class Producer {
  static constexpr bool kHasScales = kOperand == kKeys && Stages::kHasInt8Keys;

 public:
  // `resident` is what these stages carry for a query tile, if anything.
  __device__ Producer(const Mainloop& mainloop, Stages& shared, const TileMaps* resident)
      : mainloop_(mainloop), shared_(shared), pipeline_(shared.pipeline), resident_(resident) {}

  __device__ void run() {
    for (uint32_t number = 0;; ++number) {
      const Batch& batch = pipeline_.wait_batch(number);
      const uint32_t kind = info_of(batch.loads[0]).content();
      if (kind == kStop) return;
      if (kind != kQuery) {
        load_all(batch, kOperand == kKeys ? mainloop_.k : mainloop_.v, batch.item.kv_head);
      } else if (resident_) {
        load_all(batch, *resident_, batch.item.head);
      } else {
        for_each(batch, [&](LoadInfo info, const Place&) {
          // Nobody takes this stage, but its barriers keep their phases, and each phase needs a waiter.
          claim(info, kConsumers);
          pipeline_.loaded(kOperand, info).arrive();
          pipeline_.loaded(kOperand, info).wait(info.place_parity());
        });
      }
      pipeline_.batch_free(number).arrive();
    }
  }

 private:
  __device__ static LoadInfo info_of(const Place& load) { return {load.shape}; }

  template <class Visit>
  __device__ static void for_each(const Batch& batch, Visit visit) {
    const Place* cursor = batch.loads;
    for (Place load = *cursor; load.shape.bits; load = *++cursor) visit(info_of(load), load);
  }

  __device__ void load_all(const Batch& batch, const TileMaps& tensor, int head) {
    const int plane = tensor.plane(batch.item.batch, head);
    const float* scales = kHasScales ? mainloop_.key_scales.row<const float>(batch.item.batch, head, 0) : nullptr;
    for_each(batch, [&](LoadInfo info, const Place& place) {
      claim(info, info.absent());
      Barrier& loaded = pipeline_.loaded(kOperand, info);
      auto& stage = shared_.template stage<kOperand>(info);
      loaded.arrive_expecting(stage.bytes(info) + kHasScales * sizeof(float4));
      stage.load(tensor, place, plane, loaded);
      if constexpr (kHasScales) {
        cute::SM90_BULK_COPY_G2S::copy(scales + uint32_t(place.y) / kTile * 4, loaded.handle(),
                                       shared_.key_scales + info.place(), sizeof(float4));
      }
    });
  }

  // Waits until the load's stage is free, and releases it again on behalf of absent consumers.
  __device__ void claim(LoadInfo info, uint32_t absent) {
    Barrier& free = pipeline_.free(kOperand, info);
    free.wait(info.stage_parity(kOperand) ^ 1);
    free.arrive_if(absent, absent * kConsumerThreads);
  }

  const Mainloop& mainloop_;
  Stages& shared_;
  Pipeline& pipeline_;
  const TileMaps* resident_;
};

// A consumer warpgroup's end of the pipeline.
template <class Stages>
class Consumer {
 public:
  __device__ Consumer(const Mainloop& mainloop, Stages& shared, int number)
      : mainloop_(mainloop), shared_(shared), number_(number) {}

  // For each query tile: `kernel.begin`, then `kernel.attend` on each loaded key tile, then `kernel.epilogue`.
  template <class Kernel>
  __device__ void run(Kernel& kernel) {
    cursor_ = shared_.pipeline.wait_batch(0).infos[number_];
    LoadInfo info = or_next_batch(read_info());
    while (info.content() != kStop) {
      // Prologue of a query tile.
      const Item& item = shared_.pipeline.batch(batch_).item;
      const int flat_head = item.batch * mainloop_.heads.divisor + item.head;
      const int flat_tile = flat_head * mainloop_.q_tiles.divisor + item.first_tile + number_;
      kernel.begin(info, flat_tile);
      info = read_info();

      // Full tiles that have arrived run back to back. A partial one takes the smallest shape that holds it.
      while ((info = or_next_batch(info)).content() < kQuery) {
        wait(kKeys, info);
        if (info.content() == kTile) {
          info = attend_full_tiles(kernel, info);
        } else {
          bool unused;
          const int size = info.size();
          info = size == 0   ? kernel.template attend<rows_of_class(0), true>(info, unused)
                 : size == 1 ? kernel.template attend<rows_of_class(1), true>(info, unused)
                             : kernel.template attend<rows_of_class(2), true>(info, unused);
        }
      }

      // Epilogue.
      int head_of_batch, tile, batch, head;
      mainloop_.q_tiles(head_of_batch, tile, flat_tile);
      mainloop_.heads(batch, head, head_of_batch);
      kernel.epilogue(batch, head, tile);
    }
  }

  __device__ LoadInfo read_info() { return {{uniform((cursor_++)->bits)}}; }

  // With stages still held, it is safe to wait for one more batch, but not for two.
  __device__ LoadInfo read_ahead() {
    const LoadInfo info = read_info();
    return info.content() == kEndOfBatch ? first_of_next_batch() : info;
  }

  template <Operand kOperand>
  __device__ const auto& stage(LoadInfo info) const {
    return shared_.template stage<kOperand>(info);
  }

  __device__ float key_scale(LoadInfo info) const { return shared_.key_scales[info.place()].x; }

  __device__ void wait(Operand operand, LoadInfo info) {
    shared_.pipeline.loaded(operand, info).wait(info.place_parity());
  }

  // Only a test: the next tile may be unable to load until the present one's stages are released.
  __device__ bool is_loaded_and_full(LoadInfo next) {
    return __all_sync(kWholeWarp, shared_.pipeline.loaded(kKeys, next).test(next.place_parity())) &&
           next.content() == kTile;
  }

  // After an MMA has completed, one lane can speak for its warp.
  __device__ void release(Operand operand, LoadInfo info) {
    shared_.pipeline.free(operand, info).arrive_if(lane_id() == 0, 32);
  }

  // Moves a query tile from its stage to registers.
  template <Operand kOperand, int kWords>
  __device__ void take(LoadInfo info, uint32_t (&words)[kWords]) {
    wait(kOperand, info);
    stage<kOperand>(info).read(info, words);
    // Without this fence the arrival can overtake the reads, and TMA then overwrites the stage too early.
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    shared_.pipeline.free(kOperand, info).arrive();
  }

  // Bit `wgmma::column_of(i)` says whether this thread's accumulator element i belongs to a valid key.
  __device__ uint64_t valid_keys(LoadInfo info) const { return mainloop_.keys.valid_rows(info) >> (lane_id() % 4 * 2); }

 private:
  __device__ LoadInfo or_next_batch(LoadInfo info) {
    while (info.content() == kEndOfBatch) info = first_of_next_batch();
    return info;
  }

  __device__ LoadInfo first_of_next_batch() {
    shared_.pipeline.batch_free(batch_).arrive();
    cursor_ = shared_.pipeline.wait_batch(++batch_).infos[number_];
    return read_info();
  }

  template <class Kernel>
  __device__ static LoadInfo attend_full_tiles(Kernel& kernel, LoadInfo info) {
    if constexpr (Kernel::kIsPipelined) {
      return kernel.attend_pipelined(info);
    } else {
      for (bool next_is_loaded_and_full = true; next_is_loaded_and_full;) {
        info = kernel.template attend<kTile, false>(info, next_is_loaded_and_full);
      }
      return info;
    }
  }

  const Mainloop& mainloop_;
  Stages& shared_;
  int number_;
  uint32_t batch_ = 0;
  const LoadInfo* cursor_;
};

// `q` and `grad_out` are null unless the consumers take them from the stages.
template <class Kernel, class Params>
__device__ void run_mainloop(const Params& p, const TileMaps* q, const TileMaps* grad_out) {
  using Stages = typename Kernel::Stages;
  constexpr int kConsumers = Kernel::kConsumers;
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Stages*>(memory);
  const Mainloop& mainloop = p.mainloop;
  const int warp = uniform(threadIdx.x / 32), helper = warp - 4 * kConsumers;

  // Prefetch the TMA descriptors, and initialise the barriers.
  if (helper == 3 && lane_id() < (q ? 3 : 2)) {
    const TileMaps& tensor = lane_id() == 0 ? mainloop.k : lane_id() == 1 ? mainloop.v : mainloop.q;
    cute::prefetch_tma_descriptor(&tensor.maps[size_class(kTile)]);
  }
  shared.pipeline.init(kConsumers);
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  __syncthreads();

  // All that could overlap the stream's previous kernel.
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();

  // Specialise the warps. The producers give their registers to the consumers.
  if (helper < 0) {
    cutlass::arch::warpgroup_reg_alloc<Kernel::kRegisters>();
    Consumer<Stages> consumer(mainloop, shared, warp / 4);
    Kernel kernel(p, consumer);
    consumer.run(kernel);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<Kernel::kProducerRegisters>();
    if (helper == 0) {
      TileScheduler<kConsumers>(mainloop, shared.pipeline, shared.scheduler).run();
    } else if (helper == 1 && cute::elect_one_sync()) {
      Producer<kKeys, Stages, kConsumers>(mainloop, shared, q).run();
    } else if (helper == 2 && cute::elect_one_sync()) {
      Producer<kValues, Stages, kConsumers>(mainloop, shared, grad_out).run();
    }
  }
}

}  // namespace attn::vsa
