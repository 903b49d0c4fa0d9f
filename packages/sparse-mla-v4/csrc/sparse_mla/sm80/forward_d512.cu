#include "forward.cuh"

namespace attn::mla {
template void launch_attention<512>(const Target&, int, const Params&);
}
