// What the kernels share that compute scale_j sum_h weight_h max(0, q_h . k_j), for heads of 128 channels.
#pragma once

#include "common/arguments.cuh"
#include "attn/common/accumulator_rows.cuh"

namespace attn::v4 {

inline constexpr int kBoxKeys = 64;  // a page holds whole boxes

struct LogitsParams {
  const uint8_t* q;
  const uint32_t* q_scales;
  Array<const uint8_t> codes;
  const float *scales, *weights;     // MXFP4's scales are words
  const int *table, *starts, *ends;  // null: one page, from its start, to its end
  float* out;
  int64_t scale_stride, table_stride, out_stride;
  int tokens, keys, pages, page_rows, columns;
  uint32_t blocks;  // of queries, in all requests
  uint64_t share;   // of the work for each CTA, as a fraction of 2^64
  bool is_relative, is_bounded;
  cutlass::FastDivmod page_boxes, request_blocks;

  __device__ int start(int row) const { return starts ? min(max(starts[row], 0), keys) : 0; }
  __device__ int end(int row) const { return ends ? min(max(ends[row], 0), keys) : keys; }
  __device__ bool exists(int page, uint32_t row) const { return uint32_t(page) < pages && row < page_rows; }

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

// A later kernel that is let in early might take the SMs that a bounded launch leaves free, or crowd unevenly onto
// those of an MXFP4 launch, which has room to spare.
__device__ inline void start(const LogitsParams& p) {
  if (!p.is_bounded && !p.q_scales) admit_next();
  await_turn();
}

// The queries of a warp or a warpgroup. Their heads are the columns of an accumulator, and keys its rows.
// A quad's lane stores for key `lane % 2` of its two, and for every second query from `lane / 2`.
template <int kQueries, int kHeads>
class Queries {
  static constexpr int kStores = (kQueries + 1) / 2;

 public:
  // They start at the item's row `first`. `scales` has a factor for each head.
  template <bool kIsScaled = false>
  __device__ void take(const LogitsParams& p, int first_row, int rows, int first, const float* scales = nullptr) {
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
#pragma unroll
    for (int i = 0; i < kStores; ++i) {
      const int query = 2 * i + lane_id() % 4 / 2, row = first_row + min(first + query, rows - 1), start = p.start(row);
      const int shift = p.is_relative ? start : 0, end = shift + min(p.end(row) - shift, p.columns);
      const uint32_t count = query < kQueries && first + query < rows ? max(end - start, 0) : 0;
      rows_[i] = {p.out + row * p.out_stride + (start - shift), start, count};
    }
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
#pragma unroll
    for (int i = 0; i < kStores; ++i) {
      const float logit = 0.5f * scale * fold(by_query[2 * i], by_query[min(2 * i + 1, kQueries - 1)], 2);
      if (const uint32_t place = key - rows_[i].start; place < rows_[i].count) rows_[i].out[place] = logit;
    }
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
  struct {
    float* out;
    int start;
    uint32_t count;
  } rows_[kStores];
};

// The heads of a block's queries make `columns`: 64, 128, or those of the architecture's large kernel.
void launch_logits(const Target& target, int ctas, int heads, int columns, const LogitsParams& params);

inline void logits(Tensor q, OptionalTensor q_scales, Tensor codes, Tensor scales, OptionalTensor table, Tensor weights,
                   OptionalTensor starts, OptionalTensor ends, Tensor out, bool is_relative, int columns, int ctas,
                   bool is_bounded) {
  const Target target(q);
  const int64_t requests = q.size(0), tokens = q.size(1), page_rows = codes.size(1);
  const uint32_t heads = q.size(2), per_request = divide_up(tokens, columns / heads);
  const LogitsParams params{.q = data<uint8_t>(q),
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
                            .blocks = uint32_t(requests * per_request),
                            .share = UINT64_MAX / ctas,
                            .is_relative = is_relative,
                            .is_bounded = is_bounded,
                            .page_boxes = divide_up(page_rows, kBoxKeys),
                            .request_blocks = per_request};
  launch_logits(target, ctas, heads, columns, params);
}

}  // namespace attn::v4
