"""The portable backend: launchers of the Triton kernels. Triton is imported at the first launch."""

import math

from torch import Tensor

from attn_core import BlockSparseArgs
from attn_core.plugin import custom_op
from attn_vsa._backends.layout import loadable
from attn_vsa._backends.triton import inversion, tuning

_LOG2_E = math.log2(math.e)


def _strided(x: Tensor) -> tuple[Tensor, int, int, int]:
    x = loadable(x)
    return x, x.stride(0), x.stride(1), x.stride(2)


def _lists(indices: Tensor, counts: Tensor | None) -> tuple[object, ...]:
    """An absent tensor is flagged at run time, with a stand-in pointer, so that it needs no other kernel."""
    present = indices if counts is None else counts
    return indices, *indices.stride()[:3], indices.shape[3], present, *present.stride()[:3], int(counts is not None)


def _lengths(block_lengths: Tensor | None, stand_in: Tensor) -> tuple[Tensor, int]:
    return (stand_in, 0) if block_lengths is None else (block_lengths, 1)


def _sizes(q: Tensor, k: Tensor) -> tuple[int, int, int, int]:
    return q.shape[1], k.shape[1], q.shape[2], k.shape[2]


def _grid(x: Tensor, rows: int) -> tuple[int]:
    return (x.shape[0] * x.shape[2] * -(-x.shape[1] // rows),)


def backward(args: BlockSparseArgs, grad_out: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    from attn_vsa._backends.triton.kernels import backward as kernels

    q, k, v, indices, counts, block_lengths, block_size, scale, *_ = args
    grad_q, grad_k, grad_v = args.empty_gradients()
    row_lse, row_delta = (lse.new_empty(q.shape[0], q.shape[2], q.shape[1]) for _ in range(2))
    operands = (*_strided(q), *_strided(k), *_strided(v), *_strided(grad_out))
    common = (row_lse, row_delta, *_lengths(block_lengths, indices), *_sizes(q, k), scale, scale * _LOG2_E)

    config = tuning.query_gradient(q, block_size)
    kernels.query_gradient[_grid(q, config["ROWS"])](
        *operands, out.contiguous(), lse.contiguous(), grad_q, *_lists(indices, counts), *common, **config
    )
    readers, starts = inversion.invert_lists(indices, counts, k.shape[2], -(-k.shape[1] // block_size))
    config = tuning.key_value_gradients(q, block_size)
    kernels.key_value_gradients[_grid(k, config["KEYS"])](
        *operands, grad_k, grad_v, readers, readers.shape[1], starts, *common, **config
    )
    return grad_q, grad_k, grad_v


@custom_op("attn_vsa::triton_forward", backward=backward)
def forward(args: BlockSparseArgs) -> tuple[Tensor, Tensor]:
    from attn_vsa._backends.triton.kernels import forward as kernels

    q, k, v, indices, counts, block_lengths, block_size, scale, *_ = args
    out, lse = args.empty_results()
    config = tuning.forward(q, block_size)
    kernels.forward[_grid(q, config["ROWS"])](
        *_strided(q),
        *_strided(k),
        *_strided(v),
        out,
        lse,
        *_lists(indices, counts),
        *_lengths(block_lengths, indices),
        *_sizes(q, k),
        scale * _LOG2_E,
        **config,
    )
    return out, lse
