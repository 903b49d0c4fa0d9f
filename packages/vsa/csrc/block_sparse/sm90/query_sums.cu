// Makes room for the sums of dq, which takes no more than the rows that the query tiles load.
#include <cub/block/block_scan.cuh>

#include "query_sums.cuh"

namespace attn::vsa {
namespace {

constexpr int kThreads = 1024;

struct Params {
  Tiling queries;
  int* first_slabs;
};

// One CTA.
__global__ void __launch_bounds__(kThreads) place_slabs(const __grid_constant__ Params p) {
  using Scan = cub::BlockScan<int, kThreads>;
  __shared__ Scan::TempStorage scratch;
  for (int first = 0, before = 0; first < p.queries.tiles; first += kThreads) {
    const int tile = first + threadIdx.x;
    int start, total;
    const int slabs = tile < p.queries.tiles ? rows_of_class(p.queries.place(tile).shape.size()) / kSlabRows : 0;
    Scan(scratch).ExclusiveSum(slabs, start, total);
    if (tile < p.queries.tiles) p.first_slabs[tile] = before + start;
    before += total;
    __syncthreads();
  }
}

int64_t floats_of(const Tensor& q, const Layout& layout) {
  return q.size(0) * q.size(2) * layout.most_loaded_rows(q.size(1)) * q.size(3);
}

}  // namespace

int64_t query_sums_bytes(const Tensor& q, const Layout& layout) {
  return floats_of(q, layout) * sizeof(float) + layout.tiling(q.size(1)).tiles * sizeof(int);
}

QuerySums clear_query_sums(const Target& target, const Tensor& q, const Layout& layout, char* workspace) {
  float* slabs = reinterpret_cast<float*>(workspace);
  const Params params{layout.tiling(q.size(1)), reinterpret_cast<int*>(slabs + floats_of(q, layout))};
  check(cudaMemsetAsync(slabs, 0, floats_of(q, layout) * sizeof(float), target.stream), "zeroing the sums of dq");
  launch<place_slabs, kThreads, 0>(target, 1, params);
  return {slabs, params.first_slabs, int(layout.most_loaded_rows(q.size(1)) / kSlabRows)};
}

}  // namespace attn::vsa
