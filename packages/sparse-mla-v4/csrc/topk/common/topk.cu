// Exact top-k of each row. A CTA takes a row; or, where rows are few and long, the CTAs of a cluster each take a share.
//
//   1. Every CTA of a row draws the same sample, and from it a threshold that somewhat more than k values reach.
//   2. It reads its share once, and lists those values in shared memory.
//   3. The first CTA collects the others' lists, and selects the best k.
//
// The list may get too few, if the sample misleads, or overflow, if thousands of values tie at the threshold. The first
// CTA then selects from the row itself, which it reads up to ten times.
#include <algorithm>
#include <cute/arch/cluster_sm90.hpp>

#include "attn/sm80/async_copy.cuh"
#include "select.cuh"

namespace attn::v4 {
namespace {

constexpr uint32_t kValues = 32;       // that a thread loads at once
constexpr uint32_t kSamples = 512;     // each is the largest value of some vectors
constexpr uint32_t kMostInDoubt = 64;  // so many are settled by comparing all pairs
constexpr uint32_t kMostKept = 2048;
template <int kThreads>
constexpr bool kIsShareable = __CUDA_ARCH_LIST__ >= 900 && kThreads == 512;  // a row, among a cluster
constexpr int kResidentThreads = __CUDA_ARCH_LIST__ == 900 ? 1024 : 768;     // other GPUs need more than 64 registers
constexpr float kInfinity = cuda::std::numeric_limits<float>::infinity();

// The list's room lies several standard deviations above the size that the sample aims at.
constexpr uint32_t room_for(uint32_t k, int64_t columns) { return std::min<int64_t>(3 * k + 3072, columns); }

// After it comes the list, and then the k chosen positions. An entry of the list is at first a position and the word
// of the row that holds its value, and later a key.
struct Memory {
  SelectMemory select;
  uint64_t in_doubt[kMostInDoubt];
  uint32_t listed, doubted, chosen;

  __device__ uint64_t* list() { return reinterpret_cast<uint64_t*>(this + 1); }
  static constexpr int bytes(uint32_t k, uint32_t room) { return sizeof(Memory) + 8 * room + 4 * k; }
};

template <class T>
struct Params {
  Array<const T> logits;
  const int *starts, *ends;
  BlockTable table;
  Integers sequences;
  Array<int> out;
  int columns, k, room, log2_ctas;
  bool is_ordered;
};

// The bits order as the values do. The addition turns -0 into 0, and any NaN into the highest.
__device__ uint32_t order_of(float value) {
  const int bits = __float_as_int(__fadd_rn(value, 0.0f));
  return bits ^ (bits >> 31 | 0x80000000u);
}

// Its inverse. Bits below those of -inf give NaN.
__device__ float value_of(int order) { return __int_as_float(order ^ (~order >> 31 | 0x80000000u)); }

// A row is a few values at its head, then whole vectors of 16 bytes, and then a few at its tail.
template <class T>
struct Row {
  static constexpr uint32_t kWidth = 16 / sizeof(T);

  const T* data;
  uint32_t length, head, vectors;

  __device__ Row(const T* first, uint32_t count) : data(first), length(count) {
    head = min(uint32_t(-reinterpret_cast<uintptr_t>(first) % 16 / sizeof(T)), length);
    vectors = (length - head) / kWidth;
  }

  __device__ uint32_t edges() const { return length - vectors * kWidth; }
  __device__ uint32_t edge(uint32_t number) const { return number < head ? number : number + vectors * kWidth; }
  __device__ const uint4* vector(uint32_t number) const { return reinterpret_cast<const uint4*>(data + head) + number; }

  __device__ static float value(const uint4& vector, int i) {
    if constexpr (kWidth == 4) return __uint_as_float((&vector.x)[i]);
    const float2 pair = unpack<Bf16>((&vector.x)[i / 2]);
    return i % 2 ? pair.y : pair.x;
  }

  __device__ static float largest(const uint4& vector) {
    float top = value(vector, 0);
#pragma unroll
    for (int i = 1; i < kWidth; ++i) top = fmaxf(top, value(vector, i));
    return top;
  }

  // A tie goes to the lower position. That is left-aligned, so that the bins which part equal values are all in use.
  __device__ uint64_t key(uint32_t position, float value) const {
    return uint64_t{order_of(value)} << 32 | ~(position << __clz(length - 1));
  }
  __device__ uint64_t key(uint32_t position) const { return key(position, float(data[position])); }
  __device__ uint64_t key_of_entry(uint64_t entry) const {
    const uint32_t position = entry, word = entry >> 32;
    return key(position, value({word}, kWidth > 4 && (position - head) % 2));
  }
  __device__ uint32_t position(uint32_t aligned) const { return aligned >> __clz(length - 1); }
};

// By a whole warp: adds each lane's count to a total in shared memory, and returns where the lane's places end.
__device__ uint32_t claim(uint32_t& total, uint32_t count) {
  const uint32_t through = inclusive_sum(count), before = lane_id() == 31 && through ? atomicAdd(&total, through) : 0;
  return __shfl_sync(kWholeWarp, before, 31) + through;
}

// Steps 1 and 2, for the vectors from `begin` to `end`.
template <class T, int kThreads>
class Filter {
  static constexpr uint32_t kWidth = Row<T>::kWidth, kLoads = kValues / kWidth, kRound = kLoads * kThreads;

 public:
  __device__ Filter(const Row<T>& row, uint32_t begin, uint32_t end) : row_(row), next_(begin), end_(end) {}

  // Were the values independent, the threshold's rank among the samples would leave four standard deviations to spare.
  // Where high values come in runs, fewer vectors hold them, and so it leaves more.
  __device__ float guess(SelectMemory& shared, uint32_t k) {
    // Two lanes take turns along a run of vectors, which is longer in a long row. The smaller CTA gets no such rows.
    const uint32_t vectors = kThreads < kSamples || row_.length < 1 << 16 ? 1 : (row_.length >> 18) + 2;
    float samples[kSamples / kThreads];
    uint4 drawn[kSamples / kThreads][2];
#pragma unroll
    for (int i = 0; i < kSamples / kThreads; ++i) {
      const uint32_t run = 4 * __umulhi(row_.vectors / 4, (i * kThreads + threadIdx.x) / 2 << 24);
      const uint4* source = row_.vector(run + threadIdx.x % 2);
      drawn[i][0] = __ldg(source), drawn[i][1] = vectors > 1 ? __ldg(source + 2) : drawn[i][0];
      samples[i] = -kInfinity;
#pragma unroll 1
      for (uint32_t j = 2; j < vectors; ++j) samples[i] = fmaxf(samples[i], Row<T>::largest(__ldg(source + 2 * j)));
    }
    load();
#pragma unroll
    for (int i = 0; i < kSamples / kThreads; ++i) {
      samples[i] = fmaxf(samples[i], fmaxf(Row<T>::largest(drawn[i][0]), Row<T>::largest(drawn[i][1])));
    }

    const float misses = __powf(1 - __fdividef(k, row_.length), vectors * kWidth);
    const float expected = fmaxf(kSamples * (1 - misses), 0.25f);
    const uint32_t rank = expected + 4 * expected * rsqrtf(expected) + 4;
    if (rank > kSamples) return -kInfinity;
    const auto for_each = [&](auto visit) {
#pragma unroll
      for (float sample : samples) visit(order_of(sample));
    };
    return value_of(select<uint32_t, kThreads>(shared, for_each, rank, rank / 8 + 3).low);
  }

  // Follows `guess`. The warps do not wait for each other.
  __device__ void run(float threshold, Memory& shared, uint32_t room) {
    for (;; load()) {
      // Gather the signs of the differences, which are clear where a value reaches the threshold or either is NaN.
      uint32_t mask = 0;
#pragma unroll
      for (int i = kValues - 1; i >= 0; --i) {
        const float difference = __fadd_rn(Row<T>::value(loaded_[i / kWidth], i % kWidth), __fsub_rn(0, threshold));
        mask = __funnelshift_l(__float_as_uint(difference), mask, 1);
      }
      const uint32_t loads = (min(end_ - next_, kRound) + kThreads - 1 - threadIdx.x) / kThreads;
      mask = ~mask & __funnelshift_lc(~0u, 0, loads * kWidth);

      // Claim the warp's places in the list, and fill them. Registers cannot be indexed, so the values are copied.
      uint32_t place = claim(shared.listed, __popc(mask));
      const uint32_t first = (next_ + threadIdx.x) * kWidth;
#pragma unroll 1
      for (mask = place <= room ? mask : 0; mask; mask ^= 1u << 31 - __clz(mask)) {
        const uint32_t i = 31 - __clz(mask), offset = first + i / kWidth * kThreads * kWidth + i % kWidth;
        uint2& entry = reinterpret_cast<uint2*>(shared.list())[--place];
        entry.x = row_.head + offset;
        copy_async<4>(&entry.y, reinterpret_cast<const uint32_t*>(row_.vector(0)) + offset / (kWidth / 4), true);
      }
      if ((next_ += kRound) >= end_) break;
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
    const uint32_t listed = shared.listed;
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < listed && listed <= room; i += kThreads) {
      shared.list()[i] = row_.key_of_entry(shared.list()[i]);
    }
  }

 private:
  __device__ void load() {
    const uint4* source = row_.vector(next_ + threadIdx.x);
    const int left = end_ - next_ - threadIdx.x;
#pragma unroll
    for (int i = 0; i < int(kLoads); ++i) loaded_[i] = i * kThreads < left ? __ldg(source + i * kThreads) : uint4{};
    if (const uint32_t line = kRound + 8 * threadIdx.x; line < min(end_ - next_, 2 * kRound)) {
      prefetch(row_.vector(next_ + line));
    }
  }

  const Row<T>& row_;
  uint32_t next_, end_;
  uint4 loaded_[kLoads];
};

// By the whole cluster. The first CTA appends the others' lists to its own if they fit, and gets their total size.
template <int kThreads>
__device__ uint32_t collect(Memory& shared, uint32_t rank, int log2_ctas, uint32_t room) {
  uint32_t total = 0;
#if __CUDA_ARCH__ >= 900
  // The barrier's own fences would also wait for global memory.
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  cute::cluster_arrive_relaxed(), cute::cluster_wait();
  if (rank == 0) {
    const auto of = [&](uint32_t cta) { return static_cast<Memory*>(__cluster_map_shared_rank(&shared, cta)); };
    const uint32_t team = kThreads >> log2_ctas, source = (threadIdx.x << log2_ctas) / kThreads;
    const uint32_t sizes = lane_id() >> log2_ctas ? 0 : of(lane_id())->listed;
    const uint32_t size = __shfl_sync(kWholeWarp, sizes, source);
    uint64_t *theirs = of(source)->list(),
             *mine = shared.list() + __reduce_add_sync(kWholeWarp, sizes * (lane_id() < source));
    total = __reduce_add_sync(kWholeWarp, sizes);
#pragma unroll 1
    for (uint32_t first = threadIdx.x & team - 1; source && total <= room && first < size; first += 4 * team) {
      uint64_t entries[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) entries[i] = theirs[min(first + i * team, size - 1)];
#pragma unroll
      for (int i = 0; i < 4 && first + i * team < size; ++i) mine[first + i * team] = entries[i];
    }
    __syncthreads();
  }
  // The others' lists must last until they have been read.
  cute::cluster_arrive_relaxed();
  if (rank) cute::cluster_wait();
#endif
  return total;
}

// Step 3. Writes the aligned positions of the highest k keys that `for_each` visits to `chosen`, in no order.
template <int kThreads, class ForEach>
__device__ void choose(Memory& shared, ForEach for_each, uint32_t k, uint32_t* chosen) {
  const auto cut = select<uint64_t, kThreads>(shared.select, for_each, k, kMostInDoubt);
  uint32_t count = 0;
  for_each([&](uint64_t key) { count += key > cut.high; });
  uint32_t place = claim(shared.chosen, count);
  for_each([&](uint64_t key) {
    if (key > cut.high) {
      chosen[--place] = ~key;
    } else if (key >= cut.low) {
      shared.in_doubt[atomicAdd(&shared.doubted, 1)] = key;
    }
  });
  __syncthreads();

  // A warp ranks a key at a time.
  static_assert(kMostInDoubt == 64);
  const auto other = [&](uint32_t i) { return i < cut.count ? shared.in_doubt[i] : 0; };
  const uint64_t others[] = {other(lane_id()), other(32 + lane_id())};
#pragma unroll 1
  for (uint32_t i = threadIdx.x / 32; i < cut.count; i += kThreads / 32) {
    const uint64_t key = shared.in_doubt[i];
    const uint32_t rank = __reduce_add_sync(kWholeWarp, (others[0] > key) + (others[1] > key));
    if (lane_id() == 0 && rank < cut.wanted) chosen[k - 1 - rank] = ~key;
  }
  __syncthreads();
}

template <class T, int kThreads>
__global__ void __launch_bounds__(kThreads, kResidentThreads / kThreads)
    learned_topk(const __grid_constant__ Params<T> p) {
  extern __shared__ __align__(16) uint8_t memory[];
  auto& shared = *reinterpret_cast<Memory*>(memory);
  const uint32_t number = blockIdx.x >> p.log2_ctas, rank = blockIdx.x - (number << p.log2_ctas), room = p.room;
  if (threadIdx.x == 0) shared.listed = shared.doubted = shared.chosen = 0;
  if (p.ends) prefetch(p.ends + number);
  __syncthreads();
  await_turn();
  const int start = p.starts ? min(max(p.starts[number], 0), p.columns) : 0;
  const int length = (p.ends ? min(max(p.ends[number], start), p.columns) : p.columns) - start;
  const Row<T> row(p.logits.at(number) + start, length);

  // Filter a row that is too long for the list. Values outside the vectors are listed in any case.
  uint32_t listed = 0, unfiltered = length;
  if (length > room) {
    const uint32_t share = (row.vectors >> p.log2_ctas | 7) + 1;
    Filter<T, kThreads> filter(row, min(rank * share, row.vectors), min((rank + 1) * share, row.vectors));
    filter.run(filter.guess(shared.select, p.k), shared, room);
    listed = kIsShareable<kThreads> && p.log2_ctas ? collect<kThreads>(shared, rank, p.log2_ctas, room) : shared.listed;
    unfiltered = row.edges();
  }
  // Let in sooner, the next kernel's CTAs would crowd onto the SMs that this one leaves free.
  admit_next();
  if (rank) return;

  const auto store = [&](uint32_t place, int position) {
    p.out.at(number)[place] = p.table.pages.data ? p.table.slot(p.sequences.or_count(number), position) : position;
  };
  uint32_t* chosen = reinterpret_cast<uint32_t*>(shared.list() + room);
  if (length <= p.k) {
#pragma unroll 1
    for (int i = threadIdx.x; i < p.k; i += kThreads) store(i, i < length ? i : -1);
    return;
  } else if (const uint32_t size = listed + unfiltered; length <= room || listed >= p.k && size <= room) [[likely]] {
    // A thread adds keys only to the part of the list that it visits.
#pragma unroll 4
    for (uint32_t i = (threadIdx.x - listed) % kThreads; i < unfiltered; i += kThreads) {
      shared.list()[listed + i] = row.key(length > room ? row.edge(i) : i);
    }
    const auto for_each = [&](auto visit) {
#pragma unroll 1
      for (uint32_t i = threadIdx.x; i < size; i += kThreads) visit(shared.list()[i]);
    };
    choose<kThreads>(shared, for_each, p.k, chosen);
  } else {
    const auto for_each = [&](auto visit) {
#pragma unroll 1
      for (uint32_t first = threadIdx.x; first < length; first += 8 * kThreads) {
        uint64_t keys[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) keys[i] = row.key(min(first + i * kThreads, length - 1));
#pragma unroll
        for (int i = 0; i < 8 && first + i * kThreads < length; ++i) visit(keys[i]);
      }
    };
    choose<kThreads>(shared, for_each, p.k, chosen);
  }

  const auto store_aligned = [&](uint32_t place, uint32_t aligned) { store(place, row.position(aligned)); };
  if (p.is_ordered) {
    sort<kThreads>(shared.select, chosen, p.k, reinterpret_cast<uint32_t*>(shared.list()), store_aligned);
  } else {
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < p.k; i += kThreads) store_aligned(i, chosen[i]);
  }
}

// Up to `wanted`. More than 8 have been tried on Hopper alone, and not every part of one takes them.
template <auto kKernel, int kThreads, int kBytes>
int largest_cluster(int wanted) {
  if (!kIsShareable<kThreads>) return 1;
  if (wanted <= 8 || __CUDA_ARCH_LIST__ != 900) return std::min(wanted, 8);
  const cudaLaunchConfig_t config{unsigned(wanted), kThreads, kBytes};
  check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes),
        "raising the shared-memory limit");
  check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1), "allowing large clusters");
  check(cudaOccupancyMaxPotentialClusterSize(&wanted, kKernel, &config), "asking for the largest cluster");
  return std::max(wanted, 1);
}

// k is at most kMostKept. Up to 2^log2_ctas share a row.
void topk(Tensor logits, OptionalTensor starts, OptionalTensor ends, OptionalTensor block_table,
          OptionalTensor sequences, Tensor out, int page_rows, bool is_ordered, int threads, int log2_ctas) {
  const Target target(logits);
  const auto run = [&]<class T, int kThreads>() {
    constexpr auto kKernel = learned_topk<T, kThreads>;
    constexpr int kMostBytes = Memory::bytes(kMostKept, room_for(kMostKept, INT32_MAX));
    while (1 << log2_ctas > largest_cluster<kKernel, kThreads, kMostBytes>(1 << log2_ctas)) --log2_ctas;
    const Params<T> params{Array<const T>::of(logits),
                           data<int>(starts),
                           data<int>(ends),
                           block_table.has_value() ? BlockTable::of(block_table.value(), page_rows) : BlockTable{},
                           Integers(sequences),
                           Array<int>::of(out),
                           int(logits.size(1)),
                           int(out.size(1)),
                           int(room_for(out.size(1), logits.size(1))),
                           log2_ctas,
                           is_ordered};
    launch<kKernel, kThreads, kMostBytes, kChained>(target, logits.size(0) << log2_ctas, params,
                                                    Memory::bytes(params.k, params.room), 1 << log2_ctas);
  };
  if (logits.dtype().bits == 32) {
    threads == 256 ? run.operator()<float, 256>() : run.operator()<float, 512>();
  } else {
    threads == 256 ? run.operator()<Bf16, 256>() : run.operator()<Bf16, 512>();
  }
}

}  // namespace
}  // namespace attn::v4

TVM_FFI_DLL_EXPORT_TYPED_FUNC(topk, attn::v4::topk);
