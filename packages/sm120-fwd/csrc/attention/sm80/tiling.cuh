// The tile shapes, in the order of TILINGS in _backends/mma/tiling.py.
#pragma once

#include <tuple>

#include "attn/sm80/mma.cuh"
#include "params.cuh"

namespace attn::fwd {

// A warp has kRowTiles times 16 rows, and keeps kHeld times 16 channels of their queries in registers.
template <int kDim_, int kWarps_, int kRowTiles_, int kKeys_, int kHeld_, int kResident_ = 1>
struct Shape {
  static constexpr int kDim = kDim_, kWarps = kWarps_, kRowTiles = kRowTiles_, kKeys = kKeys_, kHeld = kHeld_;
  static constexpr int kResident = kResident_, kThreads = 32 * kWarps, kWarpRows = 16 * kRowTiles;
  static constexpr int kRows = kWarps * kWarpRows, kWords = kKeys / 32;
  static_assert(kKeys % 32 == 0, "a row's mask is whole words");
  static_assert(kWarpRows <= 32, "a lane finds each of the warp's rows");
  static_assert(16 * kHeld <= kDim && kThreads % (kDim / 8) == 0, "a copy takes whole rows");
};

using Tilings = std::tuple<Shape<64, 4, 2, 128, 0>, Shape<64, 4, 1, 64, 4, 3>, Shape<128, 4, 2, 64, 0>,
                           Shape<128, 4, 2, 32, 0>, Shape<128, 4, 1, 64, 8>, Shape<256, 4, 1, 32, 0>>;

}  // namespace attn::fwd
