// Attention forward on cp.async, ldmatrix and warp-level MMAs, for 8.0 and later. A CTA takes one tile of rows,
// and a warp keeps its own rows' scores, softmax and output in registers.
//
//   Copies:    V(j)             K(j+1)
//   Warps:     S = Q K(j)^T  |  softmax, O += P V(j)  |      ( | is a barrier of the CTA )
//
// attn/sm80/mma.cuh gives the layout of the accumulators.
#pragma once

#include "keys.cuh"

namespace attn::fwd {

template <class Shape>
struct Memory {
  sm80::SwizzledTile<Shape::kRows, Shape::kDim> q;
  sm80::SwizzledTile<Shape::kKeys, Shape::kDim> k, v;
  Keys<Shape> keys;
};

template <class T, class Shape>
class Warp {
  static constexpr int kRowTiles = Shape::kRowTiles, kScores = Shape::kKeys / 2, kSteps = Shape::kDim / 16;

 public:
  using Scores = float[kRowTiles][kScores];

  __device__ Warp(const Params& p, Memory<Shape>& shared) : p_(p), item_(shared.keys.item), shared_(shared) {
#pragma unroll
    for (SoftmaxRow& row : softmax_) row.reset();
  }

  // Each lane finds one of the warp's rows for all.
  __device__ void fetch_queries(const Item& item) {
    const auto [query, head] = place_of(item, lane_id() % Shape::kWarpRows);
    const int64_t offset =
        item.sequence * p_.q.batch_stride + (item.first_query + query) * p_.q.token_stride + head * p_.q.head_stride;
    const int64_t mine = query < item.queries ? offset : -1;
    for_each_chunk([&](uint4* chunk, int row, int channel) {
      const int64_t start = __shfl_sync(kWholeWarp, mine, row);
      const bool exists = start >= 0 && channel < p_.results.dim;
      copy_async<16>(chunk, p_.q.data + (exists ? start + channel : 0), exists);
    });
  }

  // The first channels of Q stay in registers.
  __device__ void hold_queries() {
#pragma unroll
    for (int i = 0; i < Shape::kHeld * kRowTiles; ++i)
      load_queries(i % kRowTiles, i / kRowTiles, held_[i / kRowTiles][i % kRowTiles]);
  }

  // S = Q K^T.
  __device__ void score(Scores& scores) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      uint32_t loaded[kRowTiles][4];
#pragma unroll
      for (int m = 0; step >= Shape::kHeld && m < kRowTiles; ++m) load_queries(m, step, loaded[m]);
#pragma unroll
      for (int n = 0; n < Shape::kKeys / 16; ++n) {
        uint32_t keys[4];
        shared_.k.load(n, step, lane_id() / 16 * 8 + lane_id() % 8, lane_id() / 8 % 2, keys);
#pragma unroll
        for (int m = 0; m < kRowTiles; ++m) {
          const auto& queries = step < Shape::kHeld ? held_[step % kHeldOrOne][m] : loaded[m];
          sm80::mma<T>(scores[m] + 8 * n, queries, keys[0], keys[1]);
          sm80::mma<T>(scores[m] + 8 * n + 4, queries, keys[2], keys[3]);
        }
      }
    }
  }

  // The cap and ALiBi. Scores stay unscaled.
  __device__ void modify(Scores& scores, KeyTile tile) const {
    if (p_.softcap > 0) {
      const float cap = __fdividef(p_.softcap, p_.scale), rate = __fdividef(2 * kLog2e, cap);
      for_each(scores, [&](float& x, int, int) { x = cap - __fdividef(2 * cap, fast_exp2(x * rate) + 1); });
    }
    if (!p_.slopes) return;
    float slopes[2 * kRowTiles], distances[2 * kRowTiles];
#pragma unroll
    for (int row = 0; row < 2 * kRowTiles; ++row) {
      const auto [query, head] = place_of(item_, 8 * row + lane_id() / 4);
      slopes[row] = __fdividef(p_.slopes[item_.sequence * p_.slopes_stride + head], p_.scale);
      distances[row] = query + item_.keys - item_.queries - tile.number * Shape::kKeys - lane_id() % 4 * 2;
    }
    for_each(scores, [&](float& x, int row, int column) { x -= slopes[row] * fabsf(distances[row] - column); });
  }

  // Masked scores become -inf.
  __device__ void hide(Scores& scores, const uint32_t (&visible)[Shape::kWords]) const {
    uint32_t mine[2 * kRowTiles][Shape::kWords];
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles * Shape::kWords; ++i) {
      const int row = i / Shape::kWords, word = i % Shape::kWords;
      mine[row][word] = __shfl_sync(kWholeWarp, visible[word], 8 * row + lane_id() / 4) >> lane_id() % 4 * 2;
    }
    for_each(scores,
             [&](float& x, int row, int column) { x = mine[row][column / 32] >> column % 32 & 1 ? x : -kInfinity; });
  }

  __device__ void accumulate(Scores& scores) {
    const float scale = p_.scale * kLog2e;

    // Move the offsets if a logit has outgrown them.
    float tops[2 * kRowTiles] = {};
    for_each(scores, [&](float& x, int row, int column) { tops[row] = column ? fmaxf(tops[row], x) : x; });
    // It runs once at most. As an `if`, the compiler would predicate it, and issue it for every tile.
    while (has_grown(tops, scale)) rescale(tops, scale);

    // O += P V, for 16 keys at a time.
#pragma unroll
    for (int n = 0; n < Shape::kKeys / 16; ++n) {
      uint32_t weights[kRowTiles][4];
#pragma unroll
      for (int i = 0; i < 4 * kRowTiles; ++i) {
        const int m = i / 4, half = i % 2, first = 8 * n + i % 4 * 2;
        SoftmaxRow& row = softmax_[2 * m + half];
        weights[m][i % 4] =
            row.weigh<T>(fmaf(scores[m][first], scale, -row.offset), fmaf(scores[m][first + 1], scale, -row.offset));
      }
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        uint32_t values[4];
        shared_.v.template load<cute::SM75_U16x8_LDSM_T>(n, step, lane_id() % 16, lane_id() / 16, values);
#pragma unroll
        for (int m = 0; m < kRowTiles; ++m) {
          sm80::mma<T>(out_[m] + 8 * step, weights[m], values[0], values[1]);
          sm80::mma<T>(out_[m] + 8 * step + 4, weights[m], values[2], values[3]);
        }
      }
    }
  }

  // The output passes through the warp's rows of Q.
  __device__ void epilogue() {
    const Results& results = p_.results;
    const bool is_split = results.splits > 1;
    const auto [query, head] = place_of(item_, lane_id() % Shape::kWarpRows);
    const int token = (p_.q_offsets ? 0 : item_.sequence * p_.queries) + item_.first_query + query;
    const int mine = query < item_.written ? (token * results.heads + head) * results.splits + item_.split : -1;
    const uint32_t are_used = __ballot_sync(kWholeWarp, query < item_.queries);
    const float my_sink = results.sink && !is_split ? results.sink[head] * kLog2e : -kInfinity;
    float* lse = is_split ? results.partial_lse : results.lse;

    // Normalise each row, and store its lse.
    float multipliers[2 * kRowTiles];
    int places[2 * kRowTiles];
#pragma unroll
    for (int row = 0; row < 2 * kRowTiles; ++row) {
      const int lane = 8 * row + lane_id() / 4;
      const float total = quad_sum(softmax_[row].sum), sink = __shfl_sync(kWholeWarp, my_sink, lane);
      const Ending ending(softmax_[row].offset, are_used >> lane & 1 ? total : 0, sink);
      multipliers[row] = ending.multiplier, places[row] = __shfl_sync(kWholeWarp, mine, lane);
      if (lse && places[row] >= 0 && lane_id() % 4 == 0) lse[places[row]] = ending.lse * (is_split ? 1 : 1 / kLog2e);
    }
    for_each(out_, [&](float& x, int row, int) { x *= multipliers[row]; });

    // A split leaves fp32 partial results for merge.cu.
    if (is_split) {
      for_each(out_, [&](float& x, int row, int column) {
        float* part = results.partial_out + int64_t{places[row]} * results.dim + lane_id() % 4 * 2;
        if (column % 2 == 0 && places[row] >= 0 && column < results.dim)
          *reinterpret_cast<float2*>(part + column) = {x, (&x)[1]};
      });
      return;
    }

    // Otherwise the rows are rounded, and leave in 16-byte chunks.
    __syncwarp();
    for_each(out_, [&](float& x, int row, int column) {
      uint4* chunk = shared_.q.chunk(threadIdx.x / 32 * Shape::kWarpRows + lane_id() / 4, column / 8 % 8) +
                     row * Shape::kDim + column / 64 * 8;
      if (column % 2 == 0) reinterpret_cast<uint32_t*>(chunk)[lane_id() % 4] = pack<T>(x, (&x)[1]);
    });
    __syncwarp();
    for_each_chunk([&](const uint4* chunk, int row, int channel) {
      const int64_t place = __shfl_sync(kWholeWarp, mine, row);
      if (place >= 0 && channel < results.dim)
        *reinterpret_cast<uint4*>(results.out + place * results.dim + channel) = *chunk;
    });
  }

 private:
  static constexpr int kHeldOrOne = Shape::kHeld ? Shape::kHeld : 1;

  // `row` counts the thread's own, and `column` is that of the lanes that are multiples of 4.
  template <int kCount, class Visit>
  __device__ static void for_each(float (&values)[kRowTiles][kCount], Visit visit) {
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) visit(values[m][i], 2 * m + i / 2 % 2, i / 4 * 8 + i % 2);
    }
  }

  // This lane's share of the warp's rows of Q.
  template <class Visit>
  __device__ void for_each_chunk(Visit visit) {
    constexpr int kChunks = Shape::kDim / 8;
#pragma unroll 4
    for (int i = 0; i < Shape::kWarpRows * kChunks / 32; ++i) {
      const int row = i * (32 / kChunks) + lane_id() / kChunks, chunk = lane_id() % kChunks;
      visit(shared_.q.chunk(threadIdx.x / 32 * Shape::kWarpRows + row, chunk), row, 8 * chunk);
    }
  }

  // The query and head of one of the warp's rows.
  __device__ int2 place_of(const Item& item, int row) const {
    int query, head_in_pack;
    p_.pack(query, head_in_pack, item.tile * Shape::kRows + fresh_thread() / 32 * Shape::kWarpRows + row);
    return {query, item.unit * p_.pack.divisor + head_in_pack};
  }

  __device__ void load_queries(int m, int step, uint32_t (&words)[4]) {
    shared_.q.load(first_tile_ + m, step, lane_id() % 16, lane_id() / 16, words);
  }

  __device__ bool has_grown(const float (&tops)[2 * kRowTiles], float scale) const {
    bool mine = false;
#pragma unroll
    for (int row = 0; row < 2 * kRowTiles; ++row) mine |= softmax_[row].is_outgrown_by(__fmul_rn(tops[row], scale));
    return __any_sync(kWholeWarp, mine);
  }

  __device__ void rescale(const float (&tops)[2 * kRowTiles], float scale) {
    float factors[2 * kRowTiles];
#pragma unroll
    for (int row = 0; row < 2 * kRowTiles; ++row) {
      factors[row] = softmax_[row].move_to(fmaxf(softmax_[row].offset, __fmul_rn(quad_max(tops[row]), scale)));
    }
    for_each(out_, [&](float& x, int row, int) { x *= factors[row]; });
  }

  const Params& p_;
  const Item& item_;
  Memory<Shape>& shared_;
  // A reduction leaves it in a uniform register, so that Q shares its addresses with V.
  const int first_tile_ = __reduce_max_sync(kWholeWarp, threadIdx.x / 32) * kRowTiles;
  uint32_t held_[kHeldOrOne][kRowTiles][4];
  float out_[kRowTiles][Shape::kDim / 2] = {};
  SoftmaxRow softmax_[2 * kRowTiles];
};

__device__ inline void await_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

template <class T, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kResident)
    attention_forward(const __grid_constant__ Params p) {
  extern __shared__ __align__(128) uint8_t memory[];
  auto& shared = *reinterpret_cast<Memory<Shape>*>(memory);

  // Prologue: find the CTA's tile, and load Q and the first K.
  const Keys<Shape> own(p);
  if (all_agree(own.item.tile < 0 || p.pack.div(own.item.tile * Shape::kRows) >= own.item.written)) return;
  Warp<T, Shape> warp(p, shared);
  warp.fetch_queries(own.item);
  KeyTile tile = own.first(p);
  if (own.exists(tile)) own.load_k(p, tile, shared.k);
  if (threadIdx.x == 0) new (&shared.keys) Keys<Shape>(own);
  await_copies();
  warp.hold_queries();

  // Mainloop.
  const Keys<Shape>& keys = shared.keys;
  while (keys.exists(tile)) {
    // Most tiles lie in runs that need no mask and no check, and take a loop without branches.
#pragma unroll 1
    for (const int last = __reduce_max_sync(kWholeWarp, keys.end_of_run(p, tile)) - 1; tile.number < last;
         ++tile.number) {
      keys.load_whole_v(p, tile.number, shared.v);
      typename Warp<T, Shape>::Scores scores = {};
      warp.score(scores);
      await_copies();
      keys.load_whole_k(p, tile.number + 1, shared.k);
      warp.accumulate(scores);
      await_copies();
    }

    // Any other tile may need a cap, ALiBi or a mask.
    keys.load_v(p, tile, shared.v);
    typename Warp<T, Shape>::Scores scores = {};
    warp.score(scores);
    const KeyTile next = keys.after(p, tile);
    await_copies();
    if (keys.exists(next)) keys.load_k(p, next, shared.k);
    warp.modify(scores, tile);
    if (!tile.is_full) {
      uint32_t visible[Shape::kWords];
      keys.visible(p, tile, visible);
      warp.hide(scores, visible);
    }
    warp.accumulate(scores);
    await_copies();
    tile = next;
  }
  warp.epilogue();
}

// With `padded_bytes`, a larger GPU holds as few blocks as a smaller one would.
template <class T, int kTiling>
void launch_attention(const Target& target, int blocks, const Params& params, int padded_bytes) {
  using Shape = std::tuple_element_t<kTiling, Tilings>;
  static_assert(sizeof(Memory<Shape>) <= kSharedMemoryLimit, "a block must fit on 12.0 and 12.1");
  launch<attention_forward<T, Shape>, Shape::kThreads, kSharedMemoryLimit>(
      target, blocks, params, std::max<int>(sizeof(Memory<Shape>), padded_bytes));
}

}  // namespace attn::fwd
