// The thread that issues TMA for one operand's stages.
#pragma once

#include "pipeline.cuh"
#include "tile.cuh"

namespace attn::vsa {

template <Operand kOperand, int kHeadDim, int kMembers>
class Loader {
 public:
  // `resident` is what these stages carry for a query tile, if anything.
  __device__ Loader(Pipeline& pipeline, Tile<kHeadDim>* stages, const TileMaps& streamed, const TileMaps* resident)
      : pipeline_(pipeline), stages_(stages), streamed_(streamed), resident_(resident) {}

  __device__ void run() {
    for (uint32_t number = 0;; ++number) {
      const Batch& batch = pipeline_.wait_batch(number);
      const uint32_t kind = ticket_of(batch.loads[0]).content();
      if (kind == kStop) return;
      if (kind != kQuery) {
        load_all(batch, streamed_, batch.item.kv_head);
      } else if (resident_) {
        load_all(batch, *resident_, batch.item.head);
      } else {
        for_each(batch, [&](Ticket ticket, const Place&) {
          // Nobody takes this stage, but its barriers keep their phases, and each phase needs a waiter.
          claim(ticket, kMembers);
          pipeline_.loaded(kOperand, ticket).arrive();
          pipeline_.loaded(kOperand, ticket).wait(ticket.place_parity());
        });
      }
      pipeline_.batch_free(number).arrive();
    }
  }

 private:
  __device__ static Ticket ticket_of(const Place& load) { return {load.shape}; }

  template <class Visit>
  __device__ static void for_each(const Batch& batch, Visit visit) {
    const Place* cursor = batch.loads;
    for (Place load = *cursor; load.shape.bits; load = *++cursor) visit(ticket_of(load), load);
  }

  __device__ void load_all(const Batch& batch, const TileMaps& tensor, int head) {
    const int plane = tensor.plane(batch.item.batch, head);
    for_each(batch, [&](Ticket ticket, const Place& place) {
      claim(ticket, ticket.absent());
      Barrier& loaded = pipeline_.loaded(kOperand, ticket);
      loaded.arrive_expecting(Tile<kHeadDim>::bytes(ticket));
      stages_[ticket.stage(kOperand)].load(tensor, place, plane, loaded);
    });
  }

  // Waits until the ticket's stage is free, and releases it again on behalf of absent members.
  __device__ void claim(Ticket ticket, uint32_t absent) {
    Barrier& free = pipeline_.free(kOperand, ticket);
    free.wait(ticket.stage_parity(kOperand) ^ 1);
    free.arrive_if(absent, absent * kMemberThreads);
  }

  Pipeline& pipeline_;
  Tile<kHeadDim>* stages_;
  const TileMaps& streamed_;
  const TileMaps* resident_;
};

}  // namespace attn::vsa
