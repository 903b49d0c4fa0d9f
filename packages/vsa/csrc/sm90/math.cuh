// The warpgroup that computes one query tile at a time.
#pragma once

#include "accumulator.cuh"
#include "attn/wgmma.cuh"
#include "loader.cuh"

#include <cute/arch/copy_sm75.hpp>

namespace attn::vsa {

template <class T, int kHeadDim>
class Math {
 public:
  __device__ Math(const ForwardParams& params, Pipeline& pipeline, Tile<kHeadDim>* k_stages, Tile<kHeadDim>* v_stages,
                  int member)
      : p_(params), pipeline_(pipeline), k_stages_(k_stages), v_stages_(v_stages), member_(member) {}

  __device__ void run() {
    cursor_ = pipeline_.wait_batch(0).tickets[member_];
    Ticket ticket = or_next_batch(read_ticket());
    while (ticket.content() != kStop) {
      const Item& item = pipeline_.batch(batch_).item;
      const int flat_head = item.batch * p_.heads.divisor + item.head;
      const int flat_tile = flat_head * p_.q_tiles.divisor + item.first_tile + member_;
      read_query(ticket);
      result_.reset();
      ticket = read_ticket();
      while ((ticket = or_next_batch(ticket)).content() <= kTile) {
        wait(kKeys, ticket);
        if (ticket.content() == kTile) {
          bool next_is_loaded_and_full;
          do {
            ticket = attend<kTile, false>(ticket, next_is_loaded_and_full);
          } while (next_is_loaded_and_full);
        } else {
          bool unused;
          const int size = ticket.size();
          ticket = size == 0   ? attend<rows_of_class(0), true>(ticket, unused)
                   : size == 1 ? attend<rows_of_class(1), true>(ticket, unused)
                               : attend<rows_of_class(2), true>(ticket, unused);
        }
      }
      result_.store(p_, flat_tile);
    }
  }

 private:
  __device__ Ticket read_ticket() { return {uniform((cursor_++)->bits)}; }

  __device__ Ticket or_next_batch(Ticket ticket) {
    while (ticket.content() == kEndOfBatch) {
      pipeline_.batch_free(batch_).arrive();
      cursor_ = pipeline_.wait_batch(++batch_).tickets[member_];
      ticket = read_ticket();
    }
    return ticket;
  }

  __device__ void wait(Operand operand, Ticket ticket) {
    pipeline_.loaded(operand, ticket).wait(ticket.place_parity());
  }

  // After a product has completed, one lane can speak for its warp.
  __device__ void release(Operand operand, Ticket ticket) {
    pipeline_.free(operand, ticket).arrive_if(lane_id() == 0, 32);
  }

  __device__ void read_query(Ticket ticket) {
    const int row = threadIdx.x % 128 / 32 * 16 + lane_id() % 16;
    wait(kKeys, ticket);
#pragma unroll
    for (int step = 0; step < kHeadDim / 16; ++step) {
      const int chunk = (step % 4 * 2 + lane_id() / 16) ^ (row % 8);
      const uint8_t* source = &k_stages_[ticket.stage(kKeys)][step / 4][row * kRowBytes + chunk * 16];
      uint32_t* q = q_ + 4 * step;
      cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(source), q[0], q[1], q[2], q[3]);
    }
    // Without this fence the arrival can overtake the reads, and TMA then overwrites Q too early.
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    pipeline_.free(kKeys, ticket).arrive();
  }

  // Folds a loaded key tile of kRows rows into the result, and returns the next ticket.
  template <int kRows, bool kMasked>
  __device__ Ticket attend(Ticket ticket, bool& next_is_loaded_and_full) {
    const auto descriptor = [](const Tile<kHeadDim>& tile) {
      return wgmma::descriptor(cute::cast_smem_ptr_to_uint(tile), kPanelBytes);
    };

    float scores[kRows / 2];
    const uint64_t k = descriptor(k_stages_[ticket.stage(kKeys)]);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kHeadDim / 16; ++step) {
      const uint64_t channels = wgmma::advance(k, step / 4 * kPanelBytes + step % 4 * 32);
      wgmma::multiply<T, wgmma::Major::K>(scores, q_ + 4 * step, channels, step > 0);
    }
    cute::warpgroup_commit_batch();
    const Ticket next = read_ticket();
    cute::warpgroup_wait<0>();
    wgmma::pin(scores);
    release(kKeys, ticket);

    result_.template to_logits<kMasked>(scores, p_.scale_log2, kRows - int(ticket.content()));

    // P V goes in parts, so that the tensor cores work on one while the next is exponentiated.
    constexpr int kParts = kRows > 16 ? 2 : 1, kSteps = kRows / 16 / kParts;
    const uint64_t v = descriptor(v_stages_[ticket.stage(kValues)]);
    uint32_t weights[kParts][4 * kSteps];
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      result_.to_weights(scores + 8 * kSteps * part, weights[part]);
      if (part == 0) {
        wait(kValues, ticket);
        wgmma::pin(result_.out);
      }
      wgmma::pin(weights[part]);
      cute::warpgroup_arrive();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const uint64_t rows = wgmma::advance(v, (part * kSteps + step) * 16 * kRowBytes);
        wgmma::multiply<T, wgmma::Major::MN>(result_.out, weights[part] + 4 * step, rows, true);
      }
    }
    cute::warpgroup_commit_batch();
    // Only a test: the next tile may be unable to load until this one's V stage is released.
    next_is_loaded_and_full = !kMasked &&
                              __all_sync(kWholeWarp, pipeline_.loaded(kKeys, next).test(next.place_parity())) &&
                              next.content() == kTile;
    cute::warpgroup_wait<0>();
    wgmma::pin(result_.out);
    release(kValues, ticket);
    return next;
  }

  const ForwardParams& p_;
  Pipeline& pipeline_;
  Tile<kHeadDim>* k_stages_;
  Tile<kHeadDim>* v_stages_;
  int member_;
  uint32_t batch_ = 0;
  const Ticket* cursor_;
  uint32_t q_[kHeadDim / 4];
  Accumulator<T, kHeadDim> result_;
};

}  // namespace attn::vsa
