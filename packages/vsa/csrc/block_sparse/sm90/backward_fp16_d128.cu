#include "backward.cuh"
#include "backward_dkdv.cuh"
#include "backward_dq.cuh"

namespace attn::vsa {
template void launch_backward<cutlass::half_t, 128>(const Target&, int, int, const BackwardParams&);
template void launch_query_gradient<cutlass::half_t, 128>(const Target&, int, const QueryGradientParams&);
template void launch_key_gradients<cutlass::half_t, 128>(const Target&, int, const KeyGradientParams&);
}  // namespace attn::vsa
