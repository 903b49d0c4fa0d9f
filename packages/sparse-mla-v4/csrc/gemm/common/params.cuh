// What the host says about a GEMM, out[t, g, n] = sum over k of x[t, g, k] weight[g N + n, k], and how it is cut.
#pragma once

#include "common/arguments.cuh"
#include "attn/sm90/tensor_map.cuh"

namespace attn::v4 {

// x has a UE8M0 scale for each row and step, and so has the weight by row. By block it has an fp32 one for 128 rows.
// Without scales both are bf16.
enum class Scaling { kByBlock, kByRow, kNone };

// Each of kGroups warpgroups computes kWaves times 64 rows.
// Staged results leave through shared memory and TMA, while the next tile begins. That takes the room of one stage.
template <int kGroups_, int kWaves_, int kColumns_, bool kIsStaged_ = false>
struct Tile {
  static constexpr int kGroups = kGroups_, kWaves = kWaves_, kColumns = kColumns_;
  static constexpr int kRows = 64 * kGroups * kWaves, kConsumerThreads = 128 * kGroups,
                       kThreads = kConsumerThreads + 128;
  static constexpr bool kIsStaged = kIsStaged_, kIsSmall = kGroups == 1;
  static constexpr int kCtas = 1;  // that share it
  static_assert(kColumns % 8 == 0 && (!kIsStaged || kColumns == 128), "a staged tile is two panels wide");
};

using LargeTile = Tile<2, 2, 128, true>;
template <int kColumns>
using SmallTile = Tile<1, 1, kColumns>;

// The CTAs that compute a GEMM.
struct CtaRange {
  int first = 0, blocks = gridDim.x;
};

struct Corner {
  int row, group, column;
};

// flags[i] is raised once rows i R to (i + 1) R are stored. The counters start at 0.
struct Readiness {
  int* flags;
  uint32_t* counters;
  cutlass::FastDivmod rows_per_flag;
};

struct Operand {
  Tensor values;
  OptionalTensor scales;
};

struct Gemm {
  CUtensorMap x, weight, out_map;
  Array<const uint32_t> x_scales, weight_scales;
  Array<Bf16> out;
  Array<float> unrounded;  // a GEMM without scales stores its results here, and `out` is optional
  Readiness readiness;
  uint64_t weight_hint;        // for L2, where a weight that is read once should push nothing else out
  int rows, columns, steps;    // a step takes 128 bytes of each row
  int loaded_rows;             // of x, in a step. With fewer than a tile has, the rest of a stage stays as it is
  int tiles, row_tiles, band;  // tiles run down a band of so many row tiles, and then across
  cutlass::FastDivmod group_tiles, band_tiles;

  // x and out have a middle axis of groups, or none.
  template <class Tile>
  static Gemm of(const Operand& x, const Operand& weight, const Tensor& out, int band = 8) {
    const auto map = [](const Tensor& tensor, uint32_t box) {
      const auto bytes = [&](int64_t elements) { return elements * tensor.dtype().bits / 8; };
      const bool is_grouped = tensor.ndim() == 3;
      return tensor_map_16bit(data<void>(tensor),
                              {{bytes(tensor.size(tensor.ndim() - 1)) / 2, 1, 64},
                               {tensor.size(0), bytes(tensor.stride(0)) / 2, box},
                               {is_grouped ? tensor.size(1) : 1, bytes(tensor.stride(1)) / 2, 1}},
                              CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
    };
    const int rows = out.size(0), groups = out.ndim() == 3 ? out.size(1) : 1, columns = out.size(out.ndim() - 1);
    const int row_tiles = divide_up(rows, Tile::kRows), across = divide_up(columns, Tile::kColumns);
    const int loaded_rows = Tile::kIsSmall ? std::min(rows, Tile::kRows) : Tile::kRows / Tile::kCtas;
    return {.x = map(x.values, loaded_rows),
            .weight = map(weight.values, Tile::kColumns / Tile::kCtas),
            .out_map = Tile::kIsStaged ? map(out, Tile::kRows) : CUtensorMap{},
            .x_scales = Array<const uint32_t>::of(x.scales),
            .weight_scales = Array<const uint32_t>::of(weight.scales),
            .out = Array<Bf16>::of(out),
            .weight_hint = row_tiles == 1 ? kEvictFirst : kEvictNormal,
            .rows = rows,
            .columns = columns,
            .steps = divide_up(weight.values.size(1) * weight.values.dtype().bits / 8, 128),
            .loaded_rows = loaded_rows,
            .tiles = groups * row_tiles * across,
            .row_tiles = row_tiles,
            .band = band,
            .group_tiles = row_tiles * across,
            .band_tiles = band * across};
  }

  template <class Tile>
  __device__ Corner corner(int tile) const {
    int group, of_group, number, of_band;
    group_tiles(group, of_group, tile);
    band_tiles(number, of_band, of_group);
    const uint32_t height = min(band, row_tiles - number * band), across = of_band / height;
    return {int(number * band + of_band - across * height) * Tile::kRows, group, int(across) * Tile::kColumns};
  }
};

}  // namespace attn::v4
