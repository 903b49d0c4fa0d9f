// A warpgroup that sums the weighted values of 256 channels, and writes them out.
#pragma once

#include "../common/fp8.cuh"
#include "../common/results.cuh"
#include "../common/signals.cuh"
#include "attn/accumulator_rows.cuh"
#include "memory.cuh"

namespace attn::mla {

template <int kDim>
class Value {
  static constexpr int kChannels = kValueDim / 2, kCount = kChannels / 2;

 public:
  __device__ Value(const Params& params, Memory<kDim>& shared, uint32_t side)
      : p_(params), shared_(shared), side_(side) {}

  __device__ void run() {
    for (uint32_t number = blockIdx.x, turn = 0; number < p_.items; number += gridDim.x, ++turn) {
#pragma unroll
      for (float& x : sum_) x = 0;
      while (!add_tile()) release_weights();
      rescale(shared_.slots[tiles_ % 2].multipliers);
      release_weights();

      const Item item = p_.item(number);
      if (p_.partials.splits > 1) {
        store_partial(item);
        continue;
      }
      if (p_.results.out.data) store_bf16(item);
      if (p_.results.fp8_values.data) store_fp8(item, shared_.rotations[turn % Memory<kDim>::kTurns]);
      if (p_.signals.o_ready) {
        meet<Meeting::kValue>();
        if (threadIdx.x == 128) announce(p_, item);
      }
    }
  }

 private:
  __device__ void release_weights() { shared_.weights_free[tiles_++ % 2].arrive(); }

  __device__ void rescale(const float* by_head) {
    const float factors[] = {by_head[accumulator_row(0)], by_head[accumulator_row(1)]};
    if (__all_sync(kWholeWarp, factors[0] == 1 && factors[1] == 1)) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sum_[i] *= factors[i / 2 % 2];
  }

  // Returns whether it was the item's last tile.
  __device__ bool add_tile() {
    const uint32_t slot = tiles_ % 2;
    shared_.weights_ready[slot].wait(tiles_ / 2 % 2);
    const uint32_t stage = uniform(shared_.slots[slot].stage);
    rescale(shared_.slots[slot].factors);
    wgmma::pin(sum_);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kStageRows / 16; ++step) {
      // ptxas refuses N = 256 in a kernel that starts with 128 registers.
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        auto& sum = reinterpret_cast<float(&)[kCount / 2]>(sum_[half * kCount / 2]);
        const uint64_t values = shared_.stages[stage][4 * side_ + 2 * half].rows(step);
        wgmma::multiply_shared<Bf16, wgmma::Major::MN>(sum, shared_.weights.channels(2 * slot + step), values, true);
      }
    }
    cute::warpgroup_commit_batch();
    const bool is_last = uniform(shared_.slots[slot].is_last);
    cute::warpgroup_wait<0>();
    wgmma::pin(sum_);
    shared_.free[stage].arrive_if(lane_id() == 0, 32);
    return is_last;
  }

  __device__ void store_partial(const Item& item) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int head = item.first_head + accumulator_row(half);
      if (head >= p_.results.heads) continue;
      const int64_t part = (int64_t{item.row} * p_.results.heads + head) * p_.partials.splits + item.split;
      float2* pairs = reinterpret_cast<float2*>(p_.partials.out + part * kValueDim + side_ * kChannels) + lane_id() % 4;
#pragma unroll
      for (int i = 2 * half; i < kCount; i += 4) pairs[i / 4 * 4] = {sum_[i], sum_[i + 1]};
    }
  }

  // Whether none of the eight heads in this half of the warp's rows exists.
  __device__ bool is_void(const Item& item, int half) const {
    return uniform(item.first_head + accumulator_row(half)) >= p_.results.heads;
  }

  __device__ void store_bf16(const Item& item) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (is_void(item, half)) continue;
      const int head = item.first_head + accumulator_row(half);
      Bf16* destination = p_.results.out.at(item.row, head) + side_ * kChannels;
      for_each_run<Bf16>(
          sum_, half, [](float2 x, int) { return x; },
          [&](int channel, uint4 words) {
            if (head < p_.results.heads) __stcs(reinterpret_cast<uint4*>(destination + channel), words);
          });
    }
  }

  __device__ void store_fp8(const Item& item, const typename Memory<kDim>::Rotations& rotations) {
    if (side_ == 1 && rotations.has_out) {
      constexpr int kFirst = kCount - kRotaryDim / 2;
#pragma unroll
      for (int i = kFirst; i < kCount; i += 2) {
        const float2 x = rotated<-1>({sum_[i], sum_[i + 1]}, rotations.out, (i - kFirst) / 4 * 4 + lane_id() % 4);
        sum_[i] = x.x, sum_[i + 1] = x.y;
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (is_void(item, half)) continue;
      const int head = item.first_head + accumulator_row(half);
      const bool exists = head < p_.results.heads;
      uint8_t* codes = p_.results.fp8_values.at(item.row, head) + side_ * kChannels;
      const uint32_t low = store_block(sum_ + 2 * half, codes, exists);
      const uint32_t high = store_block(sum_ + 2 * half + kCount / 2, codes + kChannels / 2, exists);
      if (exists && lane_id() % 4 == 0) {
        reinterpret_cast<uint16_t*>(p_.results.fp8_scales.at(item.row, head))[side_] = low | high << 8;
      }
    }
  }

  // Quantises 128 channels of a head, whose pairs are four elements apart in x, and returns their exponent.
  __device__ static uint32_t store_block(const float* x, uint8_t* codes, bool exists) {
    float largest = 0;
#pragma unroll
    for (int i = 0; i < 64; i += 4) largest = fmaxf(largest, fmaxf(fabsf(x[i]), fabsf(x[i + 1])));
    const uint32_t exponent = output_exponent(quad_max(largest));
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      uint32_t words[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float* y = x + 32 * run + 8 * j;
        words[j] = to_e4m3(y[0], y[1], exponent) | to_e4m3(y[4], y[5], exponent) << 16;
      }
      // Word j now has pair j of the lane's first eight channels in its low half, and of the others in its high half.
      quad_transpose(words);
      const uint4 bytes{__byte_perm(words[0], words[1], 0x5410), __byte_perm(words[2], words[3], 0x5410),
                        __byte_perm(words[0], words[1], 0x7632), __byte_perm(words[2], words[3], 0x7632)};
      if (exists) __stcs(reinterpret_cast<uint4*>(codes) + 4 * run + lane_id() % 4, bytes);
    }
    return exponent;
  }

  const Params& p_;
  Memory<kDim>& shared_;
  uint32_t side_;
  uint32_t tiles_ = 0;  // added so far, of all items
  float sum_[kCount];
};

}  // namespace attn::mla
