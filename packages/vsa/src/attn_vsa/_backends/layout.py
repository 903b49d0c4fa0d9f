"""The memory layout that the kernels load from."""

from torch import Tensor

from attn_core.plugin import aligned

# Offsets within one tile of up to 256 tokens are 32-bit.
_TOKEN_STRIDE_LIMIT = 2**31 // 256
_PLAIN_TOKEN_STRIDES = range(64, _TOKEN_STRIDE_LIMIT, 64)
# TMA reaches a batch's head by a 32-bit number of steps, which may be as small as 8 elements.
_REACH_OF_SMALL_STEPS = 2**31 * 8


def _fits(x: Tensor) -> bool:
    batch, token, head, _ = x.stride()
    is_reached = not (batch | head) % 64 or batch * x.shape[0] + head * x.shape[2] < _REACH_OF_SMALL_STEPS
    return token < _TOKEN_STRIDE_LIMIT and is_reached


def loadable(x: Tensor) -> Tensor:
    """The first test is the quicker one, and settles nearly all calls."""
    is_plain = x.is_contiguous() and not x.data_ptr() % 16 and x.stride(1) in _PLAIN_TOKEN_STRIDES
    return x if is_plain else aligned(x, _fits)
