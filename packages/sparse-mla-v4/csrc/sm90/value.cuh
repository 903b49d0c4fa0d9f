// A warpgroup of the wide kernel that sums the weighted values of 256 channels, and writes them out.
#pragma once

#include "../common/signals.cuh"
#include "attn/tensor_map.cuh"
#include "../common/online_softmax.cuh"
#include "wide_memory.cuh"
#include "../common/write_out.cuh"

namespace attn::mla {

// The bf16 output, in boxes of 16 heads by 64 channels.
inline CUtensorMap output_map(const Params& p) {
  const auto& out = p.results.out;
  return tensor_map_16bit(out.data,
                          {{kValueDim, 1, 64}, {p.results.heads, out.head_stride, 16}, {p.rows, out.row_stride, 1}});
}

template <int kDim>
class Value {
  using Memory = WideMemory<kDim>;
  static constexpr int kChannels = kValueDim / 2, kCount = kChannels / 2;

 public:
  __device__ Value(const Params& params, const CUtensorMap& out, Memory& shared)
      : p_(params), out_(out), shared_(shared), ring_(shared.ring), warp_(uniform(threadIdx.x / 32 - 4)) {}

  __device__ void run() {
    for (uint32_t number = blockIdx.x; number < p_.items; number += gridDim.x) {
      const Item item = p_.item(number);
      for (int half = 0; half <= has_second_half(item); ++half) next_.advance();
#pragma unroll
      for (float& x : sum_) x = 0;
      // With a branch round the releases, the compiler takes this role as divergent.
      for (bool is_last = false; !is_last;) {
        is_last = add_tile();
        release_stage(!is_last), release_weights(!is_last);
      }
      const auto& slot = shared_.slots[tiles_ % 2];
      rescale(sum_, slot.multipliers[quad()]);

      const int first_head = item.first_head + warp_ % 4 * 16;
      const bool is_split = p_.partials.splits > 1;
      if (p_.results.out.data && !is_split) store_through_stage(item, first_head);
      release_stage();
      if (const uint32_t row = 32 * warp_ + lane_id(); warp_ < 2) {
        store_statistics(p_, item, item.first_head + row, slot.statistics[row]);
      }
      release_weights();
      const WriteOut<kCount> write{p_, item, first_head, int(side() * kChannels), sum_};
      if (is_split) {
        write.partial();
      } else if (p_.results.fp8_values.data) {
        write.fp8(ring_.rotations(number / gridDim.x));
      }
      if (p_.signals.o_ready) {
        cuda::ptx::cp_async_bulk_wait_group(cuda::ptx::n32_t<0>{});
        cuda::ptx::fence_proxy_async(cuda::ptx::space_global);
        meet<Meeting::kValue>();
        if (threadIdx.x == 128) announce(p_, item);
      }
    }
  }

 private:
  __device__ uint32_t side() const { return warp_ / 4; }
  __device__ static uint32_t quad() { return threadIdx.x % 128 / 4; }

  __device__ void release_weights(bool condition = true) {
    shared_.weights_free[tiles_ % 2].arrive_if(condition);
    if (condition) ++tiles_;
  }

  __device__ void release_stage(bool condition = true) {
    ring_.free[next_.index()].arrive_if(condition);
    if (condition) next_.advance();
  }

  // Returns whether it was the item's last tile.
  __device__ bool add_tile() {
    const uint32_t slot = tiles_ % 2, stage = next_.index();
    shared_.weights_ready[slot].wait(tiles_ / 2 % 2);
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);  // for P: the score warps have less time for it
    rescale(sum_, shared_.slots[slot].factors[quad()]);
    wgmma::pin(sum_);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kStageRows / 16; ++step) {
      // ptxas refuses N = 256 in a kernel that starts with 128 registers.
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        auto& sum = reinterpret_cast<float(&)[kCount / 2]>(sum_[half * kCount / 2]);
        const uint64_t values = ring_.steps[stage][4 * side() + 2 * half].rows(step);
        wgmma::multiply_shared<Bf16, wgmma::Major::MN>(sum, shared_.weights.channels(2 * slot + step), values, true);
      }
    }
    cute::warpgroup_commit_batch();
    const bool is_last = __any_sync(kWholeWarp, ring_.notes[stage].is_last);
    cute::warpgroup_wait<0>();
    wgmma::pin(sum_);
    return is_last;
  }

  // Each warp passes its boxes through the two halves of one panel of the last tile's stage.
  __device__ void store_through_stage(const Item& item, int first_head) {
    meet<Meeting::kValue>();  // no product reads the stage any more
    if (first_head >= item.end_head) return;
    auto* halves = reinterpret_cast<Panel<16>*>(&ring_.steps[next_.index()][warp_]);
    const uint32_t lane = fresh_thread() % 32;
#pragma unroll
    for (int box = 0; box < kChannels / 64; ++box) {
      Panel<16>& half = halves[box % 2];
      if (box >= 2) cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<1>{});
      __syncwarp();
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const float* x = sum_ + 32 * box + 8 * step;
        const uint32_t words[] = {pack<Bf16>(x[0], x[1]), pack<Bf16>(x[2], x[3]), pack<Bf16>(x[4], x[5]),
                                  pack<Bf16>(x[6], x[7])};
        half.store(operand_row(lane), operand_chunk(step, lane), words);
      }
      cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
      __syncwarp();
      store_box(&half, side() * kChannels + 64 * box, first_head, item.row);
      cuda::ptx::cp_async_bulk_commit_group();
    }
    cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<0>{});
  }

  // The output should not push the pools' rows out of L2.
  __device__ void store_box(const void* box, int channel, int head, int row) const {
    constexpr uint64_t kEvictFirst = 0x12f0000000000000;
    asm volatile("{ .reg .pred p; elect.sync _|p, -1; @p cp.async.bulk.tensor.3d.global.shared::cta.bulk_group"
                 ".L2::cache_hint [%0, {%2, %3, %4}], [%1], %5; }" ::"l"(&out_), "r"(cute::cast_smem_ptr_to_uint(box)),
                 "r"(channel), "r"(head), "r"(row), "l"(kEvictFirst) : "memory");
  }

  const Params& p_;
  const CUtensorMap& out_;
  Memory& shared_;
  decltype(Memory::ring)& ring_;
  uint32_t warp_;  // of the eight
  Cursor<decltype(Memory::ring)::kStages> next_;
  uint32_t tiles_ = 0;  // added so far, of all items
  float sum_[kCount];
};

}  // namespace attn::mla
