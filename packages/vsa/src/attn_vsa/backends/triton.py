"""The portable backend: launchers of the Triton kernels. Triton is imported at the first launch."""

import math

from torch import Tensor

from attn_core._custom_ops import empty_gradients, empty_results
from attn_core.plugin import backward_op, forward_op
from attn_vsa.backends.inversion import invert_lists
from attn_vsa.backends.layout import aligned

_LOG2_E = math.log2(math.e)


def _strided(x: Tensor) -> tuple[Tensor, int, int, int]:
    x = aligned(x)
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


@backward_op("attn_vsa::triton_backward")
def backward(
    grad_out: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor,
    indices: Tensor, counts: Tensor | None, block_lengths: Tensor | None, block_size: int, scale: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    from attn_vsa.backends.triton_kernels import backward as kernels
    from attn_vsa.backends.triton_kernels import tuning

    grad_q, grad_k, grad_v = empty_gradients(grad_out, out, lse, q, k, v)
    row_lse, row_delta = (lse.new_empty(q.shape[0], q.shape[2], q.shape[1]) for _ in range(2))
    operands = (*_strided(q), *_strided(k), *_strided(v), *_strided(grad_out))
    common = (row_lse, row_delta, *_lengths(block_lengths, indices), *_sizes(q, k), scale, scale * _LOG2_E)

    config = tuning.query_gradient(q, block_size)
    kernels.query_gradient[_grid(q, config["ROWS"])](
        *operands, out.contiguous(), lse.contiguous(), grad_q, *_lists(indices, counts), *common, **config
    )
    readers, starts = invert_lists(indices, counts, k.shape[2], -(-k.shape[1] // block_size))
    config = tuning.key_value_gradients(q, block_size)
    kernels.key_value_gradients[_grid(k, config["KEYS"])](
        *operands, grad_k, grad_v, readers, readers.shape[1], starts, *common, **config
    )
    return grad_q, grad_k, grad_v


@forward_op("attn_vsa::triton_forward", backward=backward)
def forward(
    q: Tensor, k: Tensor, v: Tensor,
    indices: Tensor, counts: Tensor | None, block_lengths: Tensor | None, block_size: int, scale: float, with_lse: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    from attn_vsa.backends.triton_kernels import forward as kernels
    from attn_vsa.backends.triton_kernels import tuning

    out, lse = empty_results(q, k, v)
    config = tuning.forward(q, block_size)
    kernels.forward[_grid(q, config["ROWS"])](
        *_strided(q), *_strided(k), *_strided(v), out, lse, *_lists(indices, counts), *_lengths(block_lengths, indices),
        *_sizes(q, k), scale * _LOG2_E, **config,
    )  # fmt: skip
    return out, lse
