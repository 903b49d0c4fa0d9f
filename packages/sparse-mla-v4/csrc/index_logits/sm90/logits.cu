// The indexer's logits, SM90. A persistent CTA takes the items of index_logits/common/scheduler.cuh.
//
// Keys are the M axis and heads the N axis, so a thread sums over heads in its own registers. Each warpgroup has
// queries of its own, and all read the same tiles. While one sums, the others keep the tensor cores busy.
// There is no room for a producer's registers, so pairs of warps take turns to load. MXFP4 rows are widened to e4m3 on
// their way to shared memory, by the warpgroups in turn.
//
//   Barrier    Signalled by                                      Meaning
//   q_ready    TMA                                               the item's queries are in shared memory
//   filled[s]  TMA and the scales' copies, or a whole warpgroup  stage s holds a tile
//   free[s]    every thread                                      it has been read
#include <cuda/ptx>

#include "index_logits/common/scheduler.cuh"
#include "index_logits/common/tma.cuh"
#include "index_logits/common/mxfp4.cuh"
#include "attn/sm80/async_copy.cuh"
#include "attn/sm90/panel.cuh"

namespace attn::v4 {
namespace {

constexpr int kTileKeys = kBoxKeys, kPrefetched = 3;

// The heads of a warpgroup's queries make kColumns.
template <int kGroups, int kColumns, bool kIsMxfp4>
struct Memory {
  // A stage is refilled kStages - kAhead tiles after its use, so that warpgroups can drift apart.
  // Four small CTAs fill an SM, which leaves no room for some of the next kernel's to start unevenly.
  // MXFP4 passes through L1, which needs its share.
  static constexpr uint32_t kStages = kGroups > 1 ? 16 : kColumns == 64 && !kIsMxfp4 ? 5 : 4;
  static constexpr uint32_t kAhead = kGroups > 1 ? 10 : kIsMxfp4 ? 1 : kStages - 1;

  Panel<kColumns> q[kGroups];
  Panel<kTileKeys> keys[kStages];
  float scales[kStages][kTileKeys], q_scales[kGroups][kColumns];
  SchedulerMemory scheduler;
  Barrier q_ready, filled[kStages], free[kStages];
};

template <int kGroups, int kColumns, int kHeads, bool kIsMxfp4>
class Scorer {
  using Shared = Memory<kGroups, kColumns, kIsMxfp4>;
  static constexpr int kQueries = kColumns / kHeads, kAhead = Shared::kAhead;

 public:
  __device__ Scorer(const TmaParams& params, Shared& shared)
      : p_(params), shared_(shared), warp_(uniform(threadIdx.x / 32)) {}

  __device__ void run() {
    uint32_t turn = 0;
    for (TileScheduler<kGroups * kQueries, kTileKeys, 128 * kGroups> items(p_, shared_.scheduler); items.has_more();) {
      const auto [request, first_row, rows, first, last] = items.next();
      if (first == last) continue;

      // Prologue: load the item's queries and its first tiles of keys.
      __syncthreads();  // no MMA reads the last item's queries any more
      load_queries(first_row, rows);
      for (int tile = first; tile < min(first + kAhead, last); ++tile) load(request, tile, tiles_ + tile - first, last);
      if (kIsMxfp4) __syncthreads();
      const int group = warp_ / 4;
      queries_.template take<kIsMxfp4>(p_, first_row, rows, group * kQueries, shared_.q_scales[group]);
      if (!kIsMxfp4) shared_.q_ready.wait(turn++ % 2);

      // Mainloop: load `kAhead` tiles ahead of the one that is scored.
      for (int tile = first; tile < last; ++tile, ++tiles_) {
        if (tile + kAhead < last) load(request, tile + kAhead, tiles_ + kAhead, last);
        score(tile);
      }
    }
  }

 private:
  __device__ void load_queries(int first_row, int rows) {
    if constexpr (kIsMxfp4) {
#pragma unroll
      for (int i = 0; i < kColumns / 64; ++i) {
        const int group = warp_ / 4, column = 64 * i + threadIdx.x % 128 / 2,
                  query = group * kQueries + column / kHeads;
        const int64_t row = int64_t{first_row + min(query, rows - 1)} * kHeads + column % kHeads;
        HalfRow::load(p_.q + row * kIndexDim / 2, p_.q_scales + row)
            .widen(shared_.q[group], shared_.q_scales[group], column);
      }
      cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    } else if (warp_ == 0 && cute::elect_one_sync()) {
      shared_.q_ready.arrive_expecting(sizeof(shared_.q));
#pragma unroll
      for (int i = 0; i < kGroups; ++i) load_box(p_.q_map, shared_.q_ready, &shared_.q[i], 0, first_row + i * kQueries);
    }
  }

  // `count` tiles have come before this one, of all items. A page that is out of range arrives as zeros.
  __device__ void load(int request, int tile, uint32_t count, int last) {
    if (kIsMxfp4 ? count % kGroups != warp_ / 4 : count % (2 * kGroups) != warp_ / 2) return;
    const auto [page, first] = p_.find(request, tile);
    const uint32_t stage = count % Shared::kStages, key = kIsMxfp4 ? fresh_thread() % 128 / 2 : threadIdx.x % 64;
    const bool is_there = p_.exists(page, first + key);
    const float* scale = p_.scales + (is_there ? page * p_.scale_stride + first + key : 0);
    if constexpr (kIsMxfp4) {
      // MXFP4 goes through registers, where it is widened.
      const HalfRow half = is_there ? HalfRow::load(p_.codes.at(page, first + key), scale) : HalfRow{};
      if (kGroups == 1 && tile + kPrefetched < last) prefetch_tile(p_, request, tile + kPrefetched, key);
      shared_.free[stage].wait(~(count / Shared::kStages) & 1);
      half.widen(shared_.keys[stage], shared_.scales[stage], key);
      cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
      shared_.filled[stage].arrive();
    } else {
      // FP8 codes come by TMA, and their scales by cp.async.
      shared_.free[stage].wait(~(count / Shared::kStages) & 1);
      copy_async<4>(&shared_.scales[stage][key], scale, is_there);
      shared_.filled[stage].arrive_after_copies();
      if (warp_ % 2 == 0 && cute::elect_one_sync()) {
        shared_.filled[stage].arrive_expecting(sizeof(shared_.keys[0]));
        load_box<kGroups == 1>(p_.codes_map, shared_.filled[stage], &shared_.keys[stage], first, page);
      }
    }
    __syncwarp();
  }

  __device__ void score(int tile) {
    const uint32_t stage = tiles_ % Shared::kStages, key = accumulator_row(lane_id() % 2);
    shared_.filled[stage].wait(tiles_ / Shared::kStages % 2);

    // S = K Q^T, over 128 channels.
    float x[kColumns / 2];
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const uint64_t keys = shared_.keys[stage].channels(step), heads = shared_.q[warp_ / 4].channels(step);
      wgmma::mma_ss<cutlass::float_e4m3_t>(x, keys, heads, step > 0);
    }
    cute::warpgroup_commit_batch();
    const float scale = shared_.scales[stage][key];
    cute::warpgroup_wait<0>();
    wgmma::pin(x);

    // Release the stage. Then apply the ReLU and the weights, sum over heads, and store.
    shared_.free[stage].arrive();
    queries_.store(x, scale, tile * kTileKeys + key);
  }

  const TmaParams& p_;
  Shared& shared_;
  uint32_t warp_, tiles_ = 0;  // scored so far, of all items
  Queries<kQueries, kHeads> queries_;
};

template <int kGroups, int kColumns, int kHeads, bool kIsMxfp4>
__global__ void __launch_bounds__(128 * kGroups, 4 / kGroups) index_logits(const __grid_constant__ TmaParams p) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Memory<kGroups, kColumns, kIsMxfp4>*>(memory);
  if (const uint32_t i = threadIdx.x; i < shared.kStages)
    shared.filled[i].init(kIsMxfp4 ? 128 : kTileKeys + 1), shared.free[i].init(128 * kGroups);
  if (threadIdx.x == 0) shared.q_ready.init(1);
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  __syncthreads();
  start(p);
  Scorer<kGroups, kColumns, kHeads, kIsMxfp4>(p, shared).run();
}

template <int kGroups, int kColumns>
void launch_ctas(const Target& target, int ctas, int heads, const TmaParams& params) {
  with_heads_and_codes(heads, params, [&]<int kHeads, bool kIsMxfp4>() {
    constexpr int kBytes = sizeof(Memory<kGroups, kColumns, kIsMxfp4>);
    launch<index_logits<kGroups, kColumns, kHeads, kIsMxfp4>, 128 * kGroups, kBytes, kChained>(target, ctas, params);
  });
}

}  // namespace

void launch_logits(const Target& target, int ctas, int heads, int columns, const LogitsParams& params) {
  const auto run = columns == 64 ? launch_ctas<1, 64> : columns == 128 ? launch_ctas<1, 128> : launch_ctas<4, 128>;
  run(target, ctas, heads, TmaParams::of(params, heads, columns));
}

}  // namespace attn::v4

TVM_FFI_DLL_EXPORT_TYPED_FUNC(logits, attn::v4::logits);
