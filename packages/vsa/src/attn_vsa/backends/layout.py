"""The memory layout that the kernels load from."""

import torch
from torch import Tensor

# Offsets within one tile of up to 256 tokens are 32-bit.
_TOKEN_STRIDE_LIMIT = 2**31 // 256
# TMA reaches a batch's head by a 32-bit number of steps, which may be as small as 8 elements.
_REACH_OF_SMALL_STEPS = 2**31 * 8


def aligned(x: Tensor) -> Tensor:
    """x itself if each of its 16-bit rows is contiguous and starts on a 16-byte boundary, else a copy."""
    batch, token, head, channel = x.stride()
    if (
        channel == 1
        and not (batch | token | head) % 8
        and not x.data_ptr() % 16
        and token < _TOKEN_STRIDE_LIMIT
        and (not (batch | head) % 64 or batch * x.shape[0] + head * x.shape[2] < _REACH_OF_SMALL_STEPS)
    ):
        return x
    return torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x)
