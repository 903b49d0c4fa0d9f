#include "wide.cuh"

namespace attn::mla {
template void launch_wide<512>(const Target&, int, const Params&);
}
