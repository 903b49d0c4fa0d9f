// The compressor's two steps. A CTA takes a token, and most find nothing to do.
#include "compressor.cuh"

namespace attn::v4 {
namespace {

constexpr int kSaveThreads = 128;

template <class T>
struct SaveParams {
  Projections<T> rows;
  Integers slots;
};

// Keeps a token's projections in the state, for an entry that a later step completes.
template <class T>
__global__ void __launch_bounds__(kSaveThreads) v4_save_state(const __grid_constant__ SaveParams<T> p) {
  take_turn();
  const int64_t slot = p.slots[blockIdx.x];
  if (p.rows.is_kept(slot)) p.rows.save(blockIdx.x, slot, threadIdx.x, kSaveThreads);
}

// The token that completes an entry writes it.
template <class T, int kChannels>
__global__ void __launch_bounds__(kChannels / 4) v4_compress(const __grid_constant__ Compressor<T, kChannels> p) {
  __shared__ __align__(16) float pooled[kChannels];
  take_turn();
  if (!p.writes_entry(blockIdx.x)) return;

  // Each thread pools four channels. Then one warp normalises, rotates and stores the entry.
  p.pooled(blockIdx.x, 4 * threadIdx.x).store(pooled + 4 * threadIdx.x);
  __syncthreads();
  if (threadIdx.x < 32) p.finish(blockIdx.x, pooled);
}

template <class Function>
void with_projections(const OptionalTensor& values, const OptionalTensor& gates, const Tensor& positions,
                      const Tensor& ape, const Tensor& state, Function function) {
  const auto call = [&]<class T>(T) {
    function(Projections<T>::of(Array<const T>::of(values), Array<const T>::of(gates), positions, ape, state));
  };
  values.has_value() && values.value().dtype().bits == 32 ? call(float{}) : call(Bf16{});
}

void save_state(Tensor state, Tensor ape, Tensor values, Tensor gates, Tensor positions, Tensor slots) {
  with_projections(values, gates, positions, ape, state, [&]<class T>(const Projections<T>& rows) {
    launch<v4_save_state<T>, kSaveThreads, 0, kChained>(Target(state), rows.tokens,
                                                        SaveParams<T>{rows, Integers(slots)});
  });
}

void compress(Tensor state, Tensor ape, Tensor gain, Tensor block_table, Tensor cache, OptionalTensor values,
              OptionalTensor gates, Tensor positions, Tensor sequences, Tensor slots, Tensor cos_sin, double eps,
              bool is_hadamard) {
  with_projections(values, gates, positions, ape, state, [&]<class T>(const Projections<T>& rows) {
    const auto call = [&]<int kChannels>(std::integral_constant<int, kChannels>) {
      const Compressor<T, kChannels> params{
          rows,
          BlockTable::of(block_table, state.size(1)),
          Integers(sequences),
          Integers(slots),
          {data<float>(gain), float(eps), rotation_of(positions, cos_sin), is_hadamard},
          Cache::of(cache)};
      launch<v4_compress<T, kChannels>, kChannels / 4, 0, kChained>(Target(state), rows.tokens, params);
    };
    gain.size(0) == kHeadDim ? call(std::integral_constant<int, kHeadDim>{})
                             : call(std::integral_constant<int, kIndexDim>{});
  });
}

}  // namespace
}  // namespace attn::v4

TVM_FFI_DLL_EXPORT_TYPED_FUNC(save_state, attn::v4::save_state);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(compress, attn::v4::compress);
