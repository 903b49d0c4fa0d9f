// The backward of sparse MLA, SM90. A persistent CTA takes items of one query and up to 64 heads, 64 rows at a time.
//
// Q, dO and one tile of rows fill shared memory, and dQ most of the registers. For each tile:
//
//   First warpgroup             Second warpgroup
//   S = Q K^T, P                dP = dO K^T, and then dS from the rounded P
//   dQ += dS K, for 256 channels each; then the next tile may arrive
//   dK = dS^T Q + P^T dO, a panel at a time, each of which leaves while the next is multiplied
//
// dK is added to its row by atomics, or else stored as a term that `add_in_order` adds later.
#include <cuda/ptx>
#include <numbers>

#include "attn/common/accumulator_rows.cuh"
#include "attn/sm80/async_copy.cuh"
#include "common/chain.cuh"
#include "sparse_mla/common/stage.cuh"

namespace attn::mla {
namespace {

using wgmma::Major;
constexpr int kThreads = 256, kTile = 64;

struct BackwardParams {
  ByHead<const Bf16> q, out, grad_out;
  ByHead<Bf16> grad_q;
  const Bf16* rows;
  int64_t row_stride;
  const int *indices, *lengths;
  const float* denominators;  // [T, H]
  float *deltas, *sums;       // [T, H] and [N, D]
  Bf16* terms;                // [items, width, D], in place of the sums
  float scale;
  int heads, width, items;
  cutlass::FastDivmod head_groups;

  __device__ Item item(int number) const {
    int row, group;
    head_groups(row, group, number);
    return {row, group * kGroupHeads, min((group + 1) * kGroupHeads, heads)};
  }
};

template <int kDim>
struct BackwardMemory {
  Panel<kTile> q[kDim / 64], keys[kDim / 64], grad_out[kValueDim / 64], weights, grad_scores;
  int slots[2][kTile];  // of this tile and the next, in turns
  float denominators[kGroupHeads], deltas[kGroupHeads];
};

template <int kDim>
class Backward {
  static constexpr int kPanels = kDim / 64;
  static constexpr bool kHasRotary = kDim > kValueDim;
  using Sums = float[kTile / 2];

 public:
  __device__ Backward(const BackwardParams& params, BackwardMemory<kDim>& shared)
      : p_(params), shared_(shared), side_(uniform(threadIdx.x / 128)) {}

  __device__ void run() {
    if (threadIdx.x < kTile) shared_.slots[0][threadIdx.x] = slot_of(blockIdx.x, 0);
    __syncthreads();
    copy_keys(0);
    for (uint32_t number = blockIdx.x, turn = 0; number < p_.items; number += gridDim.x) {
      // Prologue.
      const int length = uniform(p_.lengths[p_.item(number).row]);
      take_heads(p_.item(number));
      if (number + gridDim.x < p_.items) prefetch_heads(p_.item(number + gridDim.x));
#pragma unroll
      for (int i = 0; i < 64; ++i) grad_q_[0][i] = grad_q_[1][i] = grad_rotary_[i / 2] = 0;

      // Mainloop. A query without rows still has one tile.
      for (int first = 0; first == 0 || first < length; first += kTile, turn ^= 1) {
        const bool is_last = first + kTile >= length;
        const int next_slot = slot_of(is_last ? number + gridDim.x : number, is_last ? 0 : first + kTile);
        await_tile();
        find_factors(turn);
        if (const uint32_t thread = attn::fresh_thread(); thread < kTile) shared_.slots[turn ^ 1][thread] = next_slot;
        cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
        __syncthreads();
        multiply(turn, int64_t{number} * p_.width + first);
      }
      store_grad_q(p_.item(number));
    }
    await_copies<0>();
  }

 private:
  // For the first kTile threads.
  __device__ int slot_of(uint32_t number, int first) const {
    const uint32_t thread = attn::fresh_thread(), column = first + thread;
    const bool exists = number < p_.items && thread < kTile && column < p_.width;
    return exists ? __ldg(p_.indices + int64_t{p_.item(number).row} * p_.width + column) : -1;
  }

  // Eight lanes copy 128 bytes of a row into each panel. `row_at` gives null for a row of zeros.
  template <int kCount>
  __device__ void copy_rows(Panel<kTile> (&panels)[kCount], auto row_at) {
    const uint32_t thread = attn::fresh_thread();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t row = 32 * half + thread / 8;
      const Bf16* start = row_at(row);
      const Bf16* source = (start ? start : p_.rows) + thread % 8 * 8;
#pragma unroll
      for (int panel = 0; panel < kCount; ++panel) {
        copy_async<16>(panels[panel].chunk(row, thread % 8), source + 64 * panel, start);
      }
    }
    commit_copies();
  }

  __device__ void copy_keys(uint32_t turn) {
    copy_rows(shared_.keys, [&](uint32_t row) {
      const int slot = shared_.slots[turn][row];
      return slot < 0 ? nullptr : p_.rows + slot * p_.row_stride;
    });
  }

  __device__ void await_tile() const {
    await_copies<0>();
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    __syncthreads();
  }

  // Brings in Q and dO, and sums O dO, a quad for each head.
  __device__ void take_heads(const Item& item) {
    const auto head_of = [&](const ByHead<const Bf16>& x) {
      return [&](uint32_t row) {
        return item.first_head + row < item.end_head ? x.at(item.row, item.first_head + row) : nullptr;
      };
    };
    __syncthreads();  // no MMA reads the last item's any more
    copy_rows(shared_.grad_out, head_of(p_.grad_out));
    copy_rows(shared_.q, head_of(p_.q));

    const uint32_t thread = attn::fresh_thread(), row = thread / 4;
    const uint4* out = reinterpret_cast<const uint4*>(head_of(p_.out)(row));
    const int64_t place = int64_t{item.row} * p_.heads + item.first_head + row;
    const float denominator = out ? p_.denominators[place] : cuda::std::numeric_limits<float>::infinity();
    uint4 words[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) words[i] = out ? __ldcs(out + 4 * i + thread % 4) : uint4{};
    await_copies<1>();
    __syncthreads();
    float delta = 0;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const uint4 others = *shared_.grad_out[i / 2].chunk(row, i % 2 * 4 + thread % 4);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 a = unpack<Bf16>((&words[i].x)[j]), b = unpack<Bf16>((&others.x)[j]);
        delta = fmaf(a.x, b.x, fmaf(a.y, b.y, delta));
      }
    }
    delta = quad_sum(delta);
    if (thread % 4 == 0) {
      shared_.deltas[row] = delta, shared_.denominators[row] = denominator * std::numbers::log2e_v<float>;
      if (out) p_.deltas[place] = delta;
    }
  }

  __device__ void prefetch_heads(const Item& item) const {
    const uint32_t thread = attn::fresh_thread(), head = min(item.first_head + thread / 4, uint32_t(item.end_head - 1));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int channel = 64 * (4 * i + thread % 4);
      prefetch(p_.q.at(item.row, head) + channel), prefetch(p_.out.at(item.row, head) + channel);
      prefetch(p_.grad_out.at(item.row, head) + channel);
    }
  }

  // Leaves P and dS, times the scale, in shared memory.
  __device__ void find_factors(uint32_t turn) {
    // S or dP.
    Sums x;
    Panel<kTile>* heads = side_ ? shared_.grad_out : shared_.q;
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < 4 * kPanels; ++step) {
      if (step >= kValueDim / 16 && side_) break;
      wgmma::mma_ss<Bf16>(x, heads[step / 4].channels(step % 4), shared_.keys[step / 4].channels(step % 4), step > 0);
    }
    cute::warpgroup_commit_batch();
    const uint32_t thread = fresh_thread(), lane = thread % 32, row = thread / 32 * 16 + operand_row(lane);
    const float* of_heads = (side_ ? shared_.deltas : shared_.denominators) + thread / 32 * 16 + lane / 4;
    const float of_head[2] = {of_heads[0], of_heads[8]};
    const auto valid_from = [&](int first) {
      return __ballot_sync(kWholeWarp, shared_.slots[turn][first + lane] >= 0) >> lane % 4 * 2;
    };
    const uint32_t valid[2] = {valid_from(0), valid_from(32)};
    cute::warpgroup_wait<0>();
    wgmma::pin(x);

    // P.
    uint32_t words[kTile / 4];
    if (!side_) {
      const float scale = p_.scale * std::numbers::log2e_v<float>;
      const auto weight = [&](int i) {
        return valid[i / 16] >> wgmma::column_of(i % 16) & 1 ? fast_exp2(fmaf(x[i], scale, -of_head[i / 2 % 2])) : 0;
      };
#pragma unroll
      for (int i = 0; i < kTile / 4; ++i) words[i] = pack<Bf16>(weight(2 * i), weight(2 * i + 1));
#pragma unroll
      for (int step = 0; step < 4; ++step) shared_.weights.store(row, operand_chunk(step, lane), words + 4 * step);
    }
    __syncthreads();
    if (!side_) return;

    // dS.
#pragma unroll
    for (int step = 0; step < 4; ++step) shared_.weights.load(row, operand_chunk(step, lane), words + 4 * step);
#pragma unroll
    for (int i = 0; i < kTile / 4; ++i) {
      const float2 weights = unpack<Bf16>(words[i]);
      const auto scaled = [&](int j) { return (x[j] - of_head[i % 2]) * p_.scale; };
      words[i] = pack<Bf16>(weights.x * scaled(2 * i), weights.y * scaled(2 * i + 1));
    }
#pragma unroll
    for (int step = 0; step < 4; ++step) shared_.grad_scores.store(row, operand_chunk(step, lane), words + 4 * step);
  }

  // Starts one panel of dK.
  __device__ void start_grad_keys(Sums& sums, int panel, bool has_values) {
    wgmma::pin(sums);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      wgmma::mma_ss<Bf16, Major::MN, Major::MN>(sums, shared_.grad_scores.rows(step), shared_.q[panel].rows(step),
                                                step > 0);
    }
#pragma unroll
    for (int step = 0; step < 4 * has_values; ++step) {
      wgmma::mma_ss<Bf16, Major::MN, Major::MN>(sums, shared_.weights.rows(step), shared_.grad_out[panel].rows(step),
                                                true);
    }
    cute::warpgroup_commit_batch();
  }

  // `first_term` is that of the tile's first row.
  __device__ void multiply(uint32_t turn, int64_t first_term) {
    // dQ += dS K.
    Sums sums[2] = {};
    wgmma::pin(grad_q_[0]), wgmma::pin(grad_q_[1]);
    if (kHasRotary) wgmma::pin(grad_rotary_);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const uint64_t factors = shared_.grad_scores.channels(step);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        wgmma::mma_ss<Bf16, Major::MN>(grad_q_[half], factors, shared_.keys[4 * side_ + 2 * half].rows(step), true);
      }
      // Each warpgroup sums over half of the rows, and they meet in the epilogue.
      if (kHasRotary && step < 2) {
        const int mine = 2 * side_ + step;
        wgmma::mma_ss<Bf16, Major::MN>(grad_rotary_, shared_.grad_scores.channels(mine),
                                       shared_.keys[kPanels - 1].rows(mine), true);
      }
    }
    cute::warpgroup_commit_batch();

    // Once both warpgroups have read the keys, the next ones are copied.
    start_grad_keys(sums[0], 4 * side_, true);
    cute::warpgroup_wait<1>();
    wgmma::pin(grad_q_[0]), wgmma::pin(grad_q_[1]);
    if (kHasRotary) wgmma::pin(grad_rotary_);
    __syncthreads();
    copy_keys(turn ^ 1);

    // dK.
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i < 3) start_grad_keys(sums[(i + 1) % 2], 4 * side_ + i + 1, true);
      i < 3 ? cute::warpgroup_wait<1>() : cute::warpgroup_wait<0>();
      wgmma::pin(sums[i % 2]);
      send(sums[i % 2], 4 * side_ + i, turn, first_term);
    }
    if (kHasRotary && side_) {
      start_grad_keys(sums[0], kPanels - 1, false);
      cute::warpgroup_wait<0>();
      wgmma::pin(sums[0]);
      send(sums[0], kPanels - 1, turn, first_term);
    }
  }

  __device__ void send(const Sums& x, int panel, uint32_t turn, int64_t first_term) const {
    const uint32_t thread = fresh_thread();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t row = thread / 32 * 16 + thread % 32 / 4 + 8 * half;
      const int slot = shared_.slots[turn][row];
      if (p_.terms) {
        Bf16* term = p_.terms + (first_term + row) * kDim + 64 * panel;
        for_each_run<Bf16>(
            x, half, [](float2 pair, int) { return pair; },
            [&](int channel, uint4 words) {
              if (slot >= 0) __stcs(reinterpret_cast<uint4*>(term + channel), words);
            });
        continue;
      }
      // Neighbouring lanes swap pairs, so that each has four channels, and a quad 64 bytes.
      const bool is_odd = thread % 2;
      float* sums = p_.sums + int64_t{slot} * kDim + 64 * panel + 8 * is_odd + thread % 4 / 2 * 4;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float *low = x + 8 * i + 2 * half, *high = low + 4;
        const float a = __shfl_xor_sync(kWholeWarp, is_odd ? low[0] : high[0], 1);
        const float b = __shfl_xor_sync(kWholeWarp, is_odd ? low[1] : high[1], 1);
        const float4 four = is_odd ? float4{a, b, high[0], high[1]} : float4{low[0], low[1], a, b};
        if (slot >= 0) atomicAdd(reinterpret_cast<float4*>(sums + 16 * i), four);
      }
    }
  }

  __device__ void store_grad_q(const Item& item) {
    const auto store = [&](const auto& sums, int first_channel) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int head = item.first_head + accumulator_row(half);
        Bf16* out = p_.grad_q.at(item.row, head) + first_channel;
        for_each_run<Bf16>(
            sums, half, [](float2 pair, int) { return pair; },
            [&](int channel, uint4 words) {
              if (head < item.end_head) __stcs(reinterpret_cast<uint4*>(out + channel), words);
            });
      }
    };
    store(grad_q_[0], 256 * side_), store(grad_q_[1], 256 * side_ + 128);
    if (!kHasRotary) return;

    // The second warpgroup's rotary sums pass through the room of P and dS.
    float* parts = reinterpret_cast<float*>(&shared_.weights) + fresh_thread();
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kTile / 2; ++i) {
      if (side_) parts[128 * i] = grad_rotary_[i];
    }
    __syncthreads();
    if (side_) return;
#pragma unroll
    for (int i = 0; i < kTile / 2; ++i) grad_rotary_[i] += parts[128 * i];
    store(grad_rotary_, kValueDim);
  }

  const BackwardParams& p_;
  BackwardMemory<kDim>& shared_;
  uint32_t side_;
  float grad_q_[2][64];
  Sums grad_rotary_;
};

template <int kDim>
__global__ void __launch_bounds__(kThreads, 1) sparse_mla_backward(const __grid_constant__ BackwardParams p) {
  extern __shared__ __align__(1024) uint8_t memory[];
  Backward<kDim>(p, *reinterpret_cast<BackwardMemory<kDim>*>(memory)).run();
}

template <class T>
ByHead<T> by_head(const Tensor& x) {
  return {data<T>(x), x.stride(0), x.stride(1)};
}

// `sums` is fp32 [N, D]. With `terms`, bf16 [T x groups of heads x M, D], it is left as it is.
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
