#include "forward.cuh"

namespace attn::fwd {
template void launch_attention<cutlass::bfloat16_t, 0>(const Target&, int, const Params&, int);
template void launch_attention<cutlass::bfloat16_t, 1>(const Target&, int, const Params&, int);
}  // namespace attn::fwd
