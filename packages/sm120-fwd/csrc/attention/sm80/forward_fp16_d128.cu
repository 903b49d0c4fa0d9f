#include "forward.cuh"

namespace attn::fwd {
template void launch_attention<cutlass::half_t, 2>(const Target&, int, const Params&, int);
template void launch_attention<cutlass::half_t, 3>(const Target&, int, const Params&, int);
template void launch_attention<cutlass::half_t, 4>(const Target&, int, const Params&, int);
}  // namespace attn::fwd
