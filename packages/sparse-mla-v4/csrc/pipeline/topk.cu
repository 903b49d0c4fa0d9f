// Exact top-k of each row in one pass over it, for 8.0 and later. A CTA takes a row.
//
// Candidates that beat a threshold are appended to a list in shared memory, in the order of their indices.
// When the list is full, a radix selection cuts it to the best k, and the worst of those becomes the threshold.
// A later candidate that only equals it would lose the tie. So no distribution of values overflows anything.
#include "attn/launch.cuh"
#include "attn/warp.cuh"

namespace attn::topk {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / 32, kRun = 8, kChunk = kThreads * kRun;
constexpr int kMostKept = 2048, kCapacity = kMostKept + kChunk;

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

struct Memory {
  Run keys[kCapacity / kRun], indices[kCapacity / kRun];
  Run histograms[4][256 / kRun];  // one for each byte of a key
  uint32_t warp_counts[2][kWarps];
};

// Keys above `key` are kept, and the first `ties` of those equal to it.
struct Cut {
  uint32_t key, ties;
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

  // At least k candidates have been offered.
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

  // Finds the k-th highest key a byte at a time. Each warp reads a whole histogram, which saves a barrier.
  __device__ Cut select() {
#pragma unroll
    for (Run* histogram : shared_.histograms) flat(histogram)[threadIdx.x] = 0;
    __syncthreads();
    Cut cut{0, k_};
#pragma unroll
    for (int pass = 0; pass < 4; ++pass) {
      const int shift = 24 - 8 * pass;
      uint32_t* bins = flat(shared_.histograms[pass]);  // the highest first
#pragma unroll 4
      for (uint32_t i = threadIdx.x; i < size_; i += kThreads) {
        const uint32_t byte = (flat(shared_.keys)[i] ^ cut.key) >> shift;
        if (byte < 256) atomicAdd(bins + 255 - byte, 1);
      }
      __syncthreads();

      const Run counts = shared_.histograms[pass][lane_id()];
      uint32_t sum = 0;
#pragma unroll
      for (uint32_t count : counts.words) sum += count;
      uint32_t reached = inclusive_sum(sum) - sum, bins_above = 0, keys_above = 0;
#pragma unroll
      for (uint32_t count : counts.words) {
        reached += count;
        if (reached < cut.ties) ++bins_above, keys_above = reached;
      }
      cut.key |= (255 - __reduce_add_sync(kWholeWarp, bins_above)) << shift;
      cut.ties -= __reduce_max_sync(kWholeWarp, keys_above);
    }
    return cut;
  }

  // Leaves the best k of more than k entries.
  __device__ void shorten() {
    const Cut cut = select();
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
  const int start = p.starts ? min(max(p.starts[blockIdx.x], 0), p.columns) : 0;
  const int length = (p.ends ? min(max(p.ends[blockIdx.x], start), p.columns) : p.columns) - start;
  int* out = p.out + blockIdx.x * p.out_stride;
  if (length <= p.k) {
    for (int i = threadIdx.x; i < p.k; i += kThreads) out[i] = i < length ? i : -1;
    return;
  }

  const float* row = p.logits + blockIdx.x * p.row_stride + start;
  const uint32_t lead = reinterpret_cast<uintptr_t>(row) / sizeof(float) % 4, mine = threadIdx.x * kRun - lead;
  List list(shared, p.k);
  Values values{};
  values.load(row, mine, length);
  for (uint32_t chunk = 0; chunk < length + lead; chunk += kChunk) {
    const Run keys = values.keys(chunk + mine, length);
    values.load(row, chunk + kChunk + mine, length);
    list.offer(keys, chunk + mine);
  }
  list.store(out);
}

// The arguments have been checked, and k is at most kMostKept.
void topk(Tensor logits, OptionalTensor starts, OptionalTensor ends, Tensor out) {
  const Params params{data<float>(logits), logits.stride(0), data<int>(starts),   data<int>(ends),
                      data<int>(out),      out.stride(0),    int(logits.size(1)), int(out.size(1))};
  launch<learned_topk, kThreads, 0>(Target(logits), logits.size(0), params);
}

}  // namespace
}  // namespace attn::topk

TVM_FFI_DLL_EXPORT_TYPED_FUNC(topk, attn::topk::topk);
