// What a copy asks of L2: the policies that `createpolicy` would return.
#pragma once

#include <cstdint>

namespace attn {

inline constexpr uint64_t kEvictNormal = 0x1000000000000000, kEvictFirst = 0x12f0000000000000;

}  // namespace attn
