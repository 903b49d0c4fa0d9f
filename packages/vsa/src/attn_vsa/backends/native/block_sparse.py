"""`block_sparse_attention` on the image of the device."""

import torch
from torch import Tensor

from attn_core._custom_ops import empty_gradients
from attn_core.plugin import backward_op, forward_op
from attn_vsa.backends.layout import aligned
from attn_vsa.backends.native import kernels


@backward_op("attn_vsa::sm90_backward")
def backward(
    grad_out: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor,
    indices: Tensor, counts: Tensor | None, block_lengths: Tensor | None, block_size: int, scale: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    pattern = kernels.Pattern(None, None, block_size, block_lengths, indices, counts, 0)
    grads, grad_out = empty_gradients(grad_out, out, lse, q, k, v), aligned(grad_out)
    statistics = kernels.row_statistics(grad_out, aligned(out), lse, pattern)
    kernels.differentiate(aligned(q), aligned(k), aligned(v), pattern, scale, grad_out, statistics, grads)
    return grads


@forward_op("attn_vsa::sm90_forward", backward=backward)
def forward(
    q: Tensor, k: Tensor, v: Tensor,
    indices: Tensor, counts: Tensor | None, block_lengths: Tensor | None, block_size: int, scale: float, with_lse: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    batch, queries, heads, head_dim = q.shape
    out = q.new_empty(batch, queries, heads, head_dim)
    lse = q.new_empty(batch, queries, heads, dtype=torch.float32) if with_lse else None
    pattern = kernels.Pattern(None, None, block_size, block_lengths, indices, counts, 0)
    kernels.attend(aligned(q), aligned(k), aligned(v), pattern, scale, out, lse)
    return out, out if lse is None else lse
