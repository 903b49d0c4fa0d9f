// The indexer's logits, SM90: scale_j sum_h weight_h max(0, q_h . k_j), for 64 heads of 128 e4m3 channels.
//
// A persistent CTA takes items: a few queries of one request, against a share of the keys that they may see.
// Keys are the M axis and heads the N axis, so a thread sums over heads in its own registers. Each warpgroup has
// queries of its own, and all read the same tiles. While one sums, the others keep the tensor cores busy.
// There is no room for a producer's registers, so the first two warps also load.
//
//   Barrier    Signalled by                 Meaning
//   q_ready    TMA                          the item's queries are in shared memory
//   filled[s]  TMA, and the scales' copies  stage s holds a tile
//   free[s]    every thread                 it has been read
#include <cutlass/fast_math.h>

#include <cuda/ptx>

#include "attn/accumulator_rows.cuh"
#include "attn/async_copy.cuh"
#include "attn/barrier.cuh"
#include "attn/panel.cuh"
#include "attn/tensor_map.cuh"

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

namespace attn::logits {
namespace {

constexpr int kHeads = 64, kTileKeys = 64;

struct Params {
  CUtensorMap q, codes;
  const float *scales, *weights;
  const int *table, *starts, *ends;  // null: one page, from its start, to its end
  float* out;
  int64_t scale_stride, table_stride, out_stride;
  int tokens, keys, pages, page_rows, columns, items;
  bool is_relative;
  cutlass::FastDivmod page_tiles, splits, blocks;  // `blocks` of queries in a request

  __device__ int start(int row) const { return starts ? min(max(starts[row], 0), keys) : 0; }
  __device__ int end(int row) const { return ends ? min(max(ends[row], 0), keys) : keys; }
};

template <int kGroups, int kQueries>
struct Memory {
  // A stage is refilled kStages - kAhead tiles after its use, so that warpgroups can drift apart.
  static constexpr uint32_t kStages = kGroups == 1 ? 4 : 16, kAhead = kGroups == 1 ? 3 : 10;

  Panel<kQueries * kHeads> q[kGroups];
  Panel<kTileKeys> keys[kStages];
  float scales[kStages][kTileKeys];
  Barrier q_ready, filled[kStages], free[kStages];
};

__device__ void load_box(const CUtensorMap& map, Barrier& barrier, void* box, int row, int page) {
  cute::SM90_TMA_LOAD_3D::copy(&map, barrier.handle(), uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL), box, 0, row,
                               page);
}

template <int kGroups, int kQueries>
class Scorer {
  using Shared = Memory<kGroups, kQueries>;
  static constexpr int kBlock = kGroups * kQueries;

 public:
  __device__ Scorer(const Params& params, Shared& shared)
      : p_(params), shared_(shared), warp_(uniform(threadIdx.x / 32)) {}

  __device__ void run() {
    uint32_t turn = 0;
    for (uint32_t number = blockIdx.x; number < p_.items; number += gridDim.x) {
      int flat_block, split, request, block;
      p_.splits(flat_block, split, number);
      p_.blocks(request, block, flat_block);
      const int first_row = request * p_.tokens + block * kBlock, rows = min(kBlock, p_.tokens - block * kBlock);
      const auto [first, last] = tiles_of(first_row, rows, split);
      if (first == last) continue;

      __syncthreads();  // no product reads the last item's queries any more
      if (warp_ == 0 && cute::elect_one_sync()) {
        shared_.q_ready.arrive_expecting(sizeof(shared_.q));
#pragma unroll
        for (int i = 0; i < kGroups; ++i) load_box(p_.q, shared_.q_ready, &shared_.q[i], 0, first_row + i * kQueries);
      }
      if (warp_ < 2) {
        for (int tile = first; tile < min(first + int(Shared::kAhead), last); ++tile)
          load(request, tile, tiles_ + tile - first);
      }
      take_rows(first_row, rows);
      shared_.q_ready.wait(turn++ % 2);
      for (int tile = first; tile < last; ++tile, ++tiles_) {
        if (warp_ < 2 && tile + Shared::kAhead < last) load(request, tile + Shared::kAhead, tiles_ + Shared::kAhead);
        score(tile);
      }
    }
  }

 private:
  // This split's share of the tiles that any of the rows sees.
  __device__ int2 tiles_of(int first_row, int rows, int split) const {
    const int row = first_row + min(lane_id(), rows - 1), start = p_.start(row), end = p_.end(row);
    const int high = __reduce_max_sync(kWholeWarp, start < end ? (end - 1) / kTileKeys + 1 : 0);
    const int low = __reduce_min_sync(kWholeWarp, start < end ? start / kTileKeys : high);
    int share, longer;
    p_.splits(share, longer, high - low);
    const int first = low + split * share + min(split, longer);
    return {first, first + share + (split < longer)};
  }

  // A page that is out of range arrives as zeros.
  __device__ void load(int request, int tile, uint32_t count) {
    int page = 0, of_page = tile;
    if (p_.table) {
      p_.page_tiles(page, of_page, tile);
      page = p_.table[request * p_.table_stride + page];
    }
    const uint32_t stage = count % Shared::kStages, row = of_page * kTileKeys + threadIdx.x;
    const bool exists = uint32_t(page) < p_.pages && row < p_.page_rows;
    shared_.free[stage].wait(~(count / Shared::kStages) & 1);
    copy_async<4>(&shared_.scales[stage][threadIdx.x], p_.scales + (exists ? page * p_.scale_stride + row : 0), exists);
    shared_.filled[stage].arrive_after_copies();
    if (warp_ == 0 && cute::elect_one_sync()) {
      shared_.filled[stage].arrive_expecting(sizeof(shared_.keys[0]));
      load_box(p_.codes, shared_.filled[stage], &shared_.keys[stage], of_page * kTileKeys, page);
    }
    __syncwarp();
  }

  // A quad's lane stores for key row `lane % 2` of its two, and query `lane / 2`.
  __device__ void take_rows(int first_row, int rows) {
    const int first = warp_ / 4 * kQueries, mine = lane_id() % 4 / 2;
#pragma unroll
    for (int query = 0; query < kQueries; ++query) {
      const float* weights =
          p_.weights + int64_t{first_row + min(first + query, rows - 1)} * kHeads + lane_id() % 4 * 2;
#pragma unroll
      for (int i = 0; i < kHeads / 4; ++i) weights_[query][i] = __ldg(weights + i / 2 * 8 + i % 2);
    }
    const int row = first_row + min(first + mine, rows - 1);
    start_ = p_.start(row);
    const int shift = p_.is_relative ? start_ : 0, end = shift + min(p_.end(row) - shift, p_.columns);
    count_ = mine < kQueries && first + mine < rows ? max(end - start_, 0) : 0;
    out_ = p_.out + row * p_.out_stride + (start_ - shift);
  }

  __device__ void score(int tile) {
    const uint32_t stage = tiles_ % Shared::kStages, key = accumulator_row(lane_id() % 2);
    shared_.filled[stage].wait(tiles_ / Shared::kStages % 2);
    float x[kQueries * kHeads / 2];
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const uint64_t keys = shared_.keys[stage].channels(step), queries = shared_.q[warp_ / 4].channels(step);
      wgmma::multiply_shared<cutlass::float_e4m3_t>(x, keys, queries, step > 0);
    }
    cute::warpgroup_commit_batch();
    const float scale = shared_.scales[stage][key];
    cute::warpgroup_wait<0>();
    wgmma::pin(x);
    shared_.free[stage].arrive();

    float by_query[kQueries];
#pragma unroll
    for (int query = 0; query < kQueries; ++query) {
      float sums[2] = {};
#pragma unroll
      for (int i = 0; i < kHeads / 2; ++i) {
        sums[i / 2 % 2] =
            fmaf(weights_[query][i / 4 * 2 + i % 2], rectified(x[query * kHeads / 2 + i]), sums[i / 2 % 2]);
      }
      by_query[query] = fold(sums[0], sums[1], 1);
    }
    const float logit = scale * fold(by_query[0], by_query[kQueries - 1], 2);
    if (const uint32_t place = tile * kTileKeys + key - start_; place < count_) out_[place] = logit;
  }

  // Unlike fmaxf, it keeps a NaN.
  __device__ static float rectified(float x) {
    asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
    return x;
  }

  // Of two lanes at this distance, the lower gets the sum of their `low`, and the upper that of their `high`.
  __device__ static float fold(float low, float high, int distance) {
    const bool is_upper = lane_id() & distance;
    return (is_upper ? high : low) + __shfl_xor_sync(kWholeWarp, is_upper ? low : high, distance);
  }

  const Params& p_;
  Shared& shared_;
  uint32_t warp_, tiles_ = 0;  // scored so far, of all items
  float weights_[kQueries][kHeads / 4];
  int start_;
  uint32_t count_;
  float* out_;
};

template <int kGroups, int kQueries>
__global__ void __launch_bounds__(128 * kGroups, 4 / kGroups) index_logits(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Memory<kGroups, kQueries>*>(memory);
  if (const uint32_t i = threadIdx.x; i < shared.kStages)
    shared.filled[i].init(kTileKeys + 1), shared.free[i].init(128 * kGroups);
  if (threadIdx.x == 0) shared.q_ready.init(1);
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  __syncthreads();
  Scorer<kGroups, kQueries>(p, shared).run();
}

template <int kGroups, int kQueries>
void launch_logits(const Target& target, int blocks, const Params& params) {
  launch<index_logits<kGroups, kQueries>, 128 * kGroups, sizeof(Memory<kGroups, kQueries>)>(target, blocks, params);
}

// The arguments have been checked. An item has `block` queries: 1, 2 or 8.
void logits(Tensor q, Tensor codes, Tensor scales, OptionalTensor table, Tensor weights, OptionalTensor starts,
            OptionalTensor ends, Tensor out, bool is_relative, int block, int splits, int blocks) {
  const Target target(q);
  const int64_t requests = q.size(0), tokens = q.size(1), page_rows = codes.size(1);
  const int per_request = divide_up(tokens, block);
  // A row of 128 codes is described as 64 elements of 16 bits.
  const Params params{
      .q = tensor_map_16bit(data<void>(q),
                            {{64, 1, 64}, {kHeads, 64, kHeads}, {requests * tokens, 64 * kHeads, block > 1 ? 2u : 1u}}),
      .codes = tensor_map_16bit(
          data<void>(codes),
          {{64, 1, 64}, {page_rows, codes.stride(1) / 2, kTileKeys}, {codes.size(0), codes.stride(0) / 2, 1}}),
      .scales = data<float>(scales),
      .weights = data<float>(weights),
      .table = data<int>(table),
      .starts = data<int>(starts),
      .ends = data<int>(ends),
      .out = data<float>(out),
      .scale_stride = scales.stride(0),
      .table_stride = table.has_value() ? table.value().stride(0) : 0,
      .out_stride = out.stride(0),
      .tokens = int(tokens),
      .keys = int(page_rows * (table.has_value() ? table.value().size(1) : 1)),
      .pages = int(codes.size(0)),
      .page_rows = int(page_rows),
      .columns = int(out.size(1)),
      .items = int(requests * per_request * splits),
      .is_relative = is_relative,
      .page_tiles = divide_up(page_rows, kTileKeys),
      .splits = splits,
      .blocks = per_request};
  (block == 1 ? launch_logits<1, 1> : block == 2 ? launch_logits<1, 2> : launch_logits<4, 2>)(target, blocks, params);
}

}  // namespace
}  // namespace attn::logits

TVM_FFI_DLL_EXPORT_TYPED_FUNC(logits, attn::logits::logits);
