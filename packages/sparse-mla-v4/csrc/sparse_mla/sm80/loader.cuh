// How the CTA's own threads bring in the key tiles of all its items, kStages - 1 ahead of the one that they work on.
#pragma once

#include "sparse_mla/common/row_copier.cuh"

namespace attn::mla {

inline constexpr int kThreads = 256;
inline constexpr int kSharedLimit = (__CUDA_ARCH_LIST__ == 800 || __CUDA_ARCH_LIST__ == 870 ? 163 : 99) * 1024;

// The tile that is copied next.
struct alignas(16) Place {
  Tiles<1> tiles;
  int row;
  uint32_t item;
};

// Each warpgroup copies one side of the channels, and the second also those beyond 512.
template <int kDim_>
struct Stages {
  static constexpr int kDim = kDim_, kPanels = kDim / 64 - 4;
  static constexpr uint32_t kSides = 2, kStages = kSharedLimit > 99 * 1024 ? 4 : 2;

  Panel<kStageRows> panels[kStages][kDim / 64];
  uint32_t valid[kStages];      // a bit for each row
  Place places[kThreads / 32];  // for each warp, which has no registers to spare

  __device__ static uint32_t side() { return attn::fresh_thread() / 128; }
  __device__ static bool copies(int panel) { return panel < 4 || side(); }

  __device__ uint4* chunk(uint32_t stage, int panel, uint32_t row, uint32_t number) {
    return panels[stage][4 * side() + panel].chunk(row, number);
  }
};

template <int kDim>
class Loader {
  static constexpr uint32_t kStages = Stages<kDim>::kStages, kIsLast = 8;
  using Copier = std::conditional_t<(kDim > 512), RowCopier<Stages<kDim>, V32Format<kDim>>,
                                    RowCopier<Stages<kDim>, V4Format, V32Format<kDim>, V41Format, V41Fp4Format>>;

 public:
  __device__ Loader(const Params& params, Stages<kDim>& stages) : p_(params), stages_(stages) {
    move_to(start_of(blockIdx.x));
#pragma unroll 1
    for (uint32_t stage = 0; stage < kStages - 1; ++stage) pending_ >>= 8, copy(stage);
    widen();
  }

  // The whole CTA moves on to the next tile. Before it does so again, each warp must `copy` and then `widen`.
  __device__ void advance() {
    await_copies<kStages - 2>();
    __syncthreads();
    pending_ >>= 8;
  }

  __device__ uint32_t stage() const { return pending_ / 16 % 4; }
  __device__ bool ends_item() const { return all_agree(pending_ & kIsLast); }

  // Refills the stage of the previous tile.
  __device__ void copy() { copy((stage() + kStages - 1) % kStages); }

  // The tile after this one.
  __device__ void widen() {
    if (const Format format{(pending_ >> 8) % kIsLast}; all_agree(format != Format::kBf16)) {
      await_copies<kStages - 2>();
      __syncwarp();
      Copier(stages_, (pending_ >> 12) % 4).widen(format);
    }
  }

 private:
  __device__ Place& place() { return stages_.places[attn::fresh_thread() / 32]; }

  __device__ Place start_of(uint32_t number) const {
    if (all_agree(number >= p_.items)) return {.item = number};
    const Item item = p_.item(number);
    return {Tiles<1>::of(p_, item), item.row, number};
  }

  __device__ void move_to(const Place& next) {
    slot_ = next.tiles.slot(p_, next.row, next.tiles.next);
    __syncwarp();
    if (fresh_thread() % 32 == 0) place() = next;
    __syncwarp();
  }

  // Starts the copies of a tile, and asks for the slots of the one after it.
  __device__ void copy(uint32_t stage) {
    if (Place here = place(); all_agree(here.item < p_.items)) {
      const Pool& pool = p_.pools[all_agree(here.tiles.pool(here.tiles.next))];
      const Rows rows = Rows::of<kDim>(p_, pool, slot_);
      const bool is_last = all_agree(here.tiles.next++ == here.tiles.last);
      if (const uint32_t thread = attn::fresh_thread(); thread % 32 == 0 && thread < 128) {
        reinterpret_cast<uint8_t*>(stages_.valid + stage)[thread / 32] = rows.valid;
      }
      Copier(stages_, stage).copy(rows, 0, pool.layout.format);
      pending_ |= (uint32_t(pool.layout.format) + kIsLast * is_last + 16 * stage) << 8 * (kStages - 1);
      move_to(is_last ? start_of(here.item + gridDim.x) : here);
    }
    commit_copies();
  }

  const Params& p_;
  Stages<kDim>& stages_;
  int slot_;
  uint32_t pending_ = 0;  // a byte for each tile from the current one: its format, kIsLast, and 16 x its stage
};

}  // namespace attn::mla
