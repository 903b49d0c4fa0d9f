#include "forward.cuh"

namespace attn::vsa {
template void launch_forward<cutlass::bfloat16_t, 64>(const Target&, int, const ForwardParams&);
}
