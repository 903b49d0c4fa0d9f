// Finds the tiles that two lists have in common, whatever their order. The producer warp takes 32 of each at a time.
#pragma once

#include "attn/common/warp.cuh"

namespace attn::vsa {

class CommonTiles {
  static constexpr uint32_t kMost = 8192;  // later tiles are loaded for each list

 public:
  // `first(position)` and `second(position)` give a tile, or -1.
  __device__ void find(int tiles, int positions, auto first, auto second) {
    for (uint32_t word = lane_id(); 32 * word < min(uint32_t(tiles), kMost); word += 32)
      of_second_[word] = of_both_[word] = 0;
    __syncwarp();
    for (int position = lane_id(); position < positions; position += 32) {
      if (const uint32_t tile = second(position); tile < kMost) atomicOr(of_second_ + tile / 32, 1u << tile % 32);
    }
    __syncwarp();
    for (int position = lane_id(); position < positions; position += 32) {
      if (const uint32_t tile = first(position); tile < kMost) {
        atomicOr(of_both_ + tile / 32, of_second_[tile / 32] & 1u << tile % 32);
      }
    }
    __syncwarp();
  }

  // Each is true once for a common tile, so one that a list repeats is loaded again. The whole warp calls them.
  __device__ bool first_shares(int tile) { return take(of_second_, tile); }
  __device__ bool second_shares(int tile) { return take(of_both_, tile); }

 private:
  __device__ static bool take(uint32_t* bits, uint32_t tile) {
    const bool is_lowest = __ffs(__match_any_sync(kWholeWarp, tile)) - 1 == lane_id();
    return is_lowest && tile < kMost && atomicAnd(bits + tile / 32, ~(1u << tile % 32)) >> tile % 32 & 1;
  }

  uint32_t of_second_[kMost / 32], of_both_[kMost / 32];
};

}  // namespace attn::vsa
