// What the kernels share that compute scale_j sum_h weight_h max(0, q_h . k_j), for 64 heads of 128 channels.
// A persistent CTA takes items: a few queries of one request, against a share of the keys that they may see.
#pragma once

#include "common/arguments.cuh"
#include "attn/common/accumulator_rows.cuh"
#include "attn/sm90/barrier.cuh"
#include "attn/sm90/tensor_map.cuh"

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

namespace attn::v4 {

inline constexpr int kHeads = 64, kBoxKeys = 64;  // a page holds whole boxes

struct LogitsItem {
  int request, first_row, rows, first_tile, end_tile;
};

struct LogitsParams {
  CUtensorMap q_map, codes_map;  // an MXFP4 row arrives with 64 zeros after it
  const uint8_t* q;
  const uint32_t* q_scales;
  Array<const uint8_t> codes;
  const float *scales, *weights;     // MXFP4's scales are words
  const int *table, *starts, *ends;  // null: one page, from its start, to its end
  float* out;
  int64_t scale_stride, table_stride, out_stride;
  int tokens, keys, pages, page_rows, columns, items;
  bool is_relative;
  cutlass::FastDivmod page_boxes, splits, blocks;  // `blocks` of queries in a request

  __device__ int start(int row) const { return starts ? min(max(starts[row], 0), keys) : 0; }
  __device__ int end(int row) const { return ends ? min(max(ends[row], 0), keys) : keys; }
  __device__ bool exists(int page, uint32_t row) const { return uint32_t(page) < pages && row < page_rows; }

  // By a whole warp. A split has its share of the tiles that any of the rows sees.
  template <int kBlock, int kTileKeys>
  __device__ LogitsItem item(uint32_t number) const {
    int flat_block, split, request, block, share, longer;
    splits(flat_block, split, number);
    blocks(request, block, flat_block);
    const int first_row = request * tokens + block * kBlock, rows = min(kBlock, tokens - block * kBlock);
    const int row = first_row + min(lane_id(), rows - 1), from = start(row), to = end(row);
    const int high = __reduce_max_sync(kWholeWarp, from < to ? (to - 1) / kTileKeys + 1 : 0);
    const int low = __reduce_min_sync(kWholeWarp, from < to ? from / kTileKeys : high);
    splits(share, longer, high - low);
    const int first = low + split * share + min(split, longer);
    return {request, first_row, rows, first, first + share + (split < longer)};
  }

  // A box's page, and its first row there.
  __device__ int2 find(int request, int box) const {
    int page = 0, of_page = box;
    if (table) {
      page_boxes(page, of_page, box);
      page = table[request * table_stride + page];
    }
    return {page, of_page * kBoxKeys};
  }
};

__device__ inline void load_box(const CUtensorMap& map, Barrier& barrier, void* box, int row, int page) {
  cute::SM90_TMA_LOAD_3D::copy(&map, barrier.handle(), uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL), box, 0, row,
                               page);
}

// A warpgroup's queries. Their heads are the columns of an accumulator, and keys its rows.
// A quad's lane stores for key `lane % 2` of its two, and query `lane / 2`.
template <int kQueries>
class Queries {
 public:
  // They start at the item's row `first`. `scales` has a factor for each head.
  template <bool kIsScaled = false>
  __device__ void take(const LogitsParams& p, int first_row, int rows, int first, const float* scales = nullptr) {
    const int mine = lane_id() % 4 / 2;
#pragma unroll
    for (int query = 0; query < kQueries; ++query) {
      const float* weights = p.weights + int64_t{first_row + min(first + query, rows - 1)} * kHeads + lane_id() % 4 * 2;
#pragma unroll
      for (int i = 0; i < kHeads / 4; ++i) {
        const int head = i / 2 * 8 + i % 2;
        const float scale = kIsScaled ? scales[query * kHeads + lane_id() % 4 * 2 + head] : 1;
        weights_[query][i] = __ldg(weights + head) * scale;
      }
    }
    const int row = first_row + min(first + mine, rows - 1);
    start_ = p.start(row);
    const int shift = p.is_relative ? start_ : 0, end = shift + min(p.end(row) - shift, p.columns);
    count_ = mine < kQueries && first + mine < rows ? max(end - start_, 0) : 0;
    out_ = p.out + row * p.out_stride + (start_ - shift);
  }

  __device__ void store(const float (&x)[kQueries * kHeads / 2], float scale, uint32_t key) const {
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
    if (const uint32_t place = key - start_; place < count_) out_[place] = logit;
  }

 private:
  // An addition issues at twice the rate of a maximum, and keeps a NaN.
  __device__ static float twice_rectified(float x) { return x + fabsf(x); }

  // Of two lanes at this distance, the lower gets the sum of their `low`, and the upper that of their `high`.
  __device__ static float fold(float low, float high, int distance) {
    const bool is_upper = lane_id() & distance;
    return (is_upper ? high : low) + __shfl_xor_sync(kWholeWarp, is_upper ? low : high, distance);
  }

  float weights_[kQueries][kHeads / 4];
  int start_;
  uint32_t count_;
  float* out_;
};

// An item has `block` queries: 1, 2, or 2 for each warpgroup of the architecture's large kernel.
void launch_logits(const Target& target, int blocks, int block, const LogitsParams& params);

inline void logits(Tensor q, OptionalTensor q_scales, Tensor codes, Tensor scales, OptionalTensor table, Tensor weights,
                   OptionalTensor starts, OptionalTensor ends, Tensor out, bool is_relative, int block, int splits,
                   int blocks) {
  const Target target(q);
  // A row of codes is described as elements of 16 bits.
  const int64_t requests = q.size(0), tokens = q.size(1), page_rows = codes.size(1), row = q.size(3) / 2;
  const int per_request = divide_up(tokens, block);
  const LogitsParams params{
      .q_map = tensor_map_16bit(
          data<void>(q), {{row, 1, 64}, {kHeads, row, kHeads}, {requests * tokens, row * kHeads, block > 1 ? 2u : 1u}}),
      .codes_map = tensor_map_16bit(
          data<void>(codes),
          {{row, 1, 64}, {page_rows, codes.stride(1) / 2, kBoxKeys}, {codes.size(0), codes.stride(0) / 2, 1}}),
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
      .page_boxes = divide_up(page_rows, kBoxKeys),
      .splits = splits,
      .blocks = per_request};
  launch_logits(target, blocks, block, params);
}

}  // namespace attn::v4
