#include "forward.cuh"

namespace attn::mla {
template void launch_attention<576>(const Target&, int, const Params&);
}
