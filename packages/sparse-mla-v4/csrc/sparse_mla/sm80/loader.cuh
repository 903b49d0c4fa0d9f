// How the CTA's own warps bring in the key tiles of all its items, kStages - 1 ahead of the one that they work on.
//
// The second warpgroup starts the copies before its arithmetic, and the first widens quantised rows after its own.
// That also keeps the two apart, so that one has the tensor cores while the other takes its softmax.
#pragma once

#include "sparse_mla/common/row_copier.cuh"

namespace attn::mla {

inline constexpr int kSharedLimit = (__CUDA_ARCH_LIST__ == 800 || __CUDA_ARCH_LIST__ == 870 ? 163 : 99) * 1024;

// What a byte says about a tile: its format, and these.
inline constexpr uint32_t kFormatBits = 7, kEndsItem = 8, kExists = 16, kOfBatch = 32;

template <int kDim_>
struct Stages {
  static constexpr int kDim = kDim_, kPanels = kDim / 64;
  static constexpr uint32_t kCtas = 1, kStages = kSharedLimit > 99 * 1024 ? 3 : 2;

  Panel<kStageRows> panels[kStages][kPanels];
  struct {
    uint32_t valid;    // a bit for each row
    uint8_t about[4];  // the same from each copying warp
  } tiles[kStages];

  // The copying warps have no registers to spare for these.
  struct alignas(16) Place {
    Tiles<1> tiles;
    int row;
    uint32_t item;
  } next_batches[4];
  Rows batch[128];
  uint32_t left_of_batch[128];  // a byte about each tile that is not yet copied, the next one lowest

  __device__ static uint32_t side() { return 0; }

  __device__ uint4* chunk(uint32_t stage, int panel, uint32_t row, uint32_t number) {
    return panels[stage][panel].chunk(row, number);
  }
};

template <int kDim>
class Loader {
  static constexpr uint32_t kStages = Stages<kDim>::kStages;
  static constexpr int kLandedBarrier = 5, kSecondBarrier = 9;
  using Place = typename Stages<kDim>::Place;
  using Copier = std::conditional_t<(kDim > 512), RowCopier<Stages<kDim>, V32Format<kDim>>,
                                    RowCopier<Stages<kDim>, V4Format, V32Format<kDim>, V41Format, V41Fp4Format>>;

 public:
  __device__ Loader(const Params& params, Stages<kDim>& stages) : p_(params), stages_(stages) {
    if (copies()) {
      stages_.left_of_batch[fresh_thread()] = 0;
      move_to(start_of(blockIdx.x));
#pragma unroll 1
      for (uint32_t stage = 0; stage < kStages - 1; ++stage) copy(stage);
    }
    hand_over(), widen();
  }

  // The whole CTA moves on to the next tile, and refills the stage of the last one.
  // Before it does so again, each warp must `hand_over` and then `widen`.
  __device__ void advance() {
    await_copies<kStages - 2>();
    __syncthreads();
    // With one barrier, racecheck takes the last warp's accesses before it for races.
    asm volatile("bar.sync %0, 256;" ::"n"(kSecondBarrier) : "memory");
    const uint32_t left = stage_;
    stage_ = following();
    if (copies()) copy(left);
  }

  __device__ Panel<kStageRows>* panels() const { return stages_.panels[stage_]; }
  __device__ uint32_t valid() const { return stages_.tiles[stage_].valid; }
  __device__ bool ends_item() const { return all_agree(stages_.tiles[stage_].about[0] & kEndsItem); }

  // Says that the following tile has landed.
  __device__ void hand_over() const {
    if (!p_.formats || !copies()) return;
    await_copies<kStages - 2>();
    if (!is_free_of_arithmetic()) asm volatile("bar.arrive %0, 256;" ::"n"(kLandedBarrier) : "memory");
  }

  __device__ void widen() {
    if (!p_.formats || copies() != is_free_of_arithmetic()) return;
    if (!is_free_of_arithmetic()) asm volatile("bar.sync %0, 256;" ::"n"(kLandedBarrier) : "memory");
    __syncwarp();
    const Format format{stages_.tiles[following()].about[fresh_thread() / 32] & kFormatBits};
    if (all_agree(format != Format::kBf16)) Copier(stages_, following()).widen(format);
  }

 private:
  __device__ static bool copies() { return all_agree(attn::fresh_thread() >= 128); }

  // Of the second warpgroup, which then widens too.
  __device__ bool is_free_of_arithmetic() const { return p_.group_heads <= 16; }

  __device__ uint32_t following() const { return stage_ == kStages - 1 ? 0 : stage_ + 1; }
  __device__ static int tile_of_lane(const Place& batch) { return batch.tiles.next + fresh_thread() % 32 / 8; }

  __device__ Place start_of(uint32_t number) const {
    if (all_agree(number >= p_.items)) return {.item = number};
    const Item item = p_.item(number);
    return {Tiles<1>::of(p_, item), item.row, number};
  }

  // Asks for the slots of the next batch.
  __device__ void move_to(const Place& batch) {
    slot_ = batch.tiles.slot(p_, batch.row, tile_of_lane(batch));
    __syncwarp();
    if (fresh_thread() % 32 == 0) stages_.next_batches[fresh_thread() / 32] = batch;
    __syncwarp();
  }

  // Finding rows takes far longer than starting their copies, so it is done for a batch of an item's tiles at once.
  __device__ uint32_t find_batch() {
    Place batch = stages_.next_batches[fresh_thread() / 32];
    if (all_agree(batch.item >= p_.items)) return 0;
    const int tile = tile_of_lane(batch), of_batch = tile - batch.tiles.next;
    const Pool& pool = p_.pools[batch.tiles.pool(tile)];
    stages_.batch[fresh_thread()] = Rows::of<kDim>(p_, pool, slot_);
    const uint32_t about =
        uint32_t(pool.layout.format) + kEndsItem * (tile == batch.tiles.last) + kExists + kOfBatch * of_batch;
    const uint32_t all = __reduce_or_sync(kWholeWarp, tile <= batch.tiles.last ? about << 8 * of_batch : 0);
    batch.tiles.next += kBatchTiles;
    move_to(all_agree(batch.tiles.next > batch.tiles.last) ? start_of(batch.item + gridDim.x) : batch);
    return all;
  }

  __device__ void copy(uint32_t stage) {
    const uint32_t thread = fresh_thread();
    uint32_t left = stages_.left_of_batch[thread];
    if (all_agree(!left)) left = find_batch();
    stages_.left_of_batch[thread] = left >> 8;
    const Rows rows = stages_.batch[thread];
    const uint32_t of_batch = left / kOfBatch % kBatchTiles;
    if (thread % 32 == 0) {
      reinterpret_cast<uint8_t*>(&stages_.tiles[stage].valid)[thread / 32] = rows.valid >> 8 * of_batch;
      stages_.tiles[stage].about[thread / 32] = left;
    }
    if (all_agree(left)) Copier(stages_, stage).copy(rows, of_batch, Format{left & kFormatBits});
    commit_copies();
  }

  const Params& p_;
  Stages<kDim>& stages_;
  int slot_;
  uint32_t stage_ = kStages - 1;
};

}  // namespace attn::mla
