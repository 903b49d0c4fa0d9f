// The rows of a warpgroup's accumulator, on their way to memory. `attn/sm90/wgmma.cuh` gives the layout.
#pragma once

#include "attn/common/warp.cuh"

namespace attn {

// A thread holds slices of two rows of its warpgroup's accumulator: `half` 0 and 1.
__device__ inline int accumulator_row(int half) { return threadIdx.x % 128 / 32 * 16 + lane_id() / 4 + 8 * half; }

// Rounds one of those rows to T and calls `visit(channel, words)` on runs of eight channels.
// `value(x, channel)` gives what is stored for the pair of elements x. The whole warp must call this.
template <class T, int kCount, class Value, class Visit>
__device__ void for_each_run(const float (&accumulator)[kCount], int half, Value value, Visit visit) {
#pragma unroll
  for (int chunk = 0; chunk < kCount / 16; ++chunk) {
    uint32_t words[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int i = 16 * chunk + 4 * j + 2 * half;
      const float2 pair = value(float2{accumulator[i], accumulator[i + 1]}, 32 * chunk + 8 * j + lane_id() % 4 * 2);
      words[j] = pack<T>(pair.x, pair.y);
    }
    quad_transpose(words);
    visit(32 * chunk + lane_id() % 4 * 8, make_uint4(words[0], words[1], words[2], words[3]));
  }
}

}  // namespace attn
