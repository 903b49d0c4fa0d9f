// The kernels that read every token once: the blocks' means, and what the backward needs of dO.
// A CTA takes one block of one head, and a thread eight channels of every few rows.
#include <cuda/std/limits>
#include <numbers>

#include "common/arguments.cuh"
#include "attn/common/floats.cuh"

namespace attn::vsa {
namespace {

constexpr int kThreads = 256;
// Its assembler would spill with five blocks of means on an SM, and with gates that are left unset.
#if __CUDA_ARCH__ >= 1000
constexpr bool kIsBlackwell = true;
#else
constexpr bool kIsBlackwell = false;
#endif

template <class T, int kHeadDim>
struct BlockReader {
  static constexpr int kRowLanes = kHeadDim / 8, kRowsAtOnce = kThreads / kRowLanes, kPasses = kTile / kRowsAtOnce;

  const int head, block, batch, channel = threadIdx.x % kRowLanes * 8;

  // Neighbouring CTAs take neighbouring heads, which usually lie side by side.
  __device__ BlockReader(const Tiling& tiling, int heads)
      : head(blockIdx.x % heads),
        block(blockIdx.x / heads % tiling.blocks()),
        batch(blockIdx.x / heads / tiling.blocks()) {}

  __device__ int first_tile(const Tiling& tiling) const { return block << tiling.tile_shift; }
  __device__ int last_tile(const Tiling& tiling) const { return min(tiling.tiles, (block + 1) << tiling.tile_shift); }
  __device__ static int row_number(int pass) { return pass * kRowsAtOnce + threadIdx.x / kRowLanes; }

  __device__ uint4* words(const Strided& x, Row row) const {
    return reinterpret_cast<uint4*>(x.row<T>(batch, head, row.token) + channel);
  }
  __device__ uint4 read(const Strided& x, Row row) const { return row.valid ? __ldg(words(x, row)) : uint4{}; }

  // Adds up the threads' sums, and stores them divided by `divisor`. Called by the whole CTA.
  __device__ void store_sum(Floats8 sum, float divisor, const Strided& destination) const {
    // Reduce within each warp, and then across the warps through shared memory.
    __shared__ float of_warps[kThreads / 32][kHeadDim];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float x = sum.values[i];
#pragma unroll
      for (int distance = kRowLanes; distance < 32; distance *= 2) x += __shfl_xor_sync(kWholeWarp, x, distance);
      if (lane_id() < kRowLanes) of_warps[threadIdx.x / 32][channel + i] = x;
    }
    __syncthreads();
    if (threadIdx.x >= kHeadDim) return;
    float total = 0;
#pragma unroll
    for (const auto& of_warp : of_warps) total += of_warp[threadIdx.x];
    destination.row<float>(batch, head, block)[threadIdx.x] = __fdividef(total, divisor);
  }
};

struct MeanParams {
  Tiling tiling;
  int heads;
  Strided x, means;
  const int* lengths;
};

// The mean of each block's tokens, in fp32.
template <class T, int kHeadDim>
__global__ void __launch_bounds__(kThreads, kIsBlackwell ? 4 : 5)
    block_means_kernel(const __grid_constant__ MeanParams p) {
  const BlockReader<T, kHeadDim> reader(p.tiling, p.heads);
  Floats8 sum{};
#pragma unroll 1
  for (int tile = reader.first_tile(p.tiling); tile < reader.last_tile(p.tiling); ++tile) {
    const Place place = p.tiling.place(tile);
    uint4 rows[reader.kPasses];
#pragma unroll
    for (int pass = 0; pass < reader.kPasses; ++pass)
      rows[pass] = reader.read(p.x, p.tiling.row(place, reader.row_number(pass)));
#pragma unroll
    for (const uint4& row : rows) sum = sum + Floats8::of<T>(row);
  }
  reader.store_sum(sum, max(1, __ldg(p.lengths + reader.block)), p.means);
}

struct StatisticsParams {
  Tiling tiling;
  int heads;
  Strided grad_out, fine, lse;
  Statistics* statistics;
  Strided coarse, gate, grad_gate, grad_coarse;  // each optional; `grad_gate` needs `coarse`
};

// The backward's preprocess: each row's delta and lse, and the gradients of the gate and of the coarse output.
template <class T, int kHeadDim>
__global__ void __launch_bounds__(kThreads, 2) statistics_kernel(const __grid_constant__ StatisticsParams p) {
  using Reader = BlockReader<T, kHeadDim>;
  const Reader reader(p.tiling, p.heads);
  const Floats8 coarse =
      p.grad_gate.data ? Floats8::load(p.coarse.row<float>(reader.batch, reader.head, reader.block) + reader.channel)
                       : Floats8{};
  Floats8 grad_coarse{};
#pragma unroll 1
  for (int tile = reader.first_tile(p.tiling); tile < reader.last_tile(p.tiling); ++tile) {
    const Place place = p.tiling.place(tile);
    Statistics& statistics = p.statistics[(int64_t{reader.batch} * p.heads + reader.head) * p.tiling.tiles + tile];

    // Load all of the tile's rows. A padding row gets an infinite lse, and so weights of 0.
    Row rows[Reader::kPasses];
    uint4 grads[Reader::kPasses], fines[Reader::kPasses], gates[Reader::kPasses];
    float lses[Reader::kPasses];
#pragma unroll
    for (int pass = 0; pass < Reader::kPasses; ++pass) {
      const Row row = rows[pass] = p.tiling.row(place, Reader::row_number(pass));
      grads[pass] = reader.read(p.grad_out, row), fines[pass] = reader.read(p.fine, row);
      if (p.gate.data || kIsBlackwell) gates[pass] = p.gate.data ? reader.read(p.gate, row) : uint4{};
      lses[pass] = row.valid ? __ldg(p.lse.row<float>(reader.batch, reader.head, row.token))
                             : cuda::std::numeric_limits<float>::infinity();
    }
#pragma unroll
    for (int pass = 0; pass < Reader::kPasses; ++pass) {
      // delta = rowsum(dO * O), where O is the fine output.
      const Floats8 grad = Floats8::of<T>(grads[pass]);
      float delta = (grad * Floats8::of<T>(fines[pass])).sum();
#pragma unroll
      for (int distance = 1; distance < Reader::kRowLanes; distance *= 2)
        delta += __shfl_xor_sync(kWholeWarp, delta, distance);
      if (reader.channel == 0) {
        const int slot = Statistics::slot(Reader::row_number(pass));
        statistics.lse_log2[slot] = lses[pass] * std::numbers::log2e_v<float>;
        statistics.delta[slot] = delta;
      }

      // The output is fine + gate * coarse, which gives the other two gradients.
      if (p.grad_gate.data && rows[pass].valid)
        __stcs(reader.words(p.grad_gate, rows[pass]), (grad * coarse).rounded<T>());
      grad_coarse = grad_coarse + (p.gate.data ? grad * Floats8::of<T>(gates[pass]) : grad);
    }
  }
  if (p.grad_coarse.data) reader.store_sum(grad_coarse, 1, p.grad_coarse);
}

int blocks_of(const Tensor& x, const Tiling& tiling) { return x.size(0) * x.size(2) * tiling.blocks(); }

void block_means(Tensor x, OptionalTensor table, Video video, int block_size, Tensor lengths, Tensor means) {
  const MeanParams params{Layout(table, video, block_size).tiling(x.size(1)), int(x.size(2)), by_token(x),
                          by_block(means), data<int>(lengths)};
  with_types_of(x, [&]<class T, int kHeadDim>() {
    launch<block_means_kernel<T, kHeadDim>, kThreads, 0>(Target(x), blocks_of(x, params.tiling), params);
  });
}

void row_statistics(Tensor grad_out, OptionalTensor table, Video video, int block_size, Tensor fine, Tensor lse,
                    Tensor statistics, OptionalTensor coarse, OptionalTensor gate, OptionalTensor grad_gate,
                    OptionalTensor grad_coarse) {
  const StatisticsParams params{.tiling = Layout(table, video, block_size).tiling(grad_out.size(1)),
                                .heads = int(grad_out.size(2)),
                                .grad_out = by_token(grad_out),
                                .fine = by_token(fine),
                                .lse = by_token(lse),
                                .statistics = data<Statistics>(statistics),
                                .coarse = by_block(coarse),
                                .gate = by_token(gate),
                                .grad_gate = by_token(grad_gate),
                                .grad_coarse = by_block(grad_coarse)};
  with_types_of(grad_out, [&]<class T, int kHeadDim>() {
    launch<statistics_kernel<T, kHeadDim>, kThreads, 0>(Target(grad_out), blocks_of(grad_out, params.tiling), params);
  });
}

}  // namespace
}  // namespace attn::vsa

TVM_FFI_DLL_EXPORT_TYPED_FUNC(block_means, attn::vsa::block_means);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(row_statistics, attn::vsa::row_statistics);
