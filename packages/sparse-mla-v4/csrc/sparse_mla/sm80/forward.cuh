// Sparse MLA with mma.sync and cp.async, for 8.x and 12.x. A persistent CTA of eight warps fills an SM.
//
// Each warpgroup is a team for 16 heads, or a wide one for 32. Q and the output take up to 200 registers of each thread,
// which leaves none for warps that only gather. So they also load, and all meet once for each tile.
#pragma once

#include "common/chain.cuh"
#include "loader.cuh"
#include "wide_team.cuh"

namespace attn::mla {

inline constexpr int kThreads = 256;

template <int kDim>
struct Memory {
  Stages<kDim> stages;
  union {
    Panel<kStageRows> parts[2];
    WideTeam<kDim>::Exchange exchanges[2];
  };
  float2 squares[kThreads / 4];
  volatile uint32_t items[kThreads];  // the current one's number, for which a thread has no register
};

template <int kDim, bool kIsWide>
class Attention {
  static constexpr int kPanels = kDim / 64, kQueryWarps = kIsWide ? 2 : 4;

 public:
  __device__ Attention(const Params& params, Memory<kDim>& shared) : p_(params), shared_(shared), team_(params) {}

  __device__ void run() {
    load_query(p_.item(blockIdx.x));
    Loader<kDim> loader(p_, shared_.stages);
    for (uint32_t number = blockIdx.x; number < p_.items; number += gridDim.x) {
      // Prologue. With up to 16 heads, the second team only loads.
      const bool has_heads = kIsWide || all_agree(first_head(p_.item(number)) < p_.item(number).end_head);
      shared_.items[attn::fresh_thread()] = number;
      arrange_query(p_.item(number).row);
      if (number + gridDim.x < p_.items) prefetch_query(p_.item(number + gridDim.x));
      team_.clear();

      // Mainloop.
      for (bool is_first = true, is_last = false; !is_last; is_first = false) {
        loader.advance();
        is_last = loader.ends_item();
        if constexpr (kIsWide) {
          team_.weigh(loader.panels(), shared_.exchanges[team()], loader.valid(), is_first);
          loader.hand_over();
          team_.add(loader.panels(), shared_.exchanges[team()]);
        } else {
          typename Team<kDim>::Weights weights;
          if (has_heads) {
            team_.score(loader.panels(), shared_.parts[team()]);
            meet_on_query<kQueryWarps>();
            team_.weigh(shared_.parts[team()], loader.valid(), is_first, weights);
          }
          loader.hand_over();
          if (has_heads) team_.add(loader.panels(), weights);
        }
        loader.widen();
      }

      // Epilogue, during which the next item's Q arrives.
      number = uniform<uint32_t>(shared_.items[attn::fresh_thread()]);
      const Item item = p_.item(number);
      if constexpr (kIsWide) {
        team_.finish(item, first_head(item), shared_.exchanges[team()]);
      } else if (has_heads) {
        team_.finish(item, first_head(item), team_.sinks(first_head(item)));
      }
      const float* cos_sin = p_.results.rotation.of(item.row);
      const struct {
        const float* out;
        bool has_out;
      } rotations{cos_sin, cos_sin != nullptr};
      load_query(number + gridDim.x < p_.items ? p_.item(number + gridDim.x) : Item{});
      if (has_heads) team_.store(item, first_head(item), rotations);
    }
  }

 private:
  __device__ static uint32_t team() { return attn::fresh_thread() / 128; }

  __device__ int first_head(const Item& item) const { return item.first_head + (kIsWide ? 32 : 16) * team(); }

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
      const int head = first_head(item) + (fresh_thread() / 4 % (kIsWide ? 32 : 8) ^ 8 * half);
      const uint4* source =
          reinterpret_cast<const uint4*>(p_.q.at(item.row, head)) + 4 * team_.q.side() + fresh_thread() % 4;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const uint4 words = head < item.end_head ? __ldcs(source + 8 * panel) : uint4{};
        uint32_t* q = team_.q.words + 8 * panel + half;
        q[0] = words.x, q[2] = words.y, q[4] = words.z, q[6] = words.w;
      }
    }
  }

  __device__ void arrange_query(int row) {
    // Turn the loaded words into A operands.
#pragma unroll
    for (int i = 0; i < 2 * kPanels; ++i) {
      uint32_t* q = team_.q.words + i / 2 * 8 + i % 2;
      uint32_t words[4] = {q[0], q[2], q[4], q[6]};
      quad_transpose(words);
      q[0] = words[0], q[2] = words[1], q[4] = words[2], q[6] = words[3];
    }
    team_.start_softmax();

    // For the fused q step, add the squares of the other half panels.
    const float* cos_sin = p_.q_rotation.of(row);
    if (!all_agree(cos_sin)) return;
    Squares squares;
    squares.add(team_.q.words, 8 * kPanels);
    const uint32_t thread = attn::fresh_thread();
    const float2 mine{quad_sum(squares.of_head[0]), quad_sum(squares.of_head[1])};
    if (thread % 4 == 0) shared_.squares[thread / 4] = kIsWide ? float2{mine.y, mine.x} : mine;
    meet_on_query<kQueryWarps>();
    const float2 other = shared_.squares[thread / 4 ^ 8];
    team_.finish_query({squares.of_head[0] + other.x / 4, squares.of_head[1] + other.y / 4}, cos_sin);
  }

  const Params& p_;
  Memory<kDim>& shared_;
  std::conditional_t<kIsWide, WideTeam<kDim>, Team<kDim>> team_;
};

template <int kDim, bool kIsWide>
__global__ void __launch_bounds__(kThreads, 1) sparse_mla_sm80(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) uint8_t memory[];
  await_turn();
  if (p.partials.splits > 1) admit_next();
  Attention<kDim, kIsWide>(p, *reinterpret_cast<Memory<kDim>*>(memory)).run();
}

template <int kDim>
void launch_attention(const Target& target, int blocks, const Params& params) {
  constexpr int kBytes = sizeof(Memory<kDim>);
  static_assert(kBytes <= kSharedLimit);
  if (params.group_heads > 32) {
    launch<sparse_mla_sm80<kDim, true>, kThreads, kBytes, kChained>(target, blocks, params);
  } else {
    launch<sparse_mla_sm80<kDim, false>, kThreads, kBytes, kChained>(target, blocks, params);
  }
}

}  // namespace attn::mla
