// The frame of the forward and query-gradient kernels. A persistent CTA computes neighbouring 64-row
// query tiles of one head, its members, each on a math warpgroup. L2 traffic bounds these kernels, so a
// key tile is loaded once for all members that list it, and only its valid rows.
//
//   Warps of the last warpgroup
//   0  planner   merges the members' lists into batches of loads
//   1  K loader  one thread issues TMA for the Q and K tiles
//   2  V loader  one thread issues TMA for the dO and V tiles
//
//   Barrier          Signalled by   Awaited by     Arrivals           Meaning
//   batch_ready[i]   planner        loaders, math  32                 batch i is written
//   batch_free[i]    loaders, math  planner        2 + 128 a member   all are done with batch i
//   loaded[K|V][n]   loader         its members    1 + bytes          load n of the sequence has arrived
//   free[K|V][s]     its members    loader         128 a member       stage s has been read; the loader
//                                                                     arrives for those that skip it
//
// Shared memory at D = 128: 7 K and 6 V stages of 16 KiB, and 16 KiB for the plan.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "loader.cuh"
#include "planner.cuh"

#include <cute/arch/cluster_sm90.hpp>

namespace attn::vsa {

template <int kHeadDim>
struct SweepMemory {
  Tile<kHeadDim> k[kStages<kKeys>], v[kStages<kValues>];
  Pipeline pipeline;
  PlannerState planner;
};
static_assert(sizeof(SweepMemory<128>) <= 227 * 1024, "a Hopper block has 227 KiB of shared memory");

// A math warpgroup's end of the pipeline.
template <int kHeadDim>
class Member {
 public:
  __device__ Member(const Sweep& sweep, SweepMemory<kHeadDim>& shared, int number)
      : sweep_(sweep), shared_(shared), number_(number) {}

  // For each query tile: `math.begin`, then `math.attend` on each loaded key tile, then `math.finish`.
  template <class Math>
  __device__ void run(Math& math) {
    cursor_ = shared_.pipeline.wait_batch(0).tickets[number_];
    Ticket ticket = or_next_batch(read_ticket());
    while (ticket.content() != kStop) {
      const Item& item = shared_.pipeline.batch(batch_).item;
      const int flat_head = item.batch * sweep_.heads.divisor + item.head;
      const int flat_tile = flat_head * sweep_.q_tiles.divisor + item.first_tile + number_;
      math.begin(ticket, flat_tile);
      ticket = read_ticket();
      while ((ticket = or_next_batch(ticket)).content() < kQuery) {
        wait(kKeys, ticket);
        if (ticket.content() == kTile) {
          bool next_is_loaded_and_full;
          do {
            ticket = math.template attend<kTile, false>(ticket, next_is_loaded_and_full);
          } while (next_is_loaded_and_full);
        } else {
          bool unused;
          const int size = ticket.size();
          ticket = size == 0   ? math.template attend<rows_of_class(0), true>(ticket, unused)
                   : size == 1 ? math.template attend<rows_of_class(1), true>(ticket, unused)
                               : math.template attend<rows_of_class(2), true>(ticket, unused);
        }
      }
      int head_of_batch, tile, batch, head;
      sweep_.q_tiles(head_of_batch, tile, flat_tile);
      sweep_.heads(batch, head, head_of_batch);
      math.finish(batch, head, tile);
    }
  }

  __device__ Ticket read_ticket() { return {{uniform((cursor_++)->bits)}}; }

  __device__ const Tile<kHeadDim>& stage(Operand operand, Ticket ticket) const {
    return (operand == kKeys ? shared_.k : shared_.v)[ticket.stage(operand)];
  }

  __device__ void wait(Operand operand, Ticket ticket) {
    shared_.pipeline.loaded(operand, ticket).wait(ticket.place_parity());
  }

  // Only a test: the next tile may be unable to load until the present one's stages are released.
  __device__ bool is_loaded_and_full(Ticket next) {
    return __all_sync(kWholeWarp, shared_.pipeline.loaded(kKeys, next).test(next.place_parity())) &&
           next.content() == kTile;
  }

  // After a product has completed, one lane can speak for its warp.
  __device__ void release(Operand operand, Ticket ticket) {
    shared_.pipeline.free(operand, ticket).arrive_if(lane_id() == 0, 32);
  }

  // Moves a query tile from its stage to registers.
  __device__ void take(Operand operand, Ticket ticket, uint32_t (&words)[kHeadDim / 4]) {
    wait(operand, ticket);
    stage(operand, ticket).read(ticket, words);
    // Without this fence the arrival can overtake the reads, and TMA then overwrites the stage too early.
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    shared_.pipeline.free(operand, ticket).arrive();
  }

  // Bit `wgmma::column_of(i)` says whether this thread's accumulator element i belongs to a valid key.
  __device__ uint64_t valid_keys(Ticket ticket) const { return sweep_.keys.valid_rows(ticket) >> (lane_id() % 4 * 2); }

 private:
  __device__ Ticket or_next_batch(Ticket ticket) {
    while (ticket.content() == kEndOfBatch) {
      shared_.pipeline.batch_free(batch_).arrive();
      cursor_ = shared_.pipeline.wait_batch(++batch_).tickets[number_];
      ticket = read_ticket();
    }
    return ticket;
  }

  const Sweep& sweep_;
  SweepMemory<kHeadDim>& shared_;
  int number_;
  uint32_t batch_ = 0;
  const Ticket* cursor_;
};

template <class Math, int kHeadDim, class Params>
__device__ void run_sweep(const Params& p, const TileMaps* grad_out) {
  constexpr int kMembers = Math::kMembers;
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<SweepMemory<kHeadDim>*>(memory);
  const Sweep& sweep = p.sweep;
  const int warp = uniform(threadIdx.x / 32), helper = warp - 4 * kMembers;

  if (helper == 3 && lane_id() < 3) {
    const TileMaps& tensor = lane_id() == 0 ? sweep.q : lane_id() == 1 ? sweep.k : sweep.v;
    cute::prefetch_tma_descriptor(&tensor.maps[size_class(kTile)]);
  }
  shared.pipeline.init(kMembers);
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  __syncthreads();

  if (helper < 0) {
    cutlass::arch::warpgroup_reg_alloc<Math::kRegisters>();
    Member<kHeadDim> member(sweep, shared, warp / 4);
    Math math(p, member);
    member.run(math);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<Math::kHelperRegisters>();
    if (helper == 0) {
      Planner<kMembers>(sweep, shared.pipeline, shared.planner).run();
    } else if (helper == 1 && cute::elect_one_sync()) {
      Loader<kKeys, kHeadDim, kMembers>(shared.pipeline, shared.k, sweep.k, &sweep.q).run();
    } else if (helper == 2 && cute::elect_one_sync()) {
      Loader<kValues, kHeadDim, kMembers>(shared.pipeline, shared.v, sweep.v, grad_out).run();
    }
  }
}

}  // namespace attn::vsa
