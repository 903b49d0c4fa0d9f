// A place in a ring of buffers, and the parity of the phase that fills it.
#pragma once

#include <cstdint>

namespace attn::vsa {

template <uint32_t kSize>
struct Cursor {
  uint32_t index = 0, parity = 0;

  __device__ void advance() {
    if (++index == kSize) index = 0, parity ^= 1;
  }

  // The present place, after which it advances.
  __device__ Cursor take() {
    const Cursor present = *this;
    advance();
    return present;
  }
};

}  // namespace attn::vsa
