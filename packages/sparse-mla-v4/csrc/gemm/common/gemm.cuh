// The FP8 and bf16 GEMMs. A persistent CTA takes tiles in a fixed order. Each architecture has its own `Mainloop`.
// A kernel is written once, as a function of the role.
//
//   Warps      Role      Work
//   all but 4  consumer  multiplies a step, and adds it to the fp32 total with its scales
//   next 2     scale     decodes each step's scales, so that a consumer thread needs one factor for a row
//   next       load      one thread issues TMA
//   last       store     writes a staged tile, and raises the ready flags; prefetches the weight of a small one
//
//   Barrier    Signalled by                   Meaning
//   filled[s]  load and its bytes, and scale  stage s holds a step
//   free[s]    consumer                       it has been read
//   staged     consumer                       a tile's results are in shared memory
//   drained    store                          and have left it
//   started    the first thread               x is there, so the weight needs no more prefetching
//
// Every tile shape adds the steps in the same order, so a row's bits do not depend on the other rows.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <cuda/atomic>
#include <cuda/ptx>
#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "attn/common/accumulator_rows.cuh"
#if __CUDA_ARCH_LIST__ >= 1000
#include "gemm/sm100/mainloop.cuh"
#else
#include "gemm/sm90/mainloop.cuh"
#endif

namespace attn::v4 {

inline constexpr int kScaleThreads = 64;

__device__ inline void load_step(const CUtensorMap& map, Barrier& barrier, void* box, int step, int row, int group,
                                 uint64_t hint) {
  cute::SM90_TMA_LOAD_3D::copy(&map, barrier.handle(), hint, box, 64 * step, row, group);
}

// A flag's counter adds up its rows, once for each tile.
__device__ inline void announce(const Gemm& p, int first, int last) {
  const auto& [flags, counters, rows_per_flag] = p.readiness;
  const uint32_t across = p.tiles / p.row_tiles;
  for (int flag = rows_per_flag.div(first); flag <= rows_per_flag.div(last - 1); ++flag) {
    const int begin = flag * rows_per_flag.divisor, end = begin + min(rows_per_flag.divisor, p.rows - begin);
    const uint32_t mine = min(end, last) - max(begin, first);
    cuda::atomic_ref<uint32_t, cuda::thread_scope_device> counter(counters[flag]);
    if (counter.fetch_add(mine, cuda::memory_order_acq_rel) + mine == (end - begin) * across) {
      cuda::atomic_ref<int, cuda::thread_scope_device>(flags[flag]).store(1, cuda::memory_order_release);
    }
  }
}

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
          shared.filled[stage].arrive_expecting(128 * (p.loaded_rows + Tile::kColumns));
          load_step(p.x, shared.filled[stage], &shared.x[stage], step, corner.row, corner.group, kEvictNormal);
          load_step(p.weight, shared.filled[stage], &shared.weight[stage], step,
                    corner.group * p.columns + corner.column, 0, p.weight_hint);
        }
        __syncwarp();
      }
    }
  }
};

// A word has a row's scales of four steps. Of the scales by block, each lane takes one of those steps.
// Every instruction here delays a consumer warp's promotion, so all that can be is worked out once for a tile.
template <class Memory>
struct ScaleRole : Role<Memory> {
  using Role<Memory>::Role;

  template <class Tile, Scaling kScaling>
  __device__ void run(const Gemm& p, CtaRange ctas) {
    constexpr bool kIsScaled = kScaling != Scaling::kNone, kByRow = kScaling == Scaling::kByRow;
    constexpr int kRows = Tile::kRows / kScaleThreads, kWeights = kByRow ? Tile::kColumns / kScaleThreads : 1;
    constexpr int kAhead = Tile::kIsSmall ? 4 : 1;  // words, since a small tile's steps are short
    Memory& shared = this->shared_;
    const int thread = threadIdx.x % kScaleThreads;
    for (int tile = blockIdx.x - ctas.first; tile < p.tiles; tile += ctas.blocks) {
      const Corner corner = p.corner<Tile>(tile);
      const int first = corner.group * p.columns + corner.column, row = corner.row + thread;
      const uint32_t *of_x = p.x_scales.at(row, corner.group),
                     *of_weight = kByRow ? p.weight_scales.at(first + thread)
                                         : p.weight_scales.at(first / 128) + thread % 4 * p.weight_scales.stride;
      struct Words {
        uint32_t x[kRows], weight[kWeights];
      } ahead[kAhead];
      const auto load = [&](Words& words, int step) {
        if (step >= kIsScaled * p.steps) return;
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          if (row + i * kScaleThreads < p.rows) words.x[i] = of_x[i * kScaleThreads * p.x_scales.row_stride];
        }
#pragma unroll
        for (int i = 0; i < kWeights; ++i) {
          if (kByRow || step + thread % 4 < p.steps)
            words.weight[i] = of_weight[i * kScaleThreads * p.weight_scales.row_stride];
        }
        of_x += p.x_scales.stride, of_weight += (kByRow ? 1 : 4) * p.weight_scales.stride;
      };
#pragma unroll
      for (int i = 0; i < kAhead; ++i) load(ahead[i] = {}, 4 * i);

#pragma unroll 1
      for (int done = 0; done < p.steps; done += 4 * kAhead) {
#pragma unroll
        for (int word = 0; word < kAhead; ++word) {
          const Words words = ahead[word];
          load(ahead[word], done + 4 * (word + kAhead));
#pragma unroll
          for (int step = 0; step < 4 && done + 4 * word + step < p.steps; ++step, this->advance()) {
            const uint32_t stage = this->stage_;
            const float of_block = kByRow ? 1 : __uint_as_float(__shfl_sync(kWholeWarp, words.weight[0], step));
            float scales[kRows];
#pragma unroll
            for (int i = 0; i < kRows; ++i) scales[i] = scale_of(__byte_perm(words.x[i], 0, 0x4440 + step)) * of_block;
            shared.free[stage].wait(this->lap_ ^ 1);
#pragma unroll
            for (int i = 0; kIsScaled && i < kRows; ++i)
              shared.row_scales[stage][i * kScaleThreads + thread] = scales[i];
#pragma unroll
            for (int i = 0; kByRow && i < kWeights; ++i) {
              shared.column_scales[stage][i * kScaleThreads + thread] = scale_of(words.weight[i] >> 8 * step & 255);
            }
            shared.filled[stage].arrive();
          }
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
      Bf16* out = p.out.at(row, corner.group) + corner.column;
      if constexpr (kScaling != Scaling::kNone && Tile::kColumns >= 32) {
        for_each_run<Bf16>(
            total[part / 2], part % 2, [](float2 x, int) { return x; },
            [&](int column, uint4 words) {
              if (row < p.rows) *reinterpret_cast<uint4*>(out + column) = words;
            });
      } else {
#pragma unroll
        for (int i = part % 2 * 2; i < kCount; i += 4) {
          const int column = wgmma::column_of(i) + lane_id() % 4 * 2;
          const float2 pair{total[part / 2][i], total[part / 2][i + 1]};
          if (row >= p.rows || corner.column + wgmma::column_of(i) >= p.columns) continue;
          if (p.out.data) *reinterpret_cast<uint32_t*>(out + column) = pack<Bf16>(pair.x, pair.y);
          if (kScaling == Scaling::kNone)
            *reinterpret_cast<float2*>(p.unrounded.at(row) + corner.column + column) = pair;
        }
      }
    }
  }

  uint32_t tiles_ = 0;
};

template <class Memory>
struct StoreRole : Role<Memory> {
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
        if (p.readiness.flags) {
          cuda::ptx::fence_proxy_async(cuda::ptx::space_global);
          announce(p, corner.row, min(corner.row + Tile::kRows, p.rows));
        }
      }
      __syncwarp();
    }
  }
};

// Calls `start(shared)` in every thread, and then `work(role)`.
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
  if (threadIdx.x == 0) shared.staged.init(Tile::kConsumerThreads), shared.drained.init(1), shared.started.init(1);
  Mainloop<Memory>::prepare(shared);
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  __syncthreads();
  start(shared);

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
