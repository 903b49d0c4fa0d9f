#include "forward_int8.cuh"

namespace attn::vsa {
template void launch_forward<cutlass::half_t, 64>(const Target&, int, const ForwardParams&);
template void launch_int8<cutlass::half_t, 64>(const Target&, int, const Int8Params&);
}  // namespace attn::vsa
