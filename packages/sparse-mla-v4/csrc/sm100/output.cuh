// The SM100 kernel's warpgroup that writes an item's results, while the other warps begin the next.
#pragma once

#include "../common/online_softmax.cuh"
#include "../common/signals.cuh"
#include "../common/write_out.cuh"
#include "memory.cuh"

namespace attn::mla {

template <class Memory>
__device__ void write_results(const Params& p, Memory& shared) {
  using Ring = Memory::Ring;
  const Quarter quarter;
  for (uint32_t number = Ring::first_item(), turn = 0; number < p.items; number += Ring::item_stride(), ++turn) {
    const Item item = Ring::item(p, number);
    const auto& endings = shared.endings[turn % 2];
    shared.ended[turn % 2].wait(turn / 2 % 2);
    if (const uint32_t head = fresh_thread(); head < kGroupHeads) {
      store_statistics(p, item, item.first_head + head, endings[head].statistics);
    }
    __syncwarp();
    tcgen05::wait(shared.sums_ready, turn % 2);

    // A round has 16 heads, and one of the two blocks of 128 channels in this half of the lanes.
#pragma unroll 1
    for (uint32_t round = 0; round < 4; ++round) {
      const uint32_t part = round / 2, first_head = quarter.first_head() + round % 2 * 16;
      const uint32_t block = Ring::kCtas > 1 ? 2 * quarter.half() + part : 2 * part + quarter.half();
      float sums[64];
      tcgen05::load_fragment(shared.tensor_memory + quarter.lanes(round % 2) + kSumColumn + 128 * part, sums);
      const auto* ending = endings + first_head + lane_id() / 4;
      rescale(sums, {ending[0].multiplier, ending[8].multiplier});
      if (round == 3) Memory::report(shared.sums_read);
      WriteOut<64>{p, item, int(item.first_head + first_head), int(128 * block), sums}.all(shared.ring.rotations(turn));
    }
    if (p.signals.o_ready) {
      meet<Meeting::kOutput>();
      if (fresh_thread() == 0) announce(p, item);
      __syncwarp();
    }
  }
}

}  // namespace attn::mla
