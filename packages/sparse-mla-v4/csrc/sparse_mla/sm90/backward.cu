// The backward of sparse MLA, SM90. A persistent CTA takes items of one query and up to 64 heads, 64 rows at a time.
//
//   Key warpgroup                                  Two query warpgroups
//                                                  Copy the rows K, and for a new item Q and dO
//   (S^T, dP^T) = K (Q, dO)^T, in one product      For a new item, sum O dO
//   P^T and dS^T, which stay in registers
//   dK = dS^T Q + P^T dO, a panel at a time,       dQ += dS K, half of the channels each
//   each leaving while the next is multiplied      Copy the next rows
//
// dK is added to its row by atomics, whose rate bounds the kernel, or else stored as a term for `add_in_order`.
#include <cuda/ptx>
#include <cutlass/arch/reg_reconfig.h>
#include <numbers>

#include "attn/common/accumulator_rows.cuh"
#include "attn/common/online_softmax.cuh"
#include "attn/sm80/async_copy.cuh"
#include "backward_senders.cuh"
#include "common/chain.cuh"

namespace attn::mla {
namespace {

using wgmma::Major;

template <int kDim, class Sender>
class KeySide {
  static constexpr int kPanels = kDim / 64;
  // Panels that leave only during the next tile's scores, so that the memory has work then. Registers limit them.
  static constexpr int kHeld = kDim == kValueDim ? 2 : 1;

 public:
  __device__ KeySide(const BackwardParams& params, BackwardMemory<kDim>& shared) : p_(params), shared_(shared) {}

  __device__ void run() {
    int length = p_.length(blockIdx.x);
    find_slots(blockIdx.x, 0);
    for (uint32_t number = blockIdx.x; number < p_.items; number += gridDim.x) {
      for (int tile = 1, tiles = p_.tiles(length); tile <= tiles; ++tile) {
        await<Event::kLanded>();
        slots_[0] = next_slots_[0], slots_[1] = next_slots_[1];
        find_factors(tile == 1, [&] {
          find_slots(tile < tiles ? number : number + gridDim.x, tile < tiles ? tile : 0);
          length = p_.length(number + gridDim.x);
        });
        sender_ = Sender(p_, number, kTile * (tile - 1) + row(), slots_);
        multiply(tile == tiles);
      }
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) send_held(i);
  }

 private:
  // The first of the thread's two rows.
  __device__ static uint32_t row() { return fresh_thread() / 32 * 16 + fresh_thread() % 32 / 4; }

  __device__ void find_slots(int number, int tile) {
#pragma unroll
    for (int half = 0; half < 2; ++half) next_slots_[half] = p_.slot(number, kTile * tile + row() + 8 * half);
  }

  __device__ void send_held(int i) const { sender_.send(held_[i], kPanels - kHeld + i); }

  // P^T, and dS^T times the scale, which the query side gets too.
  __device__ void find_factors(bool is_first, auto look_ahead) {
    float x[64];  // the scores, and then dP
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < 4 * kPanels; ++step) {
      wgmma::mma_ss<Bf16>(x, shared_.keys[step / 4].channels(step % 4), shared_.heads[step / 4].q.channels(step % 4),
                          step > 0);
      if (step == 0) look_ahead(), cute::warpgroup_arrive();
      if (step % 12 == 8 && step / 12 < kHeld) send_held(step / 12), cute::warpgroup_arrive();
    }
    cute::warpgroup_commit_batch();
    if (is_first) shared_.has_statistics.wait(parity_), parity_ ^= 1;
    const uint32_t thread = fresh_thread(), lane = thread % 32;
    cute::warpgroup_wait<0>();
    wgmma::pin(x);

    const float scale = p_.scale * std::numbers::log2e_v<float>;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float4 of_heads = shared_.statistics[i / 2 * 4 + lane % 4];
      const auto weight = [&](int j, float denominator) {
        return slots_[i % 2] >= 0 ? fast_exp2(fmaf(x[2 * i + j], scale, -denominator)) : 0;
      };
      const float a = weight(0, of_heads.x), b = weight(1, of_heads.y);
      weights_[i] = pack<Bf16>(a, b);
      grad_scores_[i] =
          pack<Bf16>(a * fmaf(x[32 + 2 * i], p_.scale, -of_heads.z), b * fmaf(x[33 + 2 * i], p_.scale, -of_heads.w));
    }
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      shared_.grad_scores.store(thread / 32 * 16 + operand_row(lane), operand_chunk(step, lane),
                                grad_scores_ + 4 * step);
    }
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  }

  __device__ void start_panel(PanelSums& sums, int panel) {
    wgmma::pin(sums);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      wgmma::mma_rs<Bf16, Major::MN>(sums, grad_scores_ + 4 * step, shared_.heads[panel].q.rows(step),
                                     step > 0 || p_.is_never);
    }
#pragma unroll
    for (int step = 0; step < 4 * (64 * panel < kValueDim); ++step) {
      wgmma::mma_rs<Bf16, Major::MN>(sums, weights_ + 4 * step, shared_.heads[panel].grad_out.rows(step), true);
    }
    cute::warpgroup_commit_batch();
  }

  // dK. A copy in other registers leaves, or the next MMA would have to wait for the memory.
  __device__ void multiply(bool is_last) {
    PanelSums sums = {};
    wgmma::pin(weights_), wgmma::pin(grad_scores_);
    start_panel(sums, 0);
    announce<Event::kGradScores>();
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      cute::warpgroup_wait<0>();
      wgmma::pin(sums);
      if (panel + 1 == kPanels && is_last) announce<Event::kHeadsAreFree>();
      if (panel < kPanels - kHeld) {
        sender_.send(sender_.take(sums), panel);
      } else {
        held_[panel - kPanels + kHeld] = sender_.take(sums);
      }
      if (panel + 1 < kPanels) start_panel(sums, panel + 1);
    }
  }

  const BackwardParams& p_;
  BackwardMemory<kDim>& shared_;
  int slots_[2], next_slots_[2];
  uint32_t weights_[16], grad_scores_[16];
  Sender sender_ = {};
  uint32_t parity_ = 0;
  Sender::Copy held_[kHeld] = {};
};

template <int kDim>
class QuerySide {
  static constexpr int kPanels = kDim / 64;
  static constexpr bool kHasRotary = kDim > kValueDim;

 public:
  __device__ QuerySide(const BackwardParams& params, BackwardMemory<kDim>& shared) : p_(params), shared_(shared) {}

  __device__ void run() {
    const auto beside_rotary = [&](int) -> auto& { return shared_.heads[kPanels - 1].grad_out; };
    if (kHasRotary) copy_rows<1>(beside_rotary, [](int) -> const Bf16* { return nullptr; });
    find_slots(blockIdx.x, 0);
    copy_keys();
    for (uint32_t number = blockIdx.x; number < p_.items; number += gridDim.x) {
      // Prologue.
      take_heads(p_.item(number), number == blockIdx.x);
#pragma unroll
      for (int i = 0; i < 128; ++i) grad_q_[i] = grad_rotary_[i / 8] = 0;

      // Mainloop.
      for (int tile = 1, tiles = p_.tiles(p_.length(number)); tile <= tiles; ++tile) {
        if (tile > 1) await_copies_of_all();
        find_slots(tile < tiles ? number : number + gridDim.x, tile < tiles ? tile : 0);
        await<Event::kGradScores>();
        multiply();
        await<Event::kKeysAreFree, 256>();
        copy_keys();
      }
      store_grad_q(p_.item(number));
    }
    await<Event::kHeadsAreFree>();
    await_copies<0>();
  }

 private:
  __device__ static uint32_t thread() { return attn::fresh_thread() - 128; }

  __device__ void find_slots(int number, int tile) {
#pragma unroll
    for (int half = 0; half < 2; ++half) slots_[half] = p_.slot(number, kTile * tile + 32 * half + thread() / 8);
  }

  // Eight lanes copy 128 bytes of a row into each panel. `row_at(half)` gives null for a row of zeros.
  // They give way in L2 to the sums, which an atomic would otherwise have to fetch.
  template <int kCount>
  __device__ void copy_rows(auto panel_at, auto row_at) {
    const uint32_t row = thread() / 8, chunk = thread() % 8;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Bf16* start = row_at(half);
      const Bf16* source = (start ? start : p_.rows) + 8 * chunk;
#pragma unroll
      for (int panel = 0; panel < kCount; ++panel) {
        copy_async<16, true>(panel_at(panel).chunk(row, chunk) + 256 * half, source + 64 * panel, start);
      }
    }
    commit_copies();
  }

  __device__ void copy_keys() {
    copy_rows<kPanels>([&](int panel) -> auto& { return shared_.keys[panel]; },
                       [&](int half) { return slots_[half] < 0 ? nullptr : p_.rows + slots_[half] * p_.row_stride; });
  }

  __device__ void await_copies_of_all() const {
    await_copies<0>();
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    await<Event::kLanded>();
  }

  // Brings in Q and dO, and sums O dO, a quad for each head.
  __device__ void take_heads(const Item& item, bool is_first) {
    const auto head_of = [&](const ByHead<const Bf16>& x, uint32_t row) {
      return item.first_head + row < item.end_head ? x.at(item.row, item.first_head + row) : nullptr;
    };
    if (!is_first) await<Event::kHeadsAreFree>();
    copy_rows<kPanels>([&](int panel) -> auto& { return shared_.heads[panel].q; },
                       [&](int half) { return head_of(p_.q, 32 * half + thread() / 8); });
    copy_rows<kValueDim / 64>([&](int panel) -> auto& { return shared_.heads[panel].grad_out; },
                              [&](int half) { return head_of(p_.grad_out, 32 * half + thread() / 8); });

    const uint32_t row = thread() / 4, lane = thread() % 4;
    const uint32_t head = min(item.first_head + row, uint32_t(item.end_head - 1));
    const bool exists = item.first_head + row < item.end_head;
    const int64_t place = int64_t{item.row} * p_.heads + head;
    const float denominator = p_.denominators[place];
    uint4 words[16];
#pragma unroll
    for (int i = 0; i < 16; ++i)
      words[i] = __ldcs(reinterpret_cast<const uint4*>(p_.out.at(item.row, head)) + 4 * i + lane);
    await_copies_of_all();
    float delta = 0;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const uint4 others = *shared_.heads[i / 2].grad_out.chunk(row, i % 2 * 4 + lane);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 a = unpack<Bf16>((&words[i].x)[j]), b = unpack<Bf16>((&others.x)[j]);
        delta = fmaf(a.x, b.x, fmaf(a.y, b.y, delta));
      }
    }
    delta = quad_sum(delta);
    if (lane == 0) {
      float* statistics = &shared_.statistics[row / 2].x + row % 2;
      statistics[0] = exists ? denominator * std::numbers::log2e_v<float> : kInfinity;
      statistics[2] = exists ? delta * p_.scale : 0;
      if (exists) p_.deltas[place] = delta;
    }
    shared_.has_statistics.arrive();
  }

  // dQ += dS K.
  __device__ void multiply() {
    const uint32_t side = uniform(thread() / 128);
    wgmma::pin(grad_q_);
    if (kHasRotary) wgmma::pin(grad_rotary_);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const uint64_t factors = shared_.grad_scores.rows(step);
      wgmma::mma_ss<Bf16, Major::MN, Major::MN>(grad_q_, factors, shared_.keys[4 * side].rows(step), true);
      if (kHasRotary) {
        const uint64_t keys = wgmma::advance(shared_.keys[kPanels - 1].rows(step), 64 * side);
        wgmma::mma_ss<Bf16, Major::MN, Major::MN>(grad_rotary_, factors, keys, true);
      }
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    wgmma::pin(grad_q_);
    if (kHasRotary) wgmma::pin(grad_rotary_);
  }

  __device__ void store_grad_q(const Item& item) {
    const auto store = [&](const auto& sums, int first_channel) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int head = item.first_head + thread() % 128 / 32 * 16 + thread() % 32 / 4 + 8 * half;
        Bf16* out = p_.grad_q.at(item.row, head) + first_channel;
        for_each_run<Bf16>(
            sums, half, [](float2 pair, int) { return pair; },
            [&](int channel, uint4 words) {
              if (head < item.end_head) __stcs(reinterpret_cast<uint4*>(out + channel), words);
            });
      }
    };
    if (kHasRotary) store(grad_rotary_, kValueDim + thread() / 128 * 32);
    store(grad_q_, thread() / 128 * 256);
  }

  const BackwardParams& p_;
  BackwardMemory<kDim>& shared_;
  int slots_[2];
  float grad_q_[128], grad_rotary_[16];
};

template <int kDim>
__global__ void __launch_bounds__(kThreads, 1) sparse_mla_backward(const __grid_constant__ BackwardParams p) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<BackwardMemory<kDim>*>(memory);
  if (threadIdx.x == 0) shared.has_statistics.init(256);
  __syncthreads();
  if (uniform(threadIdx.x / 128) == 0) {
    if (kDim > kValueDim) cutlass::arch::warpgroup_reg_dealloc<152>();
    p.terms ? KeySide<kDim, TermSender<kDim>>(p, shared).run() : KeySide<kDim, SumSender<kDim>>(p, shared).run();
  } else {
    if (kDim > kValueDim) cutlass::arch::warpgroup_reg_alloc<176>();
    QuerySide<kDim>(p, shared).run();
  }
}

template <class T>
ByHead<T> by_head(const Tensor& x) {
  return {data<T>(x), x.stride(0), x.stride(1)};
}

// `sums` is fp32 [N, D]. With `terms`, bf16 [T x M, groups of heads, D], it is left as it is.
void attend_backward(Tensor q, Tensor rows, Tensor indices, Tensor lengths, Tensor out, Tensor denominators,
                     Tensor grad_out, Tensor grad_q, Tensor deltas, Tensor sums, OptionalTensor terms, double scale,
                     int sms) {
  const int heads = q.size(1), groups = divide_up(heads, kGroupHeads), items = q.size(0) * groups;
  const BackwardParams params{by_head<const Bf16>(q),
                              by_head<const Bf16>(out),
                              by_head<const Bf16>(grad_out),
                              by_head<Bf16>(grad_q),
                              data<Bf16>(rows),
                              rows.stride(0),
                              data<int>(indices),
                              data<int>(lengths),
                              data<float>(denominators),
                              data<float>(deltas),
                              data<float>(sums),
                              data<Bf16>(terms),
                              float(scale),
                              heads,
                              int(indices.size(1)),
                              items,
                              groups};
  const auto run = [&]<int kDim>() {
    static_assert(sizeof(BackwardMemory<kDim>) <= 227 * 1024, "a Hopper block has 227 KiB of shared memory");
    launch<sparse_mla_backward<kDim>, kThreads, sizeof(BackwardMemory<kDim>)>(Target(q), std::min(items, sms), params);
  };
  q.size(2) == kValueDim ? run.template operator()<512>() : run.template operator()<576>();
}

}  // namespace
}  // namespace attn::mla

TVM_FFI_DLL_EXPORT_TYPED_FUNC(attend_backward, attn::mla::attend_backward);
