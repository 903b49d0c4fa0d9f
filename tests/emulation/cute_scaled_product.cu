// One product of e4m3 with UE8M0 scales for each pair of CTAs, which Triton cannot make. CuTe supplies every
// instruction, descriptor and layout. Both operands are stored K-major, with a scale for 32 channels.
#include "cute_pair.cuh"

using Code = float_e4m3_t;
using Scale = float_ue8m0_t;

// Puts each scale where the fragment's layout has it, as often as it has it. Four scales are a word of a lane.
__device__ void place(auto fragment, const uint8_t* scales, uint32_t address) {
  const uint32_t rows = size<0, 0, 0>(fragment);
  uint32_t words[8] = {};
  for (uint32_t row = 0; row < size<0, 0>(fragment); ++row) {
    for (uint32_t step = 0; step < 4; ++step) {
      const uint32_t offset = fragment.layout()(make_coord(row, 0), 0, step), lane = offset / TMEM::DP<Scale>{};
      const uint32_t byte = offset % TMEM::DP<Scale>{};
      if (lane == threadIdx.x) words[byte / 4] |= scales[row % rows * 4 + step] << byte % 4 * 8;
    }
  }
  SM100_TMEM_STORE_32dp32b8x::copy(words[0], words[1], words[2], words[3], words[4], words[5], words[6], words[7],
                                   address + (threadIdx.x / 32 * 32 << 16));
}

extern "C" __global__ void __cluster_dims__(2)
    pair(const Code* a, const Code* b, const uint8_t* a_scales, const uint8_t* b_scales, float* out) {
  using Atom = SM100_MMA_MXF8F6F4_2x1SM_SS<Code, Code, float, Scale, 256, 256, UMMA::Major::K, UMMA::Major::K>;
  __shared__ __align__(1024) Code halves[2][128 * 128];
  __shared__ uint64_t done;
  __shared__ uint32_t base;
  begin_pair(512, base, done);

  auto mma = make_tiled_mma(Atom{});
  const auto own = mma.get_slice(block_rank_in_cluster());
  const auto shared_a = staged(own.partition_A(matrix(a + blockIdx.x / 2 * 256 * 128, _256{}, _128{})), halves[0]);
  const auto shared_b = staged(own.partition_B(matrix(b, _256{}, _128{})), halves[1]);
  auto own_out = own.partition_C(matrix(out + blockIdx.x / 2 * 256 * 256, _256{}, _256{}));

  // As in CUTLASS's block-scaled collective, a CTA has the scales of its rows of A, and of all rows of B.
  const auto shape_of = [](auto rows) { return make_shape(make_shape(rows, Shape<_32, _1>{}), _1{}, _4{}); };
  auto sums = own.make_fragment_C(own_out);
  auto of_a = make_tensor<MMA_Traits<Atom>::FrgTypeSFA>(shape_of(_128{}));
  auto of_b = make_tensor<MMA_Traits<Atom>::FrgTypeSFB>(shape_of(_256{}));
  sums.data() = base, of_a.data() = base + 256, of_b.data() = base + 264;
  place(of_a, a_scales + blockIdx.x * 128 * 4, base + 256);
  place(of_b, b_scales, base + 264);
  cutlass::arch::fence_view_async_tmem_store();
  cutlass::arch::fence_view_async_shared();
  cluster_sync();

  if (block_rank_in_cluster() == 0 && threadIdx.x < 32) {
    const auto described_a = own.make_fragment_A(shared_a);
    const auto described_b = own.make_fragment_B(shared_b);
    for (int k = 0; k < 4; ++k) {
      const auto with_scales = mma.with(k ? UMMA::ScaleOut::One : UMMA::ScaleOut::Zero, of_a(_, _, k), of_b(_, _, k));
      gemm(with_scales, described_a(_, _, k), described_b(_, _, k), sums);
    }
    cutlass::arch::umma_arrive_multicast_2x1SM(&done, 0b11);
  }
  end_pair(512, base, done, sums, own_out);
}
