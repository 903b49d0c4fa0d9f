// Block-sparse attention forward, SM90, in the frame of sweep.cuh. Each of three math warpgroups holds Q
// in registers: S = Q K^T, softmax, O += P V. An empty list yields out = 0, lse = -inf.
#pragma once

#include <numbers>

#include "accumulator.cuh"
#include "attn/floats.cuh"
#include "sweep.cuh"

namespace attn::vsa {

template <class T, int kHeadDim>
class Forward {
 public:
  static constexpr int kMembers = kForwardMembers, kRegisters = 160, kHelperRegisters = 32;

  __device__ Forward(const ForwardParams& params, Member<kHeadDim>& member) : p_(params), member_(member) {}

  __device__ void begin(Ticket ticket, int) {
    member_.take(kKeys, ticket, q_);
    result_.reset();
  }

  // Folds a loaded key tile of kRows rows into the result, and returns the next ticket.
  template <int kRows, bool kMasked>
  __device__ Ticket attend(Ticket ticket, bool& next_is_loaded_and_full) {
    float scores[kRows / 2];
    const Tile<kHeadDim>&k = member_.stage(kKeys, ticket), &v = member_.stage(kValues, ticket);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kHeadDim / 16; ++step) {
      wgmma::multiply<T, wgmma::Major::K>(scores, q_ + 4 * step, k.channels(step), step > 0);
    }
    cute::warpgroup_commit_batch();
    const Ticket next = member_.read_ticket();
    const uint64_t valid = kMasked ? member_.valid_keys(ticket) : ~uint64_t{0};
    cute::warpgroup_wait<0>();
    wgmma::pin(scores);
    member_.release(kKeys, ticket);

    result_.to_logits(scores, p_.sweep.scale_log2, valid);

    // P V goes in parts, so that the tensor cores work on one while the next is exponentiated.
    constexpr int kParts = kRows > 16 ? 2 : 1, kSteps = kRows / 16 / kParts;
    uint32_t weights[kParts][4 * kSteps];
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      result_.to_weights(scores + 8 * kSteps * part, weights[part]);
      if (part == 0) {
        member_.wait(kValues, ticket);
        wgmma::pin(result_.out);
      }
      wgmma::pin(weights[part]);
      cute::warpgroup_arrive();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        wgmma::multiply<T, wgmma::Major::MN>(result_.out, weights[part] + 4 * step, v.rows(part * kSteps + step), true);
      }
    }
    cute::warpgroup_commit_batch();
    next_is_loaded_and_full = !kMasked && member_.is_loaded_and_full(next);
    cute::warpgroup_wait<0>();
    wgmma::pin(result_.out);
    member_.release(kValues, ticket);
    return next;
  }

  __device__ void finish(int batch, int head, int tile) const {
    const Tiling& tiling = p_.sweep.queries;
    const Place place = tiling.place(tile);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Row row = tiling.row(place, accumulator_row(half));
      const float total = quad_sum(result_.sum[half]), inverse = total == 0 ? 0 : __fdividef(1, total);
      if (p_.results.lse.data && row.exists && lane_id() % 4 == 0) {
        *p_.results.lse.row<float>(batch, head, row.token) =
            (result_.offset[half] + __log2f(total)) * std::numbers::ln2_v<float>;
      }
      const auto normalise = [&](float2 x, int) { return float2{x.x * inverse, x.y * inverse}; };
      const auto store = [&](const Strided& tensor, int channel, uint4 words) {
        if (row.exists) __stcs(reinterpret_cast<uint4*>(tensor.row<T>(batch, head, row.token) + channel), words);
      };
      if (!p_.results.coarse.data) {
        for_each_run<T>(result_.out, half, normalise,
                        [&](int channel, uint4 words) { store(p_.results.out, channel, words); });
        continue;
      }

      uint4 gates[kHeadDim / 32];
#pragma unroll
      for (int chunk = 0; chunk < kHeadDim / 32; ++chunk) {
        const uint4* gate =
            reinterpret_cast<const uint4*>(p_.results.gate.row<T>(batch, head, row.token)) + 4 * chunk + lane_id() % 4;
        const uint32_t ones = pack<T>(1, 1);
        gates[chunk] = p_.results.gate.data && row.exists ? __ldcs(gate) : make_uint4(ones, ones, ones, ones);
      }
      const float* coarse = p_.results.coarse.row<const float>(batch, head, tile >> tiling.tile_shift);
      int chunk = 0;
      for_each_run<T>(result_.out, half, normalise, [&](int channel, uint4 words) {
        if (p_.results.fine.data) store(p_.results.fine, channel, words);
        const Floats8 gated = Floats8::of<T>(gates[chunk++]) * Floats8::load(coarse + channel);
        store(p_.results.out, channel, (Floats8::of<T>(words) + gated).template rounded<T>());
      });
    }
  }

 private:
  const ForwardParams& p_;
  Member<kHeadDim>& member_;
  uint32_t q_[kHeadDim / 4];
  Accumulator<T, kHeadDim> result_;
};

template <class T, int kHeadDim>
__global__ void __launch_bounds__((kForwardMembers + 1) * 128, 1)
    block_sparse_forward(const __grid_constant__ ForwardParams p) {
  run_sweep<Forward<T, kHeadDim>, kHeadDim>(p, nullptr);
}

template <class T, int kHeadDim>
void launch_forward(const Target& target, int blocks, const ForwardParams& params) {
  launch<block_sparse_forward<T, kHeadDim>, (kForwardMembers + 1) * 128, sizeof(SweepMemory<kHeadDim>)>(target, blocks,
                                                                                                      params);
}

}  // namespace attn::vsa
