// Sparse MLA with mma.sync and cp.async, for 8.x and 12.x. A persistent CTA of eight warps fills an SM.
//
// The warps form four teams for 64 heads, or two for up to 32. Q and the output take up to 200 registers of each thread,
// which leaves none for warps that only gather. So they also load, and all meet once for each tile.
#pragma once

#include "common/chain.cuh"
#include "loader.cuh"
#include "sparse_mla/common/team.cuh"

namespace attn::mla {

inline constexpr int kThreads = 256;

template <int kDim>
struct Memory {
  Stages<kDim> stages;
  Panel<kStageRows> parts[4];  // of each team's scores
  float2 squares[kThreads / 4];
  volatile uint32_t items[kThreads];  // the current one's number, for which a thread has no register
};

template <int kDim, int kTeamWarps>
class Attention {
  static constexpr int kPanels = kDim / 64;

 public:
  __device__ Attention(const Params& params, Memory<kDim>& shared) : p_(params), shared_(shared), team_(params) {}

  __device__ void run() {
    load_query(p_.item(blockIdx.x));
    Loader<kDim> loader(p_, shared_.stages);
    for (uint32_t number = blockIdx.x; number < p_.items; number += gridDim.x) {
      // Prologue. With up to 16 heads, the second team only loads.
      const bool has_heads = kTeamWarps == 2 || all_agree(first_head(p_.item(number)) < p_.item(number).end_head);
      shared_.items[attn::fresh_thread()] = number;
      arrange_query(p_.item(number).row);
      if (number + gridDim.x < p_.items) prefetch_query(p_.item(number + gridDim.x));
      team_.clear();

      // Mainloop.
      for (bool is_first = true; is_first || !loader.ends_item(); is_first = false) {
        typename Team<kDim, kTeamWarps>::Weights weights;
        loader.advance();
        if (has_heads) {
          team_.score(loader.panels(), shared_.parts[team()]);
          meet();
          team_.weigh(shared_.parts[team()], loader.valid(), is_first, weights);
        }
        loader.hand_over();
        if (has_heads) team_.add(loader.panels(), weights);
        loader.widen();
      }

      // Epilogue, during which the next item's Q arrives.
      number = uniform<uint32_t>(shared_.items[attn::fresh_thread()]);
      const Item item = p_.item(number);
      const float2 sinks = team_.sinks(first_head(item));
      const float* cos_sin = p_.results.rotation.of(item.row);
      const struct {
        const float* out;
        bool has_out;
      } rotations{cos_sin, cos_sin != nullptr};
      load_query(number + gridDim.x < p_.items ? p_.item(number + gridDim.x) : Item{});
      if (has_heads) team_.store(item, first_head(item), sinks, rotations);
    }
  }

 private:
  __device__ static uint32_t team() { return attn::fresh_thread() / 32 / kTeamWarps; }

  __device__ int first_head(const Item& item) const { return item.first_head + 16 * team(); }

  __device__ void meet() const { asm volatile("bar.sync %0, %1;" ::"r"(1 + team()), "n"(32 * kTeamWarps) : "memory"); }

  // Otherwise all SMs would ask the memory for theirs at the same time.
  __device__ void prefetch_query(const Item& item) const {
    const uint32_t thread = attn::fresh_thread(), head = item.first_head + thread / 4;
    if (head >= item.end_head) return;
#pragma unroll
    for (int first = 0; first < kPanels; first += 4) {
      if (first + thread % 4 < kPanels) prefetch(p_.q.at(item.row, head) + 64 * (first + thread % 4));
    }
  }

  // Each lane of a quad loads eight channels of the warp's half panels, for its two heads.
  __device__ void load_query(const Item& item) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int head = first_head(item) + 8 * half + fresh_thread() % 32 / 4;
      const uint4* source =
          reinterpret_cast<const uint4*>(p_.q.at(item.row, head)) + 4 * team_.side() + fresh_thread() % 4;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const uint4 words = head < item.end_head ? __ldcs(source + 8 * panel) : uint4{};
        uint32_t* q = team_.q + 8 * panel + half;
        q[0] = words.x, q[2] = words.y, q[4] = words.z, q[6] = words.w;
      }
    }
  }

  __device__ void arrange_query(int row) {
    // Turn the loaded words into A operands.
#pragma unroll
    for (int i = 0; i < 2 * kPanels; ++i) {
      uint32_t* q = team_.q + i / 2 * 8 + i % 2;
      uint32_t words[4] = {q[0], q[2], q[4], q[6]};
      quad_transpose(words);
      q[0] = words[0], q[2] = words[1], q[4] = words[2], q[6] = words[3];
    }
    team_.start_softmax();

    // For the fused q step, add the squares of the other half panels.
    const float* cos_sin = p_.q_rotation.of(row);
    if (!all_agree(cos_sin)) return;
    Squares squares;
    squares.add(team_.q, 8 * kPanels);
    const uint32_t thread = attn::fresh_thread();
    const float2 mine{quad_sum(squares.of_head[0]), quad_sum(squares.of_head[1])};
    if (thread % 4 == 0) shared_.squares[thread / 4] = mine;
    meet();
    const float2 other = shared_.squares[thread / 4 ^ 8];
    team_.finish_query({squares.of_head[0] + other.x / 4, squares.of_head[1] + other.y / 4}, cos_sin);
  }

  const Params& p_;
  Memory<kDim>& shared_;
  Team<kDim, kTeamWarps> team_;
};

template <int kDim, int kTeamWarps>
__global__ void __launch_bounds__(kThreads, 1) sparse_mla_sm80(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) uint8_t memory[];
  await_turn();
  if (p.partials.splits > 1) admit_next();
  Attention<kDim, kTeamWarps>(p, *reinterpret_cast<Memory<kDim>*>(memory)).run();
}

template <int kDim>
void launch_attention(const Target& target, int blocks, const Params& params) {
  constexpr int kBytes = sizeof(Memory<kDim>);
  static_assert(kBytes <= kSharedLimit);
  if (params.group_heads > 32) {
    launch<sparse_mla_sm80<kDim, 2>, kThreads, kBytes, kChained>(target, blocks, params);
  } else {
    launch<sparse_mla_sm80<kDim, 4>, kThreads, kBytes, kChained>(target, blocks, params);
  }
}

}  // namespace attn::mla
