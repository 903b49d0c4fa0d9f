// A stage is 32 rows in shared memory, as panels of 64 channels.
#pragma once

#include "attn/common/warp.cuh"
#include "attn/sm90/panel.cuh"
#include "params.cuh"

namespace attn::mla {

inline constexpr int kStageRows = 32;

// The thread's number in its warpgroup.
__device__ inline uint32_t fresh_thread() { return attn::fresh_thread() % 128; }

// The row and chunk that a lane names for an A operand of 16 rows and 16 channels.
__device__ inline uint32_t operand_row(uint32_t lane = lane_id()) { return lane % 16; }
__device__ inline uint32_t operand_chunk(int step, uint32_t lane = lane_id()) { return 2 * step ^ lane / 16; }

}  // namespace attn::mla
