"""The distribution fastvideo-kernel."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from attn_backend_select._backends import _layout
from attn_backend_select._backends._block_lists import (
    Lists,
    attend,
    blocked,
    blocked_keys,
    key_gradient,
    lists_of,
    unblocked,
)
from attn_core import BlockSparseArgs
from attn_core.plugin import Call, custom_op, stand_ins

_from_indices, _cuda_backward, _cuda_kernels = (
    stand_ins.original("fastvideo_kernel.block_sparse_attn", name)
    for name in ("block_sparse_attn_from_indices", "block_sparse_attn_backward_sm90", "_get_sm90_ops")
)
_BLOCK = 64


def lacks_backward(call: Call) -> Iterator[str]:
    if call.needs_grad and not all(_cuda_kernels()):
        yield "gradients are needed, and its CUDA kernels do not load"


def _arguments(args: BlockSparseArgs, lists: Lists, gain: float, q_blocks: int) -> tuple[Tensor, ...]:
    """Its scale is always D ** -0.5, so q takes the rest."""
    q, added = args.q, q_blocks - lists.counts.shape[2]
    return (
        blocked(q if math.isclose(gain, 1) else q * gain, q.shape[2], q_blocks * _BLOCK),
        *blocked_keys(args, lists),
        pad(lists.indices, (0, 0, 0, added), value=len(lists.lengths) - 1).contiguous(),
        pad(lists.counts, (0, added), value=1).contiguous(),
        lists.lengths,
    )


def _backward(args: BlockSparseArgs, grad_out: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    q, k, lists, gain = args.q, args.k, lists_of(args), args.scale * args.q.shape[3] ** 0.5
    # Its inverted lists have a place for each query block, which lists that repeat a block could overflow.
    listed = lists.indices[0].flatten(1).long()
    columns = listed.new_zeros(len(listed), len(lists.lengths)).scatter_add_(1, listed, torch.ones_like(listed))
    q_blocks = max(args.indices.shape[2], int(columns[:, :-1].max()))
    *qkv, indices, counts, lengths = _arguments(args, lists, gain, q_blocks)

    lse = lse.nan_to_num(neginf=0)[..., None] * -(q.shape[3] ** 0.5)
    out, lse, grad_out = (blocked(x, q.shape[2], q_blocks * _BLOCK) for x in (out, lse, grad_out))
    dq, dk, dv = _cuda_backward(grad_out, *qkv, out, lse, indices, counts, lengths)
    return (unblocked(dq, q) * gain).contiguous(), key_gradient(dk, k, lists), key_gradient(dv, k, lists)


@custom_op("attn_backend_select::fastvideo", backward=_backward)
def _forward(args: BlockSparseArgs) -> tuple[Tensor, Tensor]:
    q, lists, root = args.q, lists_of(args), args.q.shape[3] ** 0.5
    with torch.no_grad():
        out, lse = _from_indices(*_arguments(args, lists, args.scale * root, args.indices.shape[2]))
    lse = lse[..., 0] / -root if lse.ndim == 4 else lse * math.log(2)  # of its CUDA kernel, or of Triton
    return unblocked(out, q).contiguous(), unblocked(lse, q).where(~lists.is_empty, -torch.inf).contiguous()


def forward(args: BlockSparseArgs) -> _layout.Results:
    return attend(_forward, args)
