// The indexer's logits, SM90: scale_j sum_h weight_h max(0, q_h . k_j), for 64 heads of 128 e4m3 channels.
//
// A persistent CTA takes items: a few queries of one request, against a share of the keys that they may see.
// Keys are the M axis and heads the N axis, so a thread sums over heads in its own registers. Each warpgroup has
// queries of its own, and all read the same tiles. While one sums, the others keep the tensor cores busy.
// There is no room for a producer's registers, so the first two warps also load. MXFP4 rows are widened to e4m3 on
// their way to shared memory, by the warpgroups in turn.
//
//   Barrier    Signalled by                                       Meaning
//   q_ready    TMA                                                the item's queries are in shared memory
//   filled[s]  TMA and the scales' copies, or a whole warpgroup  stage s holds a tile
//   free[s]    every thread                                       it has been read
#include <cuda/ptx>

#include "../stages/codes.cuh"
#include "attn/accumulator_rows.cuh"
#include "attn/async_copy.cuh"
#include "attn/barrier.cuh"
#include "attn/panel.cuh"
#include "attn/tensor_map.cuh"

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

namespace attn::v4 {
namespace {

constexpr int kHeads = 64, kTileKeys = 64, kPrefetched = 3;

struct Params {
  CUtensorMap q_map, codes_map;  // for FP8
  const uint8_t* q;
  const uint32_t* q_scales;
  Array<const uint8_t> codes;
  const float *scales, *weights;  // MXFP4's scales are words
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
  float scales[kStages][kTileKeys], q_scales[kGroups][kQueries * kHeads];
  Barrier q_ready, filled[kStages], free[kStages];
};

__device__ void load_box(const CUtensorMap& map, Barrier& barrier, void* box, int row, int page) {
  cute::SM90_TMA_LOAD_3D::copy(&map, barrier.handle(), uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL), box, 0, row,
                               page);
}

// Half of an MXFP4 row. Two neighbouring threads take a row.
struct HalfRow {
  uint4 blocks[2];
  uint32_t scales;

  __device__ static HalfRow load(const uint8_t* codes, const void* scales) {
    const uint4* source = reinterpret_cast<const uint4*>(codes) + threadIdx.x % 2 * 2;
    return {{source[0], source[1]}, *static_cast<const uint32_t*>(scales)};
  }

  template <int kRows>
  __device__ void widen(Panel<kRows>& panel, float* row_scales, int row) const {
    const uint32_t exponent = Widener::common_exponent(scales);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int block = threadIdx.x % 2 * 2 + i;
      const Widener widener(int(scales >> 8 * block & 255) - int(exponent));
      *panel.chunk(row, 2 * block) = widener(blocks[i].x, blocks[i].y);
      *panel.chunk(row, 2 * block + 1) = widener(blocks[i].z, blocks[i].w);
    }
    if (threadIdx.x % 2 == 0) row_scales[row] = scale_of(exponent);
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  }
};

template <int kGroups, int kQueries, bool kIsMxfp4>
class Scorer {
  using Shared = Memory<kGroups, kQueries>;
  static constexpr int kBlock = kGroups * kQueries, kAhead = kIsMxfp4 && kGroups == 1 ? 1 : Shared::kAhead;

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
      load_queries(first_row, rows);
      for (int tile = first; tile < min(first + kAhead, last); ++tile) load(request, tile, tiles_ + tile - first, last);
      if (kIsMxfp4) __syncthreads();
      take_rows(first_row, rows);
      if (!kIsMxfp4) shared_.q_ready.wait(turn++ % 2);
      for (int tile = first; tile < last; ++tile, ++tiles_) {
        if (tile + kAhead < last) load(request, tile + kAhead, tiles_ + kAhead, last);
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

  __device__ void load_queries(int first_row, int rows) {
    if constexpr (kIsMxfp4) {
      const int group = warp_ / 4, head = threadIdx.x % 128 / 2;
#pragma unroll
      for (int query = 0; query < kQueries; ++query) {
        const int64_t row = int64_t{first_row + min(group * kQueries + query, rows - 1)} * kHeads + head;
        HalfRow::load(p_.q + row * kIndexDim / 2, p_.q_scales + row)
            .widen(shared_.q[group], shared_.q_scales[group], query * kHeads + head);
      }
    } else if (warp_ == 0 && cute::elect_one_sync()) {
      shared_.q_ready.arrive_expecting(sizeof(shared_.q));
#pragma unroll
      for (int i = 0; i < kGroups; ++i) load_box(p_.q_map, shared_.q_ready, &shared_.q[i], 0, first_row + i * kQueries);
    }
  }

  // A tile's page, and its first row there.
  __device__ int2 find(int request, int tile) const {
    int page = 0, of_page = tile;
    if (p_.table) {
      p_.page_tiles(page, of_page, tile);
      page = p_.table[request * p_.table_stride + page];
    }
    return {page, of_page * kTileKeys};
  }

  __device__ bool exists(int page, uint32_t row) const { return uint32_t(page) < p_.pages && row < p_.page_rows; }

  // `count` tiles have come before this one, of all items. A page that is out of range arrives as zeros.
  __device__ void load(int request, int tile, uint32_t count, int last) {
    if (kIsMxfp4 ? count % kGroups != warp_ / 4 : warp_ >= 2) return;
    const auto [page, first] = find(request, tile);
    const uint32_t stage = count % Shared::kStages, key = kIsMxfp4 ? threadIdx.x % 128 / 2 : threadIdx.x;
    const bool is_there = exists(page, first + key);
    const float* scale = p_.scales + (is_there ? page * p_.scale_stride + first + key : 0);
    if constexpr (kIsMxfp4) {
      const HalfRow half = is_there ? HalfRow::load(p_.codes.at(page, first + key), scale) : HalfRow{};
      if (kGroups == 1 && tile + kPrefetched < last) prefetch_tile(request, tile + kPrefetched, key);
      shared_.free[stage].wait(~(count / Shared::kStages) & 1);
      half.widen(shared_.keys[stage], shared_.scales[stage], key);
      shared_.filled[stage].arrive();
    } else {
      shared_.free[stage].wait(~(count / Shared::kStages) & 1);
      copy_async<4>(&shared_.scales[stage][key], scale, is_there);
      shared_.filled[stage].arrive_after_copies();
      if (warp_ == 0 && cute::elect_one_sync()) {
        shared_.filled[stage].arrive_expecting(sizeof(shared_.keys[0]));
        load_box(p_.codes_map, shared_.filled[stage], &shared_.keys[stage], first, page);
      }
    }
    __syncwarp();
  }

  __device__ void prefetch_tile(int request, int tile, uint32_t key) const {
    const auto [page, first] = find(request, tile);
    if (!exists(page, first + key)) return;
    const void *codes = p_.codes.at(page, first + key), *scale = p_.scales + page * p_.scale_stride + first + key;
    prefetch(threadIdx.x % 2 ? scale : codes);
  }

  // A quad's lane stores for key row `lane % 2` of its two, and query `lane / 2`.
  __device__ void take_rows(int first_row, int rows) {
    const int first = warp_ / 4 * kQueries, mine = lane_id() % 4 / 2;
#pragma unroll
    for (int query = 0; query < kQueries; ++query) {
      const float* weights =
          p_.weights + int64_t{first_row + min(first + query, rows - 1)} * kHeads + lane_id() % 4 * 2;
#pragma unroll
      for (int i = 0; i < kHeads / 4; ++i) {
        const int head = i / 2 * 8 + i % 2;
        const float scale = kIsMxfp4 ? shared_.q_scales[warp_ / 4][query * kHeads + lane_id() % 4 * 2 + head] : 1;
        weights_[query][i] = __ldg(weights + head) * scale;
      }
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
            fmaf(weights_[query][i / 4 * 2 + i % 2], twice_rectified(x[query * kHeads / 2 + i]), sums[i / 2 % 2]);
      }
      by_query[query] = fold(sums[0], sums[1], 1);
    }
    const float logit = 0.5f * scale * fold(by_query[0], by_query[kQueries - 1], 2);
    if (const uint32_t place = tile * kTileKeys + key - start_; place < count_) out_[place] = logit;
  }

  // An addition issues at twice the rate of a maximum, and keeps a NaN.
  __device__ static float twice_rectified(float x) { return x + fabsf(x); }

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

template <int kGroups, int kQueries, bool kIsMxfp4>
__global__ void __launch_bounds__(128 * kGroups, 4 / kGroups) index_logits(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Memory<kGroups, kQueries>*>(memory);
  if (const uint32_t i = threadIdx.x; i < shared.kStages)
    shared.filled[i].init(kIsMxfp4 ? 128 : kTileKeys + 1), shared.free[i].init(128 * kGroups);
  if (threadIdx.x == 0) shared.q_ready.init(1);
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  __syncthreads();
  // No later kernel is let in early: it might take the SMs that a bounded launch leaves free.
  cudaGridDependencySynchronize();
  Scorer<kGroups, kQueries, kIsMxfp4>(p, shared).run();
}

template <int kGroups, int kQueries>
void launch_logits(const Target& target, int blocks, const Params& params) {
  constexpr int kThreads = 128 * kGroups, kBytes = sizeof(Memory<kGroups, kQueries>);
  if (params.q_scales) {
    launch<index_logits<kGroups, kQueries, true>, kThreads, kBytes, kChained>(target, blocks, params);
  } else {
    launch<index_logits<kGroups, kQueries, false>, kThreads, kBytes, kChained>(target, blocks, params);
  }
}

// An item has `block` queries: 1, 2 or 8.
void logits(Tensor q, OptionalTensor q_scales, Tensor codes, Tensor scales, OptionalTensor table, Tensor weights,
            OptionalTensor starts, OptionalTensor ends, Tensor out, bool is_relative, int block, int splits,
            int blocks) {
  const Target target(q);
  const int64_t requests = q.size(0), tokens = q.size(1), page_rows = codes.size(1);
  const int per_request = divide_up(tokens, block);
  Params params{
      .q = data<uint8_t>(q),
      .q_scales = data<uint32_t>(q_scales),
      .codes = Array<const uint8_t>::of(codes),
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
  if (!params.q_scales) {
    // A row of 128 codes is described as 64 elements of 16 bits.
    params.q_map = tensor_map_16bit(
        data<void>(q), {{64, 1, 64}, {kHeads, 64, kHeads}, {requests * tokens, 64 * kHeads, block > 1 ? 2u : 1u}});
    params.codes_map = tensor_map_16bit(
        data<void>(codes),
        {{64, 1, 64}, {page_rows, codes.stride(1) / 2, kTileKeys}, {codes.size(0), codes.stride(0) / 2, 1}});
  }
  (block == 1 ? launch_logits<1, 1> : block == 2 ? launch_logits<1, 2> : launch_logits<4, 2>)(target, blocks, params);
}

}  // namespace
}  // namespace attn::v4

TVM_FFI_DLL_EXPORT_TYPED_FUNC(logits, attn::v4::logits);
