#include "forward.cuh"

namespace attn::fwd {
template void launch_attention<cutlass::bfloat16_t, 5>(const Target&, int, const Params&, int);
}  // namespace attn::fwd
