#include "forward.cuh"

namespace attn::fwd {
template void launch_attention<cutlass::half_t, 5>(const Target&, int, const Params&, int);
}  // namespace attn::fwd
