"""Tensors as the runs of arguments that the kernels take."""

import math

from torch import Tensor

from attn_vsa._backends.layout import loadable

LOG2_E = math.log2(math.e)


def strided(x: Tensor) -> tuple[Tensor, int, int, int]:
    x = loadable(x)
    return x, x.stride(0), x.stride(1), x.stride(2)


def lists(indices: Tensor, counts: Tensor | None) -> tuple[object, ...]:
    """An absent tensor is flagged at run time, with a stand-in pointer, so that it needs no other kernel."""
    present = indices if counts is None else counts
    return indices, *indices.stride()[:3], indices.shape[3], present, *present.stride()[:3], int(counts is not None)


def lengths(block_lengths: Tensor | None, stand_in: Tensor) -> tuple[Tensor, int]:
    return (stand_in, 0) if block_lengths is None else (block_lengths, 1)


def sizes(q: Tensor, k: Tensor) -> tuple[int, int, int, int]:
    return q.shape[1], k.shape[1], q.shape[2], k.shape[2]


def grid(x: Tensor, rows: int) -> tuple[int]:
    return (x.shape[0] * x.shape[2] * -(-x.shape[1] // rows),)
