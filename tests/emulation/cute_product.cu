// One product for each cluster, with A in tensor memory, which Triton cannot make for a pair. CuTe supplies every
// instruction, descriptor and layout. Both operands are stored K-major.
#include "cute_pair.cuh"

extern "C" __global__ void __cluster_dims__(2)
    pair(const bfloat16_t* a, const bfloat16_t* b, void*, void*, float* out) {
  using Atom = SM100_MMA_F16BF16_2x1SM_TS<bfloat16_t, bfloat16_t, float, 128, 128, UMMA::Major::K, UMMA::Major::K>;
  __shared__ __align__(1024) bfloat16_t half_of_b[64 * 64];
  __shared__ uint64_t done;
  __shared__ uint32_t base;
  begin_pair(128, base, done);

  auto mma = make_tiled_mma(Atom{});
  const auto own = mma.get_slice(block_rank_in_cluster());
  const auto own_a = own.partition_A(matrix(a + blockIdx.x / 2 * 128 * 64, _128{}, _64{}));
  const auto own_b = own.partition_B(matrix(b, _128{}, _64{}));
  auto own_out = own.partition_C(matrix(out + blockIdx.x / 2 * 128 * 128, _128{}, _128{}));
  const auto shared_b = staged(own_b, half_of_b);

  auto sums = own.make_fragment_C(own_out);
  auto held_a = own.make_fragment_A(shape(own_a));
  sums.data() = base, held_a.data() = base + 64;
  // As in CUTLASS's mixed-input collectives, the fragment has each of the CTA's 64 rows twice.
  const auto store = make_tmem_copy(SM100_TMEM_STORE_32dp32b8x{}, held_a);
  const auto sources = store.get_slice(threadIdx.x).partition_S(make_identity_tensor(shape(held_a)));
  auto values = make_tensor<bfloat16_t>(shape(sources));
  for (int i = 0; i < size(values); ++i) {
    const auto at = sources(i);
    values(i) = own_a(make_coord(get<0, 0>(at) % 64, get<0, 1>(at)), get<1>(at), get<2>(at));
  }
  copy(store, values, store.get_slice(threadIdx.x).partition_D(held_a));
  cutlass::arch::fence_view_async_tmem_store();
  cutlass::arch::fence_view_async_shared();
  cluster_sync();

  if (block_rank_in_cluster() == 0 && threadIdx.x < 32) {
    const auto described = own.make_fragment_B(shared_b);
    mma.accumulate_ = UMMA::ScaleOut::Zero;
    for (int k = 0; k < size<2>(described); ++k, mma.accumulate_ = UMMA::ScaleOut::One) {
      gemm(mma, held_a(_, _, k), described(_, _, k), sums);
    }
    cutlass::arch::umma_arrive_multicast_2x1SM(&done, 0b11);
  }
  end_pair(128, base, done, sums, own_out);
}
