// What the launcher hands to the kernels. A null pointer means absent.
#pragma once

#include <cuda/std/limits>
#include <numbers>

#include "attn/common/online_softmax.cuh"
#include "masks.cuh"

namespace attn::fwd {

// Of a block on 12.0 and 12.1.
inline constexpr int kSharedMemoryLimit = 101376;
inline constexpr float kLog2e = std::numbers::log2e_v<float>;

// [batch or page, token, head, channel] of 16 bits. The token stride is below 2^32.
struct Heads {
  const uint16_t* data;
  int64_t batch_stride, token_stride, head_stride;
};

struct Results {
  uint16_t* out;  // contiguous, as are the others
  float* lse;
  const float* sink;
  float *partial_out, *partial_lse;  // [rows, splits, ...], normalised, without the sink, in base 2
  int heads, dim, splits;
};

// One softmax in base 2: its weights are 2^(logit - offset), and add up to `total`.
struct Ending {
  float multiplier, lse;

  __device__ Ending(float offset, float total, float sink) {
    const float top = fmaxf(offset, sink), share = fast_exp2(offset - top);
    const float sum = total * share + (sink == top ? 1 : fast_exp2(sink - top));
    multiplier = total == 0 ? 0 : __fdividef(share, sum), lse = total == 0 ? sink : top + __log2f(sum);
  }
};

struct Params {
  Heads q, k, v;
  Results results;
  int batch, queries, keys;  // the last two are those of all sequences if they are packed

  const int *q_offsets, *k_offsets, *q_lengths, *k_starts, *k_lengths, *page_table;
  int64_t table_stride;
  uint32_t pages;
  cutlass::FastDivmod page_rows;

  int left, right;
  Mask mask;
  Plan plan;
  float scale, softcap;
  const float* slopes;
  int64_t slopes_stride;

  // A unit is the `pack` heads that share a tile. A section is the units whose keys are to share L2.
  cutlass::FastDivmod pack, units, units_per_kv_head, splits, section_items;
  int tiles, section, all_units;
};

// What one CTA computes. Its rows are pairs of a query and a head, the heads running fastest.
struct Item {
  int sequence, unit, tile, split;
  int first_query, written, queries;  // rows beyond `queries` see nothing
  int first_key, keys;

  __device__ Item(const Params& p, int tile_rows) {
    // The last tiles come first, since under a causal mask they are the longest.
    int number, section, of_section;
    p.splits(number, split, blockIdx.x);
    p.section_items(section, of_section, number);
    const uint32_t width = min(p.section, p.all_units - section * p.section), from_end = of_section / width;
    tile = p.tiles - 1 - from_end;
    p.units(sequence, unit, section * p.section + of_section - from_end * width);

    first_query = 0, written = p.queries, first_key = 0, keys = p.keys;
    if (p.q_offsets) find_sequence(p, tile_rows);
    queries = p.q_offsets ? clamp(p.q_offsets[sequence + 1], first_query, p.queries) - first_query : written;
    if (p.q_lengths) queries = clamp(p.q_lengths[sequence], 0, queries);
    if (p.k_offsets) {
      first_key = clamp(p.k_offsets[sequence], 0, p.keys);
      keys = clamp(p.k_offsets[sequence + 1], first_key, p.keys) - first_key;
    }
    if (p.k_lengths) keys = clamp(p.k_lengths[sequence], 0, keys);
    if (const int skipped = p.k_starts ? clamp(p.k_starts[sequence], 0, keys) : 0)
      first_key += skipped, keys -= skipped;
  }

 private:
  __device__ static int clamp(int x, int low, int high) { return min(max(x, low), high); }

  // Sequence s has the tiles from offset * pack / tile_rows + s, so the grid needs no longest length.
  __device__ void find_sequence(const Params& p, int tile_rows) {
    const auto offset = [&](int s) {
      return s == 0 ? 0 : s == p.batch ? p.queries : clamp(p.q_offsets[s], 0, p.queries);
    };
    const auto first_tile = [&](int s) { return offset(s) * p.pack.divisor / tile_rows + s; };
    for (int end = p.batch; end - sequence > 1;) {
      const int middle = (sequence + end) / 2;
      (first_tile(middle) <= tile ? sequence : end) = middle;
    }
    tile -= first_tile(sequence), first_query = offset(sequence), written = offset(sequence + 1) - first_query;
  }
};

template <class T, int kTiling>
void launch_attention(const Target& target, int blocks, const Params& params, int padded_bytes);

template <class T>
void launch_merge(const Target& target, int64_t rows, const Results& results);

}  // namespace attn::fwd
