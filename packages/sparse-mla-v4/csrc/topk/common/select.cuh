// A CTA's radix selection among keys of 32 or 64 bits, and its sort of the chosen positions.
// All threads call each function together.
#pragma once

#include "common/arguments.cuh"

namespace attn::v4 {

inline constexpr uint32_t kBins = 256;

struct SelectMemory {
  alignas(16) uint32_t counts[kBins], starts[kBins];
  uint3 found;       // a bin, the count before it, and its own
  uint2 ranges[16];  // of the upper words of each warp's keys
};

// A warp's view of a histogram. Each lane has eight bins, with the count of all before them.
struct Bins {
  alignas(16) uint32_t counts[kBins / 32];
  uint32_t before;

  __device__ explicit Bins(const uint32_t* histogram) {
    uint32_t sum = 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      reinterpret_cast<uint4*>(counts)[i] = reinterpret_cast<const uint4*>(histogram)[2 * lane_id() + i];
    }
#pragma unroll
    for (uint32_t count : counts) sum += count;
    before = inclusive_sum(sum) - sum;
  }

  // The bin in which the running count reaches `rank`, as `SelectMemory` describes it.
  __device__ void find(uint32_t rank, uint3& found) const {
    uint32_t bin = kBins / 32 * lane_id(), below = before, total = before, count = counts[0];
#pragma unroll
    for (int i = 1; i < kBins / 32; ++i) {
      total += counts[i - 1];
      if (total < rank) ++bin, below = total, count = counts[i];
    }
    if (rank - 1 - below < count) found = {bin, below, count};
  }
};

// All keys above `high` are chosen, and `wanted` of the `count` from there down to `low`.
template <class Key>
struct Cut {
  Key low, high;
  uint32_t wanted, count;
};

// Narrows down where the highest `rank` of the keys that `for_each` visits end, until few, or only equal ones, are in doubt.
// Each pass spreads those over the bins, from the top. The keys' upper words order as floats do, where a range across
// zero is mostly empty. So the first pass resolves only four octaves, and its last bin takes the rest.
template <class Key, int kThreads, class ForEach>
__device__ Cut<Key> select(SelectMemory& shared, ForEach for_each, uint32_t rank, uint32_t most_in_doubt) {
  constexpr int kLowBits = 8 * sizeof(Key) - 32;
  const auto shift_for = [](Key span) { return max(kLowBits ? 56 - __clzll(span) : 24 - __clz(span), 0); };
  const auto of_warp = [](uint2 range) {
    return uint2{__reduce_min_sync(kWholeWarp, range.x), __reduce_max_sync(kWholeWarp, range.y)};
  };
  uint2 range{UINT32_MAX, 0};
  for_each(
      [&](Key key) { range = {min(range.x, uint32_t(key >> kLowBits)), max(range.y, uint32_t(key >> kLowBits))}; });
  shared.ranges[threadIdx.x / 32] = of_warp(range);
  if (threadIdx.x < kBins) shared.counts[threadIdx.x] = 0;
  __syncthreads();
  range = of_warp(shared.ranges[lane_id() % (kThreads / 32)]);

  Key high = (Key{range.y} + 1 << kLowBits) - 1, span = high - (Key{range.x} << kLowBits);
#pragma unroll 1
  for (int shift = min(shift_for(span), kLowBits + 25 - 8);; shift = shift_for(span)) {
    for_each([&](Key key) {
      if (high - key <= span) atomicAdd(shared.counts + min(uint32_t(high - key >> shift), kBins - 1), 1);
    });
    __syncthreads();
    if (threadIdx.x < 32) {
      const Bins bins(shared.counts);
      reinterpret_cast<uint4*>(shared.counts)[2 * threadIdx.x] =
          reinterpret_cast<uint4*>(shared.counts)[2 * threadIdx.x + 1] = {};
      bins.find(rank, shared.found);
    }
    __syncthreads();
    const auto [bin, above, count] = shared.found;
    high -= Key{bin} << shift, span -= Key{bin} << shift, rank -= above;
    if (bin < kBins - 1) span = min(span, (Key{1} << shift) - 1);
    if (count <= most_in_doubt || span == 0) return {high - span, high, rank, count};
  }
}

// Calls `store(place, position)` in rising order, by a bucket sort. The positions are left-aligned in their words.
// `scratch` has room for twice their count.
template <int kThreads, class Store>
__device__ void sort(SelectMemory& shared, const uint32_t* positions, uint32_t count, uint32_t* scratch, Store store) {
  const auto for_each = [&](auto visit) {
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < count; i += kThreads) visit(i);
  };
  uint32_t *sizes = shared.counts, *starts = shared.starts, *grouped = scratch + count;
  if (threadIdx.x < kBins) sizes[threadIdx.x] = 0;
  __syncthreads();
  for_each([&](uint32_t i) { scratch[i] = atomicAdd(sizes + (positions[i] >> 24), 1); });
  __syncthreads();
  if (threadIdx.x < 32) {
    Bins bins(sizes);
#pragma unroll
    for (int i = 0; i < kBins / 32; bins.before += bins.counts[i++]) starts[kBins / 32 * lane_id() + i] = bins.before;
  }
  __syncthreads();
  for_each([&](uint32_t i) { grouped[starts[positions[i] >> 24] + scratch[i]] = positions[i]; });
  __syncthreads();
  for_each([&](uint32_t i) {
    const uint32_t position = grouped[i], first = starts[position >> 24], end = first + sizes[position >> 24];
    uint32_t place = first;
#pragma unroll 1
    for (uint32_t other = first; other < end; ++other) place += grouped[other] < position;
    store(place, position);
  });
}

}  // namespace attn::v4
