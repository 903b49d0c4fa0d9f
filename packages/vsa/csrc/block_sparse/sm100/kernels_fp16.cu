#include "forward.cuh"
#include "backward.cuh"

namespace attn::vsa {
template void launch_forward<cutlass::half_t, 64>(const Target&, int, const ForwardParams&);
template void launch_gradients<cutlass::half_t, 64>(const Target&, int, const GradientParams<QuerySchedule>&);
template void launch_gradients<cutlass::half_t, 64>(const Target&, int, const GradientParams<KeySchedule>&);
template void launch_forward<cutlass::half_t, 128>(const Target&, int, const ForwardParams&);
template void launch_gradients<cutlass::half_t, 128>(const Target&, int, const GradientParams<QuerySchedule>&);
template void launch_gradients<cutlass::half_t, 128>(const Target&, int, const GradientParams<KeySchedule>&);
}  // namespace attn::vsa
