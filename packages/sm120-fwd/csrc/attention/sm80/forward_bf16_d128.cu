#include "forward.cuh"

namespace attn::fwd {
template void launch_attention<cutlass::bfloat16_t, 2>(const Target&, int, const Params&, int);
template void launch_attention<cutlass::bfloat16_t, 3>(const Target&, int, const Params&, int);
template void launch_attention<cutlass::bfloat16_t, 4>(const Target&, int, const Params&, int);
}  // namespace attn::fwd
