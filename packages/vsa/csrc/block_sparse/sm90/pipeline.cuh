// How the scheduler tells the producers and the consumer warpgroups what each stage of shared memory is for.
//
// Every load has a place in one sequence, which fixes its K stage and its V stage. The scheduler works
// all of that out, 32 loads at a time, so that the serial loops of its readers stay short.
#pragma once

#include <cuda/ptx>

#include "attn/sm90/barrier.cuh"
#include "attn/common/warp.cuh"
#include "params.cuh"

namespace attn::vsa {

enum Operand { kKeys, kValues };
template <Operand kOperand>
inline constexpr uint32_t kStages = kOperand == kKeys ? 7 : 6;

inline constexpr uint32_t kBatch = 32, kQueueDepth = 4, kConsumerThreads = 128;

// A warpgroup may skip many laps of the stages, and a barrier's parity tells only two laps apart.
// So arrival is signalled per place in the sequence, on as many barriers as there can be loads
// planned and not yet consumed.
inline constexpr uint32_t kPlaces = kBatch * kQueueDepth;

// What a load brings: one of these, or a key tile, named by the content of its `Shape`.
// Q travels through the K stages, and dO, if any, through the V stages.
inline constexpr uint32_t kEndOfBatch = 0, kQuery = 254, kStop = 255;

// Neighbouring query tiles of one head.
struct Item {
  int number, batch, head, kv_head, first_tile, width;
  uint32_t consumers;  // those within `width` whose tile is not empty
};

// A load's shape, with its whereabouts in the unused bits. A slot is an index, with its lap's parity in
// the bit above.   content:8 | absent consumers:2 | size class:2 | V slot:4 | K slot:4 | place slot:12
struct LoadInfo : Shape {
  static constexpr uint32_t kPeriod = 2 * kPlaces * kStages<kKeys> * kStages<kValues>;

  static_assert(kStages<kKeys> <= 8 && kStages<kValues> <= 8, "a stage's index has three bits");
  static_assert(2 * kPlaces <= 1 << 12 && kMostConsumers < 4, "the place and the absent consumers fit their bits");
  static_assert(kPeriod <= 1 << 16, "the writer counts its sequence in 16 bits");

  __device__ static LoadInfo of(uint32_t sequence, Shape shape, uint32_t absent) {
    const auto slot = [&](uint32_t stages) { return sequence % stages | (sequence / stages % 2) << 3; };
    return {{shape.bits | absent << 22 | slot(kStages<kValues>) << 16 | slot(kStages<kKeys>) << 12 |
             sequence % (2 * kPlaces)}};
  }
  __device__ uint32_t absent() const { return bits >> 22 & 3; }
  __device__ uint32_t stage(Operand operand) const { return bits >> (12 + 4 * operand) & 7; }
  __device__ uint32_t stage_parity(Operand operand) const { return bits >> (15 + 4 * operand) & 1; }
  __device__ uint32_t place() const { return bits % kPlaces; }
  // Whether this load's K can arrive while the V stage of an earlier one is still held.
  __device__ bool is_close_behind(LoadInfo earlier) const { return (bits - earlier.bits) % kPlaces <= kStages<kKeys>; }
  __device__ uint32_t place_parity() const { return bits / kPlaces & 1; }
};

// Up to kBatch loads of one item. Each list ends with a zero entry.
struct Batch {
  Item item;
  Place loads[kBatch + 1];  // for the producers; each shape is a `LoadInfo`
  LoadInfo infos[kMostConsumers][kBatch + 1];
};

class Pipeline {
 public:
  // Called by the whole CTA.
  __device__ void init(uint32_t consumers) {
    const uint32_t group = threadIdx.x / 128, i = threadIdx.x % 128;
    static_assert(kPlaces == 128);
    if (group < 2) loaded_[group][i].init(1);
    if (group == 2 && i < 16) free_[i / 8][i % 8].init(consumers * kConsumerThreads);
    if (group == 2 && i < kQueueDepth) {
      batch_ready_[i].init(32);
      batch_free_[i].init(consumers * kConsumerThreads + 2);
    }
  }

  // The scheduler warp's end of the queue.
  template <int kConsumers>
  class Writer {
   public:
    __device__ explicit Writer(Pipeline& pipeline) : pipeline_(pipeline), batches_(0), sequence_(0) {}

    // Queues one load for each lane that has consumers, in lane order.
    __device__ void push(const Item& item, Place place, uint32_t consumers) {
      const uint32_t at = batches_ % kQueueDepth, earlier = cuda::ptx::get_sreg_lanemask_lt();
      pipeline_.batch_free_[at].wait(~(batches_++ / kQueueDepth) & 1);
      Batch& batch = pipeline_.batches_[at];
      if (lane_id() < sizeof(Item) / sizeof(int)) {
        reinterpret_cast<int*>(&batch.item)[lane_id()] = reinterpret_cast<const int*>(&item)[lane_id()];
      }

      const uint32_t lanes = __ballot_sync(kWholeWarp, consumers), rank = __popc(lanes & earlier);
      const LoadInfo info = LoadInfo::of(sequence_ + rank, place.shape, kConsumers - __popc(consumers));
      place.shape = info;
      if (consumers) batch.loads[rank] = place;
      if (lane_id() == 0) batch.loads[__popc(lanes)].shape = {};
      sequence_ = (sequence_ + __popc(lanes)) % LoadInfo::kPeriod;
#pragma unroll
      for (int consumer = 0; consumer < kConsumers; ++consumer) {
        const uint32_t takers = __ballot_sync(kWholeWarp, consumers >> consumer & 1);
        if (consumers >> consumer & 1) batch.infos[consumer][__popc(takers & earlier)] = info;
        if (lane_id() == 0) batch.infos[consumer][__popc(takers)] = {};
      }
      pipeline_.batch_ready_[at].arrive();
    }

   private:
    Pipeline& pipeline_;
    uint32_t batches_ : 16, sequence_ : 16;  // one register
  };

  // `number` counts the batches before this one.
  __device__ const Batch& wait_batch(uint32_t number) {
    batch_ready_[number % kQueueDepth].wait(number / kQueueDepth & 1);
    return batch(number);
  }
  __device__ const Batch& batch(uint32_t number) const { return batches_[number % kQueueDepth]; }
  __device__ Barrier& batch_free(uint32_t number) { return batch_free_[number % kQueueDepth]; }

  __device__ Barrier& loaded(Operand operand, LoadInfo info) { return loaded_[operand][info.place()]; }
  __device__ Barrier& free(Operand operand, LoadInfo info) { return free_[operand][info.stage(operand)]; }

 private:
  Batch batches_[kQueueDepth];
  Barrier batch_ready_[kQueueDepth], batch_free_[kQueueDepth];
  Barrier loaded_[2][kPlaces], free_[2][8];
};

}  // namespace attn::vsa
