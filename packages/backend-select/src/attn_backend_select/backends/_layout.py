"""The memory layout that the libraries' kernels load from."""

import torch
from torch import Tensor


def aligned(x: Tensor) -> Tensor:
    """x itself if its rows are distinct and start on 16-byte boundaries, else a copy."""
    step = 16 // x.element_size()
    is_usable = x.stride(-1) == 1 and (torch.compiler.is_compiling() or x.storage_offset() % step == 0)
    for stride in x.stride()[:-1]:
        is_usable = is_usable and stride > 0 and stride % step == 0
    return x if is_usable else x.clone(memory_format=torch.contiguous_format)
