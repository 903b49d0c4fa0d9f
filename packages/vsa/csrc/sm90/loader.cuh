// The thread that issues TMA for one operand's stages.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "pipeline.cuh"

namespace attn::vsa {

// A tile is stored as panels of kPanel channels, each with the 128-byte swizzle.
inline constexpr int kRowBytes = 2 * kPanel, kPanelBytes = kTile * kRowBytes;

template <int kHeadDim>
using Tile = uint8_t[kHeadDim / kPanel][kPanelBytes];

template <Operand kOperand, int kHeadDim>
class Loader {
 public:
  __device__ Loader(const ForwardParams& params, Pipeline& pipeline, Tile<kHeadDim>* stages)
      : p_(params), pipeline_(pipeline), stages_(stages) {}

  __device__ void run() {
    for (uint32_t number = 0;; ++number) {
      const Batch& batch = pipeline_.wait_batch(number);
      const uint32_t kind = batch.loads[0].ticket.content();
      if (kind == kStop) return;
      const int sample = batch.item.batch, head = kind == kQuery ? batch.item.head : batch.item.kv_head;
      if (kind != kQuery) {
        for_each(batch, [&](Load load) { load_keys(load, head, sample); });
      } else if (kOperand == kKeys) {
        for_each(batch, [&](Load load) {
          claim(load.ticket, load.ticket.absent());
          copy(p_.q, load.ticket, kTile, load.tile * kTile, 0, head, sample);
        });
      } else {
        for_each(batch, [&](Load load) {
          // Nobody takes this stage, but its barriers keep their phases, and each phase needs a waiter.
          claim(load.ticket, kMembers);
          pipeline_.loaded(kOperand, load.ticket).arrive();
          pipeline_.loaded(kOperand, load.ticket).wait(load.ticket.place_parity());
        });
      }
      pipeline_.batch_free(number).arrive();
    }
  }

 private:
  template <class Visit>
  __device__ static void for_each(const Batch& batch, Visit visit) {
    const Load* cursor = batch.loads;
    for (Load load = *cursor; load.ticket.bits;) {
      const Load next = *++cursor;
      visit(load);
      load = next;
    }
  }

  // Waits until the ticket's stage is free, and releases it again on behalf of absent members.
  __device__ void claim(Ticket ticket, uint32_t absent) {
    Barrier& free = pipeline_.free(kOperand, ticket);
    free.wait(ticket.stage_parity(kOperand) ^ 1);
    free.arrive_if(absent, absent * kMemberThreads);
  }

  // The box starts before the tile's first row, so that it ends with the last valid one. TMA fills
  // the rows before 0 with zeros. Padding is therefore never read, whatever it holds.
  __device__ void load_keys(Load load, int head, int sample) {
    const int valid_rows = load.ticket.content(), rows = rows_of_class(load.ticket.size());
    const CUtensorMap& map = (kOperand == kKeys ? p_.k : p_.v)[load.ticket.size()];
    claim(load.ticket, load.ticket.absent());
    copy(map, load.ticket, rows, valid_rows - rows, load.tile, head, sample);
  }

  __device__ void copy(const CUtensorMap& map, Ticket ticket, int rows, int row, int tile, int head, int sample) {
    Barrier& loaded = pipeline_.loaded(kOperand, ticket);
    loaded.arrive_expecting(rows * kHeadDim * 2);
#pragma unroll
    for (int panel = 0; panel < kHeadDim / kPanel; ++panel) {
      cute::SM90_TMA_LOAD_5D::copy(&map, loaded.handle(), uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                                   stages_[ticket.stage(kOperand)][panel], panel * kPanel, row, tile, head, sample);
    }
  }

  const ForwardParams& p_;
  Pipeline& pipeline_;
  Tile<kHeadDim>* stages_;
};

}  // namespace attn::vsa
