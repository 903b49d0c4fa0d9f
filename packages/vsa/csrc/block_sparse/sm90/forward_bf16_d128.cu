#include "forward_int8.cuh"
#include "forward_wide.cuh"

namespace attn::vsa {
template void launch_forward<cutlass::bfloat16_t, 128>(const Target&, int, const ForwardParams&);
template void launch_int8<cutlass::bfloat16_t, 128>(const Target&, int, const Int8Params&);
template void launch_wide<cutlass::bfloat16_t>(const Target&, int, const WideParams&);
}  // namespace attn::vsa
