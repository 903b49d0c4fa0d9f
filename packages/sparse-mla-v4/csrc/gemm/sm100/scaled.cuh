// The FP8 GEMM of SM100 and SM103 for a weight whose scales are by row. Those are powers of two, as x's are, so the
// tensor core applies both, and the sums stay in tensor memory. A CTA has 128 rows. Two form a pair for the large
// tile, and each loads half of its weight.
//
//   Warps  Role    Work
//   0-7    output  takes a tile's sums into registers, and stores them while the next is multiplied
//   8-11   scale   puts the scales of four steps into tensor memory, a copy for each quarter of its lanes
//   12     load    one thread issues TMA
//   13     MMAs    one thread issues them, or in the second CTA says when a stage is filled
//
//   Barrier          Signalled by    Meaning
//   filled[s]        load's bytes    stage s holds a step
//   peer_filled[s]   the second CTA  and so does its own
//   free[s]          commit          it has been read
//   scales_ready[w]  scale of both   slot w holds a word of scales for each row and column
//   scales_used[w]   commit          its MMAs are complete
//   sums_ready       commit          a tile's MMAs are complete
//   sums_read        output of both  its sums have been loaded
//
// Both tiles add the steps in the same order, so a row's bits do not depend on the other rows.
#pragma once

#include "gemm/common/gemm.cuh"

namespace attn::v4 {

template <int kCtas_>
struct ScaledTile {
  static constexpr int kCtas = kCtas_, kRows = 128 * kCtas, kColumns = kCtas > 1 ? 256 : 64, kThreads = 512;
  static constexpr bool kIsSmall = kCtas == 1, kIsStaged = false;
};

template <int kCtas>
struct GemmMemory<ScaledTile<kCtas>> {
  static constexpr uint32_t kStages = kCtas > 1 ? 7 : 8, kSlots = 4;

  Panel<128> x[kStages];
  Panel<ScaledTile<kCtas>::kColumns / kCtas> weight[kStages];
  Barrier filled[kStages], peer_filled[kStages], free[kStages], scales_ready[kSlots], scales_used[kSlots];
  Barrier sums_ready, sums_read, started;
  uint32_t tensor_memory;

  __device__ void init() {
    if (const uint32_t i = threadIdx.x; i < kStages) filled[i].init(1), peer_filled[i].init(1), free[i].init(1);
    if (const uint32_t i = threadIdx.x; i < kSlots) scales_ready[i].init(4 * kCtas), scales_used[i].init(1);
    if (threadIdx.x == 0) sums_ready.init(1), sums_read.init(8 * kCtas), started.init(1);
  }
};

template <int kCtas>
class ScaledGemm {
  using Tile = ScaledTile<kCtas>;
  using Memory = GemmMemory<Tile>;
  // After the sums' columns, each slot has four for x's scales and eight for the weight's.
  static constexpr uint32_t kFirstSlot = 256, kSlotColumns = 16, kOutputBarrier = 1;

 public:
  __device__ ScaledGemm(const Gemm& gemm, Memory& shared) : p_(gemm), shared_(shared), base_(shared.tensor_memory) {}

  __device__ void load() {
    for_each_tile([&](Corner corner) {
      const int first = corner.group * p_.columns + corner.column + rank() * Tile::kColumns / kCtas;
      for (int step = 0; step < p_.steps; ++step, ++count_) {
        const uint32_t stage = count_ % Memory::kStages;
        Barrier& filled = shared_.filled[stage];
        shared_.free[stage].wait(~(count_ / Memory::kStages) % 2);
        filled.arrive_expecting(128 * p_.loaded_rows + sizeof(shared_.weight[0]));
        load_step(p_.x, filled, &shared_.x[stage], step, corner.row, corner.group, kEvictNormal);
        load_step(p_.weight, filled, &shared_.weight[stage], step, first, 0, p_.weight_hint);
      }
    });
  }

  __device__ void scale() {
    for_each_tile([&](Corner corner) {
      const auto of_x = [&](int i, int word) {
        const int row = corner.row + 32 * i + lane_id();
        return row < p_.rows ? p_.x_scales.at(row, corner.group)[word * p_.x_scales.stride] : 0;
      };
      const auto of_weight = [&](int i, int word) {
        const int column = corner.column + 32 * i + lane_id();
        const bool exists = 32 * i < Tile::kColumns && column < p_.columns;
        return exists ? p_.weight_scales.at(corner.group * p_.columns + column)[word * p_.weight_scales.stride] : 0;
      };
      for (int word = 0; 4 * word < p_.steps; ++word, ++count_) {
        uint32_t words[kSlotColumns] = {};
#pragma unroll
        for (int i = 0; i < 12; ++i) words[i] = i < 4 ? of_x(i, word) : of_weight(i - 4, word);
        const uint32_t slot = count_ % Memory::kSlots;
        tcgen05::wait(shared_.scales_used[slot], ~(count_ / Memory::kSlots) % 2);
        __syncwarp();
        tcgen05::store(base_ + tcgen05::own_lanes() + kFirstSlot + kSlotColumns * slot, words);
        tcgen05::land_stores();
        tcgen05::report<kCtas>(shared_.scales_ready[slot]);
      }
    });
  }

  __device__ void multiply() {
    uint32_t words = 0, turn = 0;
    for_each_tile([&](Corner) {
      if (rank() == 0) tcgen05::wait(shared_.sums_read, ~turn++ % 2);
      for (int step = 0; step < p_.steps; ++step, ++count_) {
        const uint32_t stage = count_ % Memory::kStages, lap = count_ / Memory::kStages % 2;
        shared_.filled[stage].wait(lap);
        if (rank() > 0) {
          shared_.peer_filled[stage].arrive_in(0);
          continue;
        }
        if (kCtas > 1) shared_.peer_filled[stage].wait(lap);
        const uint32_t slot = words % Memory::kSlots, scales = base_ + kFirstSlot + kSlotColumns * slot;
        tcgen05::wait(shared_.scales_ready[slot], words / Memory::kSlots % 2);
        const uint64_t x = tcgen05::descriptor(&shared_.x[stage]), weight = tcgen05::descriptor(&shared_.weight[stage]);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          tcgen05::mma_scaled<Tile::kColumns, kCtas>(base_, wgmma::advance(x, 32 * i), wgmma::advance(weight, 32 * i),
                                                     scales, scales + 4, step % 4, step > 0 || i > 0);
        }
        tcgen05::commit<kCtas>(shared_.free[stage]);
        if (step % 4 == 3 || step + 1 == p_.steps) tcgen05::commit<kCtas>(shared_.scales_used[slot]), ++words;
      }
      if (rank() == 0) tcgen05::commit<kCtas>(shared_.sums_ready);
    });
  }

  // A warp has 32 rows, and half of the columns.
  __device__ void output() {
    const uint32_t warp = uniform(threadIdx.x / 32), first = warp / 4 * Tile::kColumns / 2;
    for_each_tile([&](Corner corner) {
      float sums[2][Tile::kColumns / 4];
      tcgen05::wait(shared_.sums_ready, count_++ % 2);
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 2; ++i)
        tcgen05::load_fragment(base_ + tcgen05::own_lanes() + (16 * i << 16) + first, sums[i]);
      tcgen05::report<kCtas>(shared_.sums_read);

#pragma unroll
      for (int part = 0; part < 4; ++part) {
        const int row = corner.row + warp % 4 * 32 + 8 * part + lane_id() / 4, column = corner.column + first;
        for_each_run<Bf16>(
            sums[part / 2], part % 2, [](float2 x, int) { return x; },
            [&](int offset, uint4 words) {
              if (row < p_.rows && column < p_.columns)
                *reinterpret_cast<uint4*>(p_.out.at(row, corner.group) + column + offset) = words;
            });
      }
      if (!p_.readiness.flags || corner.row >= p_.rows) return;
      tcgen05::sync(kOutputBarrier, 256);
      if (threadIdx.x == 0) announce(p_, corner.row, min(corner.row + 128, p_.rows));
      __syncwarp();
    });
  }

 private:
  __device__ static uint32_t rank() { return blockIdx.x % kCtas; }

  // With the first of this CTA's rows.
  __device__ void for_each_tile(auto visit) const {
    for (int tile = blockIdx.x / kCtas; tile < p_.tiles; tile += gridDim.x / kCtas) {
      Corner corner = p_.corner<Tile>(tile);
      corner.row += 128 * rank();
      visit(corner);
    }
  }

  const Gemm& p_;
  Memory& shared_;
  uint32_t base_, count_ = 0;  // of the role's steps, words or tiles
};

// Calls `start(shared)` in every thread, and then computes the GEMM.
template <int kCtas>
__device__ void run_scaled(const Gemm& p, auto start) {
  using Memory = GemmMemory<ScaledTile<kCtas>>;
  static_assert(sizeof(Memory) <= 227 * 1024, "a block has 227 KiB of shared memory");
  constexpr uint32_t kColumns = 512, kLoadWarp = 12, kMmaWarp = 13;
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Memory*>(memory);
  const uint32_t warp = uniform(threadIdx.x / 32);

  // Initialise the barriers, and allocate tensor memory. Both CTAs of a pair must be running for that.
  shared.init();
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  if (kCtas > 1) cute::cluster_sync();
  if (warp == kMmaWarp) tcgen05::allocate<kColumns, kCtas>(shared.tensor_memory);
  tcgen05::sync_cluster<kCtas>();
  start(shared);

  ScaledGemm<kCtas> gemm(p, shared);
  if (warp < 8) {
    cutlass::arch::warpgroup_reg_alloc<184>();
    gemm.output();
  } else {
    cutlass::arch::warpgroup_reg_dealloc<72>();
    if (warp < kLoadWarp) gemm.scale();
    if (warp == kLoadWarp && cute::elect_one_sync()) gemm.load();
    if (warp == kMmaWarp && cute::elect_one_sync()) gemm.multiply();
  }

  __syncwarp();
  tcgen05::sync_cluster<kCtas>();
  if (warp == kMmaWarp) tcgen05::free<kColumns, kCtas>(shared.tensor_memory);
}

}  // namespace attn::v4
