#include "wide.cuh"

namespace attn::mla {
template void launch_wide<576>(const Target&, int, const Params&);
}
