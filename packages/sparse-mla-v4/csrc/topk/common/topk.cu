// Exact top-k of each row. A CTA takes a row.
//
// Candidates that beat a threshold are appended to a list in shared memory, in the order of their indices.
// When the list is full, a radix selection cuts it to the best k, and the worst of those becomes the threshold.
// A later candidate that only equals it would lose the tie. So no distribution of values overflows anything.
// The first threshold is guessed from a sample. In the rare case that fewer than k beat it, the row is read again.
#include "common/arguments.cuh"

namespace attn::v4 {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / 32, kRun = 8, kChunk = kThreads * kRun;
constexpr int kMostKept = 2048, kCapacity = kMostKept + kChunk;
constexpr int kAhead = 3;  // chunks on their way to L2

struct Params {
  const float* logits;
  int64_t row_stride;
  const int *starts, *ends;
  int* out;
  int64_t out_stride;
  int columns, k;
};

// A thread's consecutive candidates.
struct alignas(16) Run {
  uint32_t words[kRun];
};

// Keys above `key` are kept, and the first `ties` of those equal to it.
struct alignas(8) Cut {
  uint32_t key, ties;
};

struct Memory {
  Run keys[kCapacity / kRun], indices[kCapacity / kRun];
  Run histograms[4][256 / kRun];  // one for each byte of a key
  uint32_t warp_counts[2][kWarps];
  Cut cut;
};

// Keys order as their values do, and 0, which none has, stands for no candidate.
// The addition turns -0 into 0, and any NaN into the one with the highest key.
__device__ uint32_t key_of(float value) {
  const int bits = __float_as_int(__fadd_rn(value, 0.0f));
  return bits ^ (bits >> 31 | 0x80000000u);
}

__device__ uint32_t inclusive_sum(uint32_t x) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const uint32_t below = __shfl_up_sync(kWholeWarp, x, distance);
    if (lane_id() >= distance) x += below;
  }
  return x;
}

// All threads of the CTA call its functions together.
class List {
 public:
  __device__ List(Memory& shared, uint32_t k) : shared_(shared), k_(k) {}

  // Sets a threshold that about `rank` of a chunk of samples beat.
  __device__ void guess(const Run& samples, uint32_t rank) {
    shared_.keys[threadIdx.x] = samples;
    threshold_ = max(select<2>(kChunk, rank).key, 1u) - 1;
  }

  __device__ bool has_enough() const { return size_ >= k_; }
  __device__ void clear() { size_ = threshold_ = 0; }

  // Takes a chunk of candidates, of which this thread's first has the index `first`.
  __device__ void offer(const Run& keys, uint32_t first) {
    for (;; shorten()) {
      uint32_t count = 0;
#pragma unroll
      for (uint32_t key : keys.words) count += key > threshold_;
      const auto [before, total] = scan(count);
      if (size_ + total > kCapacity) continue;
      uint32_t place = size_ + before;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (keys.words[i] > threshold_) put(place++, keys.words[i], first + i);
      }
      size_ += total;
      return;
    }
  }

  __device__ void store(int* out) {
    if (size_ > k_) shorten();
    __syncthreads();
    for (uint32_t i = threadIdx.x; i < k_; i += kThreads) out[i] = flat(shared_.indices)[i];
  }

 private:
  __device__ static uint32_t* flat(Run* runs) { return reinterpret_cast<uint32_t*>(runs); }

  __device__ void put(uint32_t place, uint32_t key, uint32_t index) {
    flat(shared_.keys)[place] = key, flat(shared_.indices)[place] = index;
  }

  // The sum of x over the lower threads, and over all. It is also a barrier.
  __device__ uint2 scan(uint32_t x) {
    const uint32_t sum = inclusive_sum(x), warp = threadIdx.x / 32;
    uint32_t* counts = shared_.warp_counts[scans_++ % 2];
    if (lane_id() == 31) counts[warp] = sum;
    __syncthreads();
    const uint32_t of_warp = lane_id() < kWarps ? counts[lane_id()] : 0;
    return {sum - x + __reduce_add_sync(kWholeWarp, lane_id() < warp ? of_warp : 0),
            __reduce_add_sync(kWholeWarp, of_warp)};
  }

  // Finds the key of this rank among the first `size`, a byte at a time. Its later bytes stay 0.
  // It ends early, with no ties, if all keys that begin alike are kept.
  template <int kBytes>
  __device__ Cut select(uint32_t size, uint32_t rank) {
#pragma unroll
    for (int pass = 0; pass < kBytes; ++pass) flat(shared_.histograms[pass])[threadIdx.x] = 0;
    __syncthreads();
    Cut cut{0, rank};
#pragma unroll
    for (int pass = 0; pass < kBytes && cut.ties; ++pass) {
      const int shift = 24 - 8 * pass;
      uint32_t* bins = flat(shared_.histograms[pass]);  // the highest first
#pragma unroll 4
      for (uint32_t i = threadIdx.x; i < size; i += kThreads) {
        const uint32_t byte = (flat(shared_.keys)[i] ^ cut.key) >> shift;
        if (byte < 256) atomicAdd(bins + 255 - byte, 1);
      }
      __syncthreads();
      if (threadIdx.x < 32) narrow(cut, shared_.histograms[pass][lane_id()], shift);
      __syncthreads();
      cut = shared_.cut;
    }
    return cut;
  }

  // By one warp. The lane whose bins hold the rank publishes the next cut.
  __device__ void narrow(Cut cut, const Run& counts, int shift) {
    uint32_t sum = 0;
#pragma unroll
    for (uint32_t count : counts.words) sum += count;
    uint32_t above = inclusive_sum(sum) - sum;
#pragma unroll
    for (int i = 0; i < kRun; above += counts.words[i++]) {
      const uint32_t key = cut.key | (255 - lane_id() * kRun - i) << shift, ties = cut.ties - above;
      if (ties - 1 < counts.words[i]) shared_.cut = ties == counts.words[i] && key ? Cut{key - 1, 0} : Cut{key, ties};
    }
  }

  // Leaves the best k of more than k entries.
  __device__ void shorten() {
    const Cut cut = select<4>(size_, k_);
    constexpr uint32_t kTie = 1 << 16;  // one word counts both the higher keys and the ties
    uint32_t earlier = 0;
    for (uint32_t chunk = 0; chunk < size_; chunk += kChunk) {
      const uint32_t first = chunk + threadIdx.x * kRun;
      Run keys = shared_.keys[first / kRun];
      const Run indices = shared_.indices[first / kRun];
      uint32_t count = 0;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (first + i >= size_) keys.words[i] = 0;
        count += keys.words[i] == cut.key ? kTie : keys.words[i] > cut.key;
      }
      const auto [before, total] = scan(count);
      uint32_t ties = (earlier + before) / kTie, place = (earlier + before) % kTie + min(ties, cut.ties);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const uint32_t key = keys.words[i];
        if (key == cut.key ? ties++ < cut.ties : key > cut.key) put(place++, key, indices.words[i]);
      }
      earlier += total;
    }
    size_ = k_, threshold_ = cut.key;
  }

  Memory& shared_;
  uint32_t k_, size_ = 0, threshold_ = 0, scans_ = 0;
};

// The values at `first` and after, which is on a 16-byte boundary. Those outside the row are not read.
// Positions are unsigned, so that one before the row's start is too large.
struct Values {
  float4 quads[kRun / 4];

  __device__ static bool is_whole(uint32_t first, uint32_t length) { return first < length && first + kRun <= length; }

  __device__ void load(const float* row, uint32_t first, uint32_t length) {
    if (is_whole(first, length)) {
#pragma unroll
      for (int i = 0; i < kRun / 4; ++i) quads[i] = __ldg(reinterpret_cast<const float4*>(row + first) + i);
    } else if (int(first) < int(length)) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) (&quads[0].x)[i] = first + i < length ? __ldg(row + int(first) + i) : 0;
    }
  }

  __device__ Run keys(uint32_t first, uint32_t length) const {
    Run run;
#pragma unroll
    for (int i = 0; i < kRun; ++i) run.words[i] = key_of((&quads[0].x)[i]);
    if (!is_whole(first, length)) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) run.words[i] *= first + i < length;
    }
    return run;
  }
};

__global__ void __launch_bounds__(kThreads, 4) learned_topk(const __grid_constant__ Params p) {
  __shared__ Memory shared;
  take_turn();
  const int start = p.starts ? min(max(p.starts[blockIdx.x], 0), p.columns) : 0;
  const int length = (p.ends ? min(max(p.ends[blockIdx.x], start), p.columns) : p.columns) - start;
  int* out = p.out + blockIdx.x * p.out_stride;
  if (length <= p.k) {
    for (int i = threadIdx.x; i < p.k; i += kThreads) out[i] = i < length ? i : -1;
    return;
  }

  const float* row = p.logits + blockIdx.x * p.row_stride + start;
  const uint32_t lead = reinterpret_cast<uintptr_t>(row) / sizeof(float) % 4, mine = threadIdx.x * kRun - lead;
  const auto prefetch_run = [&](uint32_t first) {
    if (first < length) prefetch(row + first);
  };
  List list(shared, p.k);
  if (length > kCapacity) {
    // Each thread samples a run of its own part of the row. The rank leaves four standard deviations to spare.
    const uint32_t first = uint64_t(length) / kRun * threadIdx.x / kThreads * kRun - lead;
    const float expected = float(p.k) * kChunk / length;
    Values samples{};
    samples.load(row, first, length);
    for (int i = 0; i < kAhead; ++i) prefetch_run(mine + i * kChunk);
    list.guess(samples.keys(first, length), expected + 4 * sqrtf(expected) + 4);
  }
  const auto offer_all = [&] {
    Values values{};
    values.load(row, mine, length);
    for (uint32_t chunk = 0; chunk < length + lead; chunk += kChunk) {
      const Run keys = values.keys(chunk + mine, length);
      values.load(row, chunk + kChunk + mine, length);
      prefetch_run(chunk + kAhead * kChunk + mine);
      list.offer(keys, chunk + mine);
    }
  };
  offer_all();
  if (!list.has_enough()) list.clear(), offer_all();
  list.store(out);
}

// k is at most kMostKept.
void topk(Tensor logits, OptionalTensor starts, OptionalTensor ends, Tensor out) {
  const Params params{data<float>(logits), logits.stride(0), data<int>(starts),   data<int>(ends),
                      data<int>(out),      out.stride(0),    int(logits.size(1)), int(out.size(1))};
  launch<learned_topk, kThreads, 0, kChained>(Target(logits), logits.size(0), params);
}

}  // namespace
}  // namespace attn::v4

TVM_FFI_DLL_EXPORT_TYPED_FUNC(topk, attn::v4::topk);
