#include "forward_narrow.cuh"

namespace attn::mla {
template void launch_narrow<512>(const Target&, int, const Params&);
}
