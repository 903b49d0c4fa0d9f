// The indexer's logits, SM100 and SM103. A persistent CTA takes the items of index_logits/common/scheduler.cuh.
//
// 128 keys are the M axis and heads the N axis. Each warpgroup has queries and columns of its own, and all read the
// same tiles. While one waits for its MMA, the others sum. The first warpgroup also loads. MXFP4 is multiplied as
// it is, with the scales of both operands in tensor memory.
//
//   Barrier    Signalled by                Meaning
//   q_ready    TMA                         the item's queries are in shared memory
//   filled[s]  TMA and the scales' copies  stage s holds a tile
//   free[s]    every thread                it has been read
//   summed[g]  commit                      warpgroup g's MMA is complete
#include <cuda/ptx>

#include "index_logits/common/scheduler.cuh"
#include "index_logits/common/tma.cuh"
#include "attn/sm80/async_copy.cuh"
#include "attn/sm90/panel.cuh"
#include "attn/sm100/tcgen05.cuh"

namespace attn::v4 {
namespace {

constexpr int kTileKeys = 2 * kBoxKeys;
// A warpgroup's columns.
constexpr uint32_t kKeyScales = 128, kQueryScales = kKeyScales + 4, kGroupColumns = 160;

// A warpgroup has kWidth heads, of all its queries.
template <int kGroups, int kWidth>
struct Memory {
  // A stage is refilled kStages - kAhead tiles after its use, so that warpgroups can drift apart.
  // No more CTAs fit into an SM than its tensor memory has room for.
  static constexpr uint32_t kStages = kGroups == 1 ? 5 : 10, kAhead = kGroups == 1 ? 4 : 7;
  static constexpr int kColumns = kGroups == 1 ? 256 : 512;

  Panel<kWidth> q[kGroups];
  Panel<kBoxKeys> keys[kStages][2];
  uint32_t scales[kStages][kTileKeys], tensor_memory;
  SchedulerMemory scheduler;
  Barrier q_ready, filled[kStages], free[kStages], summed[kGroups];
};

template <int kGroups, int kWidth, int kHeads, bool kIsMxfp4>
class Scorer {
  using Shared = Memory<kGroups, kWidth>;
  static constexpr int kAhead = Shared::kAhead, kQueries = kWidth / kHeads;

 public:
  __device__ Scorer(const TmaParams& params, Shared& shared)
      : p_(params),
        shared_(shared),
        warp_(uniform(threadIdx.x / 32)),
        columns_(shared.tensor_memory + group() * kGroupColumns) {}

  __device__ void run() {
    uint32_t turn = 0;
    for (TileScheduler<kGroups * kQueries, kTileKeys, 128 * kGroups> items(p_, shared_.scheduler); items.has_more();) {
      const auto [request, first_row, rows, first, last] = items.next();
      if (first == last) continue;

      __syncthreads();  // no MMA reads the last item's queries any more
      load_queries(first_row, rows);
      for (int tile = first; tile < min(first + kAhead, last); ++tile) load(request, tile, tiles_ + tile - first);
      queries_.take(p_, first_row, rows, group() * kQueries);
      shared_.q_ready.wait(turn++ % 2);
      for (int tile = first; tile < last; ++tile, ++tiles_) {
        if (tile + kAhead < last) load(request, tile + kAhead, tiles_ + kAhead);
        score(tile);
      }
    }
  }

 private:
  __device__ uint32_t group() const { return kGroups > 1 ? warp_ / 4 : 0; }

  __device__ void load_queries(int first_row, int rows) {
    if (warp_ == 0 && cute::elect_one_sync()) {
      shared_.q_ready.arrive_expecting(sizeof(shared_.q));
#pragma unroll
      for (int i = 0; i < kGroups; ++i) load_box(p_.q_map, shared_.q_ready, &shared_.q[i], 0, first_row + i * kQueries);
    }
    __syncwarp();
    if constexpr (kIsMxfp4) {
      const auto word = [&](int column) {
        const int query = min(int(group()) * kQueries + column / kHeads, rows - 1);
        return p_.q_scales[int64_t{first_row + query} * kHeads + column % kHeads + lane_id()];
      };
      tcgen05::store(columns_ + tcgen05::own_lanes() + kQueryScales, {word(0), word(32), word(64), word(96)});
    }
  }

  // `count` tiles have come before this one, of all items. A page that is out of range arrives as zeros.
  __device__ void load(int request, int tile, uint32_t count) {
    if (group() > 0) return;
    const uint32_t stage = count % Shared::kStages, half = warp_ / 2, box = 2 * tile + half;
    const auto [page, first] = box * kBoxKeys < p_.keys ? p_.find(request, box) : int2{-1, 0};
    const uint32_t row = first + threadIdx.x % kBoxKeys;
    const bool is_there = p_.exists(page, row);
    shared_.free[stage].wait(~(count / Shared::kStages) & 1);
    const float* scale = p_.scales + (is_there ? page * p_.scale_stride + row : 0);
    copy_async<4>(&shared_.scales[stage][threadIdx.x], scale, is_there);
    shared_.filled[stage].arrive_after_copies();
    if (warp_ % 2 == 0 && cute::elect_one_sync()) {
      shared_.filled[stage].arrive_expecting(sizeof(Panel<kBoxKeys>));
      load_box(p_.codes_map, shared_.filled[stage], &shared_.keys[stage][half], first, page);
    }
    __syncwarp();
  }

  __device__ void multiply(uint32_t stage) {
    const uint64_t keys = tcgen05::descriptor(shared_.keys[stage]), heads = tcgen05::descriptor(&shared_.q[group()]);
#pragma unroll
    for (int step = 0; step < (kIsMxfp4 ? 2 : 4); ++step) {
      const uint64_t a = wgmma::advance(keys, 32 * step), b = wgmma::advance(heads, 32 * step);
      if constexpr (kIsMxfp4) {
        tcgen05::mma_mxfp4<kWidth>(columns_, a, b, columns_ + kKeyScales, columns_ + kQueryScales, step, step > 0);
      } else {
        tcgen05::mma<cutlass::float_e4m3_t, kTileKeys, kWidth>(columns_, a, b, step > 0);
      }
    }
    tcgen05::commit(shared_.summed[group()]);
  }

  __device__ void score(int tile) {
    const uint32_t stage = tiles_ % Shared::kStages, own = columns_ + tcgen05::own_lanes();
    const uint32_t key = warp_ % 4 * 32 + lane_id() / 4 + lane_id() % 2 * 8, *words = shared_.scales[stage];
    shared_.filled[stage].wait(tiles_ / Shared::kStages % 2);
    float scales[2] = {1, 1};
    if constexpr (kIsMxfp4) {
      words += lane_id();
      tcgen05::store(own + kKeyScales, {words[0], words[32], words[64], words[96]});
      tcgen05::land_stores();
    } else {
      scales[0] = __uint_as_float(words[key]), scales[1] = __uint_as_float(words[key + 16]);
    }
    tcgen05::sync(1 + group(), 128);  // and the last sums have been loaded
    if (warp_ % 4 == 0 && cute::elect_one_sync()) multiply(stage);
    __syncwarp();
    tcgen05::wait(shared_.summed[group()], tiles_ % 2);
    shared_.free[stage].arrive();
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      float x[kWidth / 2];
      tcgen05::load_fragment(own + (16 * half << 16), x);
      queries_.store(x, half ? scales[1] : scales[0], tile * kTileKeys + key + 16 * half);
    }
  }

  const TmaParams& p_;
  Shared& shared_;
  uint32_t warp_, columns_, tiles_ = 0;  // scored so far, of all items
  Queries<kQueries, kHeads> queries_;
};

template <int kGroups, int kWidth, int kHeads, bool kIsMxfp4>
__global__ void __launch_bounds__(128 * kGroups, 1) index_logits(const __grid_constant__ TmaParams p) {
  using Shared = Memory<kGroups, kWidth>;
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  const uint32_t thread = threadIdx.x;
  if (thread < 32) tcgen05::allocate<Shared::kColumns>(shared.tensor_memory);
  if (thread < Shared::kStages) shared.filled[thread].init(kTileKeys + 2), shared.free[thread].init(128 * kGroups);
  if (thread < kGroups) shared.summed[thread].init(1);
  if (thread == 0) shared.q_ready.init(1);
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  tcgen05::sync(0, 128 * kGroups);
  start(p);
  Scorer<kGroups, kWidth, kHeads, kIsMxfp4>(p, shared).run();
  tcgen05::sync(0, 128 * kGroups);
  if (thread < 32) tcgen05::free<Shared::kColumns>(shared.tensor_memory);
}

template <int kGroups, int kWidth>
void launch_ctas(const Target& target, int ctas, int heads, const TmaParams& params) {
  with_heads_and_codes(heads, params, [&]<int kHeads, bool kIsMxfp4>() {
    constexpr int kBytes = sizeof(Memory<kGroups, kWidth>);
    launch<index_logits<kGroups, kWidth, kHeads, kIsMxfp4>, 128 * kGroups, kBytes, kChained>(target, ctas, params);
  });
}

}  // namespace

void launch_logits(const Target& target, int ctas, int heads, int columns, const LogitsParams& params) {
  const auto run = columns == 64 ? launch_ctas<1, 64> : columns == 128 ? launch_ctas<1, 128> : launch_ctas<3, 128>;
  run(target, ctas, heads, TmaParams::of(params, heads, columns));
}

}  // namespace attn::v4

TVM_FFI_DLL_EXPORT_TYPED_FUNC(logits, attn::v4::logits);
