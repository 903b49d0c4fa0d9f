// The indexer's logits with mma.sync, for 8.x and 12.x. A persistent CTA takes the items of its scheduler.
//
// Keys are the M axis and heads the N axis, so a thread sums over heads in its own registers. A warp keeps 64 heads of
// one or two queries in registers. A CTA's four warps form kGroups groups with queries of their own, and the warps of
// a group share out a tile's keys. Before 8.9, each warp widens its operands to fp16.
#include "attn/sm80/async_copy.cuh"
#include "attn/sm80/mma.cuh"
#include "index_logits/common/mxfp4.cuh"
#include "index_logits/common/scheduler.cuh"

namespace attn::v4 {
namespace {

constexpr int kThreads = 128, kTileKeys = kBoxKeys, kColumns = 64, kStages = 4, kAhead = kStages - 1;

// At an item's start, the last stages hold the groups' queries.
struct Memory {
  Panel<kTileKeys> rows[kStages];
  float scales[kStages][kTileKeys];
  SchedulerMemory scheduler;
};

// Four codes, as the tensor cores take them. Two such operands are multiplied channel by channel in any order.
template <bool kIsNative = mla::kHasFp8>
struct Codes {
  static constexpr float kFactor = 1;  // by which a product is too small
  uint32_t word;

  __device__ static Codes of(uint32_t word) { return {word}; }

  // Over 32 channels.
  __device__ static void multiply(float* sum, const Codes (&a)[4], const Codes* b) {
    sm80::mma<cutlass::float_e4m3_t>(sum, &a[0].word, b[0].word, b[1].word);
  }
};

template <>
struct Codes<false> {
  static constexpr float kFactor = 65536;
  uint2 halves;

  __device__ static Codes of(uint32_t word) { return {mla::e4m3_as_small_halves(word)}; }

  __device__ static void multiply(float* sum, const Codes (&a)[4], const Codes* b) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t keys[4] = {a[2 * i].halves.x, a[2 * i + 1].halves.x, a[2 * i].halves.y, a[2 * i + 1].halves.y};
      sm80::mma<cutlass::half_t>(sum, keys, b[i].halves.x, b[i].halves.y);
    }
  }
};

__device__ void load_codes(Panel<kTileKeys>& panel, uint32_t row, uint32_t chunk, Codes<>* codes) {
  uint32_t words[4];
  panel.load(row, chunk, words);
#pragma unroll
  for (int i = 0; i < 4; ++i) codes[i] = Codes<>::of(words[i]);
}

template <int kGroups, int kHeads>
class Scorer {
  static constexpr int kQueries = kColumns / kHeads, kGroupWarps = 4 / kGroups, kFirstOfQueries = kStages - kGroups;

  struct Source {
    const uint8_t* codes;
    const void* scale;
    bool exists;
  };

 public:
  __device__ Scorer(const LogitsParams& params, Memory& shared)
      : p_(params), shared_(shared), warp_(uniform(threadIdx.x / 32)) {}

  __device__ void run() {
    for (TileScheduler<kGroups * kQueries, kTileKeys, kThreads> items(p_, shared_.scheduler); items.has_more();) {
      const LogitsItem item = items.next();
      if (item.first_tile == item.end_tile) continue;

      // Prologue: the queries pass through the stages that the first tiles do not take yet.
      __syncthreads();
#pragma unroll 1
      for (int group = 0; group < kGroups; ++group) load_queries(item, group);
      commit_copies();
#pragma unroll 1
      for (int i = 0; i < kFirstOfQueries; ++i) load_keys(item, i);
      await_copies<kFirstOfQueries>();
      __syncthreads();
      take_queries(item);
      __syncthreads();
#pragma unroll 1
      for (int i = kFirstOfQueries; i < kAhead; ++i) load_keys(item, i);

      // Mainloop.
      for (int i = 0; item.first_tile + i < item.end_tile; ++i) {
        await_copies<kAhead - 1>();
        __syncthreads();
        load_keys(item, i + kAhead);
#pragma unroll 1
        for (uint32_t row = warp_ % kGroupWarps * 16; row < kTileKeys; row += 16 * kGroupWarps) {
          score(uint32_t(i) % kStages, row, (item.first_tile + i) * kTileKeys);
        }
      }
    }
  }

 private:
  // `source_of` finds a row. One that does not exist arrives as zeros.
  __device__ void load_rows(uint32_t stage, auto source_of) {
    const uint32_t thread = fresh_thread();
    if (p_.q_scales) {
      const Source row = source_of(thread / 2);
      const HalfRow half = row.exists ? HalfRow::load(row.codes, row.scale) : HalfRow{};
      return half.widen(shared_.rows[stage], shared_.scales[stage], thread / 2);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Source row = source_of(16 * i + thread / 8);
      copy_async<16>(shared_.rows[stage].chunk(16 * i + thread / 8, thread % 8), row.codes + thread % 8 * 16,
                     row.exists);
    }
    if (const Source row = source_of(thread % kTileKeys); thread < kTileKeys) {
      copy_async<4>(&shared_.scales[stage][thread], row.scale, row.exists);
    }
  }

  __device__ void load_queries(const LogitsItem& item, int group) {
    load_rows(kFirstOfQueries + group, [&](uint32_t column) {
      const int query = min(group * kQueries + int(column) / kHeads, item.rows - 1);
      const int64_t row = int64_t{item.first_row + query} * kHeads + column % kHeads;
      // FP8 queries have no scales, and their weights stand in.
      const void* scale = p_.q_scales ? static_cast<const void*>(p_.q_scales + row) : p_.weights + row;
      return Source{p_.q + row * (p_.q_scales ? kIndexDim / 2 : kIndexDim), scale, true};
    });
  }

  // The item's tile of this number, if it has one.
  __device__ void load_keys(const LogitsItem& item, int number) {
    if (const int tile = item.first_tile + number; tile < item.end_tile) {
      const int2 box = p_.find(item.request, tile);
      const int page = p_.exists(box.x, box.y) ? box.x : 0;
      const uint8_t* codes = p_.codes.at(page, box.y);
      const float* scales = p_.scales + page * p_.scale_stride + box.y;
      load_rows(uint32_t(number) % kStages, [&](uint32_t key) {
        return Source{codes + key * p_.codes.group_stride, scales + key, p_.exists(box.x, box.y + key)};
      });
      if (p_.q_scales && tile + kAhead < item.end_tile)
        prefetch_tile(p_, item.request, tile + kAhead, fresh_thread() / 2);
    }
    commit_copies();
  }

  __device__ void take_queries(const LogitsItem& item) {
    const int group = warp_ / kGroupWarps, stage = kFirstOfQueries + group;
    if (p_.q_scales) {
      queries_.template take<true>(p_, item.first_row, item.rows, group * kQueries, shared_.scales[stage]);
    } else {
      queries_.take(p_, item.first_row, item.rows, group * kQueries);
    }
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      load_codes(shared_.rows[stage], i / 2 * 8 + lane_id() % 8, i % 2 * 4 + lane_id() / 8, heads_[i / 2] + i % 2 * 4);
    }
  }

  // The stage's 16 keys from this row.
  __device__ void score(uint32_t stage, uint32_t row, uint32_t first_key) {
    // S = K Q^T.
    float x[kColumns / 2] = {};
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      Codes<> keys[4];
      load_codes(shared_.rows[stage], row + lane_id() % 16, 2 * step + lane_id() / 16, keys);
#pragma unroll
      for (int eight = 0; eight < kColumns / 8; ++eight)
        Codes<>::multiply(x + 4 * eight, keys, heads_[eight] + 2 * step);
    }

    // Apply the ReLU and the weights, sum over heads, and store.
    const uint32_t key = row + lane_id() / 4 + lane_id() % 2 * 8;
    queries_.store(x, shared_.scales[stage][key] * Codes<>::kFactor, first_key + key);
  }

  const LogitsParams& p_;
  Memory& shared_;
  uint32_t warp_;
  Codes<> heads_[kColumns / 8][8];  // B operands, for each eight heads
  Queries<kQueries, kHeads> queries_;
};

template <int kGroups, int kHeads>
__global__ void __launch_bounds__(kThreads, 2) index_logits(const __grid_constant__ LogitsParams p) {
  extern __shared__ __align__(1024) uint8_t memory[];
  start(p);
  Scorer<kGroups, kHeads>(p, *reinterpret_cast<Memory*>(memory)).run();
}

template <int kGroups>
void launch_ctas(const Target& target, int ctas, int heads, const LogitsParams& params) {
  if (heads == 32) {
    launch<index_logits<kGroups, 32>, kThreads, sizeof(Memory), kChained>(target, ctas, params);
  } else {
    launch<index_logits<kGroups, 64>, kThreads, sizeof(Memory), kChained>(target, ctas, params);
  }
}

}  // namespace

void launch_logits(const Target& target, int ctas, int heads, int columns, const LogitsParams& params) {
  (columns == 64 ? launch_ctas<1> : columns == 128 ? launch_ctas<2> : launch_ctas<4>)(target, ctas, heads, params);
}

}  // namespace attn::v4

TVM_FFI_DLL_EXPORT_TYPED_FUNC(logits, attn::v4::logits);
