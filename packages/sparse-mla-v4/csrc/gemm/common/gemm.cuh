// The FP8 and bf16 GEMMs. A persistent CTA takes tiles in a fixed order. Each architecture has its own `Mainloop`.
// A kernel is written once, as a function of the role, and may chain several GEMMs through the same ring.
//
//   Warps      Role      Work
//   all but 4  consumer  multiplies a step, and adds it to the fp32 total with its scales
//   next 2     scale     decodes each step's scales, so that a consumer thread needs one factor for a row
//   next       load      one thread issues TMA
//   last       store     writes a staged tile, and raises the ready flags
//
//   Barrier    Signalled by                   Meaning
//   filled[s]  load and its bytes, and scale  stage s holds a step
//   free[s]    consumer                       it has been read
//   staged     consumer                       a tile's results are in shared memory
//   drained    store                          and have left it
//
// Every tile shape adds the steps in the same order, so a row's bits do not depend on the other rows.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <cuda/atomic>
#include <cuda/ptx>
#include <deep_gemm/common/math.cuh>
#include <deep_gemm/common/tma_copy.cuh>

#include "attn/common/accumulator_rows.cuh"
#if __CUDA_ARCH_LIST__ >= 1000
#include "gemm/sm100/mainloop.cuh"
#else
#include "gemm/sm90/mainloop.cuh"
#endif

namespace attn::v4 {

inline constexpr int kScaleThreads = 64;

template <class Memory>
struct ProducerRole : Role<Memory> {
  using Role<Memory>::Role;

  template <class Tile, Scaling>
  __device__ void run(const Gemm& p, CtaRange ctas) {
    Memory& shared = this->shared_;
    for (int tile = blockIdx.x - ctas.first; tile < p.tiles; tile += ctas.blocks) {
      const Corner corner = p.corner<Tile>(tile);
      for (int step = 0; step < p.steps; ++step, this->advance()) {
        const uint32_t stage = this->stage_;
        shared.free[stage].wait(this->lap_ ^ 1);
        if (cute::elect_one_sync()) {
          shared.filled[stage].arrive_expecting(128 * (Tile::kRows + Tile::kColumns));
          copy(p.x, shared.filled[stage], &shared.x[stage], step, corner.row, corner.group);
          copy(p.weight, shared.filled[stage], &shared.template weight_of<Tile>(stage), step,
               corner.group * p.columns + corner.column, 0);
        }
        __syncwarp();
      }
    }
    // The next GEMM's stages lie across this one's.
    if (sizeof(Panel<Tile::kColumns>) > sizeof(shared.weight[0])) {
      for (uint32_t stage = 0; stage < Memory::kStages; ++stage)
        shared.free[stage].wait(this->lap_ ^ (stage >= this->stage_));
    }
  }

 private:
  __device__ static void copy(const CUtensorMap& map, Barrier& barrier, void* box, int step, int row, int group) {
    deep_gemm::tma::copy<64, 0, 128, uint16_t, true>(
        &map, reinterpret_cast<cutlass::arch::ClusterTransactionBarrier*>(barrier.handle()),
        static_cast<uint16_t*>(box), 64 * step, row, 1, group);
  }
};

// A scale thread's part of the scales of four steps.
template <class Tile, Scaling kScaling>
struct ScaleWords {
  static constexpr bool kByRow = kScaling == Scaling::kByRow;
  static constexpr int kRows = Tile::kRows / kScaleThreads, kWeights = kByRow ? Tile::kColumns / kScaleThreads : 4;

  uint32_t of_x[kRows], of_weight[kWeights];

  __device__ static int mine(int i) { return i * kScaleThreads + threadIdx.x % kScaleThreads; }

  __device__ void load(const Gemm& p, Corner corner, int word) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      of_x[i] = p.x_scales.at(min(corner.row + mine(i), p.rows - 1), corner.group)[word * p.x_scales.stride];
    }
    const auto& scales = p.weight_scales;
    const int first = corner.group * p.columns + corner.column;
#pragma unroll
    for (int i = 0; i < kWeights; ++i) {
      of_weight[i] = kByRow ? scales.at(first + mine(i))[word * scales.stride]
                            : scales.at(first / 128)[min(4 * word + i, p.steps - 1) * scales.stride];
    }
  }

  __device__ void decode(int step, float* row_scales, float* column_scales) const {
    const float of_block = kByRow ? 1 : __uint_as_float(of_weight[step % kWeights]);
#pragma unroll
    for (int i = 0; i < kRows; ++i) row_scales[mine(i)] = scale_of(of_x[i] >> 8 * step & 255) * of_block;
#pragma unroll
    for (int i = 0; kByRow && i < kWeights; ++i) column_scales[mine(i)] = scale_of(of_weight[i] >> 8 * step & 255);
  }
};

template <class Memory>
struct ScaleRole : Role<Memory> {
  using Role<Memory>::Role;

  template <class Tile, Scaling kScaling>
  __device__ void run(const Gemm& p, CtaRange ctas) {
    // A small tile's steps are so short that the loads of several words must be under way at once.
    constexpr int kAtOnce = Tile::kGroups == 1 ? 4 : 1;
    constexpr bool kIsScaled = kScaling != Scaling::kNone;
    for (int tile = blockIdx.x - ctas.first; tile < p.tiles; tile += ctas.blocks) {
      const Corner corner = p.corner<Tile>(tile);
#pragma unroll 1
      for (int first = 0; first < p.steps; first += 4 * kAtOnce) {
        ScaleWords<Tile, kScaling> words[kAtOnce];
#pragma unroll
        for (int i = 0; kIsScaled && i < kAtOnce; ++i) words[i].load(p, corner, min(first / 4 + i, (p.steps - 1) / 4));
#pragma unroll
        for (int i = 0; i < 4 * kAtOnce && first + i < p.steps; ++i, this->advance()) {
          const uint32_t stage = this->stage_;
          this->shared_.free[stage].wait(this->lap_ ^ 1);
          if (kIsScaled)
            words[i / 4].decode(i % 4, this->shared_.row_scales[stage], this->shared_.column_scales[stage]);
          this->shared_.filled[stage].arrive();
        }
      }
    }
  }
};

template <class Memory>
struct ConsumerRole : Mainloop<Memory> {
  static constexpr bool kIsConsumer = true;

  using Mainloop<Memory>::Mainloop;

  template <class Tile, Scaling kScaling>
  __device__ void run(const Gemm& p, CtaRange ctas) {
    for (int tile = blockIdx.x - ctas.first; tile < p.tiles; tile += ctas.blocks) {
      // The mainloop sums over K, and the epilogue rounds and stores.
      float total[Tile::kWaves][Tile::kColumns / 2] = {};
      this->template mainloop<Tile, kScaling>(p, total);
      if constexpr (Tile::kIsStaged) {
        static_assert(kScaling != Scaling::kNone);
        epilogue_staged<Tile>(total);
      } else {
        epilogue_direct<Tile, kScaling>(p, p.corner<Tile>(tile), total);
      }
    }
  }

 private:
  template <class Tile, int kCount>
  __device__ void epilogue_staged(const float (&total)[Tile::kWaves][kCount]) {
    this->shared_.drained.wait(tiles_++ % 2 ^ 1);
#pragma unroll
    for (int wave = 0; wave < Tile::kWaves; ++wave) {
      const int row = this->template warp_row<Tile>(wave) + lane_id() % 16;
#pragma unroll
      for (int i = 0; i < kCount / 8; ++i) {
        uint32_t words[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) words[j] = pack<Bf16>(total[wave][8 * i + 2 * j], total[wave][8 * i + 2 * j + 1]);
        this->shared_.out[i / 4].store(row, i % 4 * 2 + lane_id() / 16, words);
      }
    }
    cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
    this->shared_.staged.arrive();
  }

  template <class Tile, Scaling kScaling, int kCount>
  __device__ void epilogue_direct(const Gemm& p, Corner corner, float (&total)[Tile::kWaves][kCount]) {
#pragma unroll
    for (int part = 0; part < 2 * Tile::kWaves; ++part) {
      if (part % 2 == 0) this->template fetch<kScaling>(total[part / 2], part / 2);
      const int row = corner.row + this->template warp_row<Tile>(part / 2) + lane_id() / 4 + part % 2 * 8;
      uint32_t* out = reinterpret_cast<uint32_t*>(p.out.at(row, corner.group) + corner.column) + lane_id() % 4;
#pragma unroll
      for (int i = part % 2 * 2; i < kCount; i += 4) {
        if (row < p.rows && corner.column + wgmma::column_of(i) < p.columns) {
          out[wgmma::column_of(i) / 2] = pack<Bf16>(total[part / 2][i], total[part / 2][i + 1]);
          if constexpr (kScaling == Scaling::kNone) {
            float2* unrounded = reinterpret_cast<float2*>(p.unrounded.at(row) + corner.column) + lane_id() % 4;
            unrounded[wgmma::column_of(i) / 2] = {total[part / 2][i], total[part / 2][i + 1]};
          }
        }
      }
    }
  }

  uint32_t tiles_ = 0;
};

// When `multiply` returns, its results have reached memory.
template <class Memory>
struct StoreRole : Role<Memory> {
  static constexpr bool kIsStore = true;

  using Role<Memory>::Role;

  template <class Tile, Scaling>
  __device__ void run(const Gemm& p, CtaRange ctas) {
    Memory& shared = this->shared_;
    for (int tile = blockIdx.x - ctas.first; Tile::kIsStaged && tile < p.tiles; tile += ctas.blocks, this->lap_ ^= 1) {
      const Corner corner = p.corner<Tile>(tile);
      shared.staged.wait(this->lap_);
      if (lane_id() == 0) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          cute::SM90_TMA_STORE_3D::copy(&p.out_map, &shared.out[i], corner.column + 64 * i, corner.row, corner.group);
        }
        cuda::ptx::cp_async_bulk_commit_group();
        cuda::ptx::cp_async_bulk_wait_group(cuda::ptx::n32_t<0>{});
        shared.drained.arrive();
        if (p.readiness.flags) announce(p, corner.row, min(corner.row + Tile::kRows, p.rows));
      }
      __syncwarp();
    }
  }

 private:
  // A flag's counter adds up its rows, once for each tile.
  __device__ static void announce(const Gemm& p, int first, int last) {
    const auto& [flags, counters, rows_per_flag] = p.readiness;
    const uint32_t across = p.tiles / p.row_tiles;
    cuda::ptx::fence_proxy_async(cuda::ptx::space_global);
    for (int flag = rows_per_flag.div(first); flag <= rows_per_flag.div(last - 1); ++flag) {
      const int begin = flag * rows_per_flag.divisor, end = begin + min(rows_per_flag.divisor, p.rows - begin);
      const uint32_t mine = min(end, last) - max(begin, first);
      cuda::atomic_ref<uint32_t, cuda::thread_scope_device> counter(counters[flag]);
      if (counter.fetch_add(mine, cuda::memory_order_acq_rel) + mine == (end - begin) * across) {
        cuda::atomic_ref<int, cuda::thread_scope_device>(flags[flag]).store(1, cuda::memory_order_release);
      }
    }
  }
};

// Calls `start()` in every thread, and then `work(role)`.
template <class Tile, class Start, class Work>
__device__ void specialize_warps(Start start, Work work) {
  using Memory = GemmMemory<Tile>;
  static_assert(sizeof(Memory) <= 227 * 1024, "a block has 227 KiB of shared memory");
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Memory*>(memory);

  // Initialise the barriers.
  if (const uint32_t i = threadIdx.x; i < Memory::kStages) {
    shared.filled[i].init(1 + kScaleThreads);
    shared.free[i].init(Tile::kConsumerThreads);
  }
  if (threadIdx.x == 0) shared.staged.init(Tile::kConsumerThreads), shared.drained.init(1);
  Mainloop<Memory>::prepare(shared);
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  __syncthreads();
  start();

  // Give each warp its role. The helpers give their registers to the consumers.
  const auto as = [&](auto role) { work(role); };
  const int warp = uniform(int(threadIdx.x / 32)) - Tile::kConsumerThreads / 32;
  if (warp < 0) {
    if (Tile::kGroups > 1) cutlass::arch::warpgroup_reg_alloc<232>();
    as(ConsumerRole<Memory>(shared));
    Mainloop<Memory>::finish(shared, Tile::kConsumerThreads);
  } else {
    if (Tile::kGroups > 1) cutlass::arch::warpgroup_reg_dealloc<40>();
    warp < 2    ? as(ScaleRole<Memory>(shared))
    : warp == 2 ? as(ProducerRole<Memory>(shared))
                : as(StoreRole<Memory>(shared));
  }
}

}  // namespace attn::v4
