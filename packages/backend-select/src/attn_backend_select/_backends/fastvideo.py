"""The distribution fastvideo-kernel. Its kernels check nothing, so all that they would misread is taken out first."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from attn_backend_select._backends import _layout
from attn_core import BlockSparseArgs, masks
from attn_core.plugin import Call, custom_op, stand_ins

_from_indices, _cuda_backward, _cuda_kernels = (
    stand_ins.original("fastvideo_kernel.block_sparse_attn", name)
    for name in ("block_sparse_attn_from_indices", "block_sparse_attn_backward_sm90", "_get_sm90_ops")
)
_BLOCK = 64


def lacks_backward(call: Call) -> Iterator[str]:
    if call.needs_grad and not all(_cuda_kernels()):
        yield "gradients are needed, and its CUDA kernels do not load"


class _Lists(NamedTuple):
    """Of one sequence with B H heads. A key block of zeros follows the last, and a list that is empty names it."""

    indices: Tensor
    counts: Tensor
    lengths: Tensor
    is_empty: Tensor
    """[B, Sq, H]."""


def _lists(q: Tensor, k: Tensor, indices: Tensor, block_lengths: Tensor | None) -> _Lists:
    blocks = -(-k.shape[1] // _BLOCK)
    lengths = (k.shape[1] - _BLOCK * torch.arange(blocks, dtype=torch.int32, device=k.device)).clamp(max=_BLOCK)
    lengths = lengths if block_lengths is None else lengths.minimum(block_lengths.clamp(min=0))
    is_used = (indices >= 0) & (indices < blocks) & (lengths[indices.clamp(0, blocks - 1)] > 0)
    used = is_used.sum(3, dtype=torch.int32)
    is_empty = (used == 0).repeat_interleave(_BLOCK, dim=2)[..., : q.shape[1]].mT
    indices = indices.where(is_used, blocks).sort().values
    return _Lists(
        indices.flatten(0, 1)[None], used.clamp(min=1).flatten(0, 1)[None], pad(lengths, (0, 1), value=_BLOCK), is_empty
    )


def _blocked(x: Tensor, heads: int, blocks: int) -> Tensor:
    """[1, B H, whole blocks, D]."""
    x = x.repeat_interleave(heads // x.shape[2], dim=2) if x.shape[2] < heads else x
    return pad(x.transpose(1, 2), (0, 0, 0, blocks * _BLOCK - x.shape[1])).flatten(0, 1)[None].contiguous()


def _unblocked(x: Tensor, like: Tensor) -> Tensor:
    return x[0, :, : like.shape[1]].unflatten(0, (len(like), -1)).transpose(1, 2)


def _is_key(k: Tensor, lists: _Lists) -> Tensor:
    return (torch.arange(_BLOCK, device=k.device) < lists.lengths[:, None]).flatten()[: k.shape[1], None, None]


def _arguments(q: Tensor, k: Tensor, v: Tensor, lists: _Lists, gain: float, q_blocks: int) -> tuple[Tensor, ...]:
    """Its scale is always D ** -0.5, so q takes the rest."""
    heads, blocks, added = q.shape[2], len(lists.lengths), q_blocks - lists.counts.shape[2]
    return (
        _blocked(q if math.isclose(gain, 1) else q * gain, heads, q_blocks),
        *(_blocked(x.where(_is_key(k, lists), 0), heads, blocks) for x in (k, v)),
        pad(lists.indices, (0, 0, 0, added), value=blocks - 1).contiguous(),
        pad(lists.counts, (0, added), value=1).contiguous(),
        lists.lengths,
    )


def _backward(args: BlockSparseArgs, grad_out: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v, indices, _, block_lengths, _, scale, *_ = args
    lists, gain = _lists(q, k, indices, block_lengths), scale * q.shape[3] ** 0.5
    # Its inverted lists have a place for each query block, which lists that repeat a block could overflow.
    listed = lists.indices[0].flatten(1).long()
    columns = listed.new_zeros(len(listed), len(lists.lengths)).scatter_add_(1, listed, torch.ones_like(listed))
    q_blocks = max(indices.shape[2], int(columns[:, :-1].max()))
    *qkv, indices, counts, lengths = _arguments(q, k, v, lists, gain, q_blocks)

    lse = lse.nan_to_num(neginf=0)[..., None] * -(q.shape[3] ** 0.5)
    out, lse, grad_out = (_blocked(x, q.shape[2], q_blocks) for x in (out, lse, grad_out))
    dq, dk, dv = _cuda_backward(grad_out, *qkv, out, lse, indices, counts, lengths)
    dk, dv = (_unblocked(x, k).unflatten(2, (k.shape[2], -1)).sum(3).where(_is_key(k, lists), 0) for x in (dk, dv))
    return (_unblocked(dq, q) * gain).contiguous(), dk.contiguous(), dv.contiguous()


@custom_op("attn_backend_select::fastvideo", backward=_backward)
def _forward(args: BlockSparseArgs) -> tuple[Tensor, Tensor]:
    q, k, v, indices, _, block_lengths, _, scale, *_ = args
    lists, root = _lists(q, k, indices, block_lengths), q.shape[3] ** 0.5
    with torch.no_grad():
        out, lse = _from_indices(*_arguments(q, k, v, lists, scale * root, indices.shape[2]))
    lse = lse[..., 0] / -root if lse.ndim == 4 else lse * math.log(2)  # of its CUDA kernel, or of Triton
    return _unblocked(out, q).contiguous(), _unblocked(lse, q).where(~lists.is_empty, -torch.inf).contiguous()


def forward(args: BlockSparseArgs) -> _layout.Results:
    def piece(q: Tensor, k: Tensor, v: Tensor, indices: Tensor) -> _layout.Results:
        out, lse = _forward(args._replace(q=q, k=k, v=v, indices=indices, counts=None))
        return out, lse.mT

    indices = masks.BlockLists(args.indices, args.counts, (_BLOCK, _BLOCK)).listed()
    out, lse = _layout.in_pieces(piece, args.q, args.k, args.v, indices)
    return out, None if lse is None else lse.mT.contiguous()
