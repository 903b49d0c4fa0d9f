"""For block-sparse kernels that check nothing: all that they would misread is taken out first."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from attn_backend_select._backends._layout import Results, in_pieces
from attn_core import BlockSparseArgs, masks


class Lists(NamedTuple):
    """Of one sequence with B H heads. A key block of zeros follows the last, and a list that is empty names it."""

    indices: Tensor
    counts: Tensor
    lengths: Tensor
    is_empty: Tensor
    """[B, Sq, H]."""
    is_key: Tensor
    """[Sk, 1, 1]."""


def lists_of(args: BlockSparseArgs) -> Lists:
    (size, indices), (queries, keys) = (args.block_size, args.indices), (args.q.shape[1], args.k.shape[1])
    blocks = -(-keys // size)
    lengths = (keys - size * torch.arange(blocks, dtype=torch.int32, device=indices.device)).clamp(max=size)
    lengths = lengths if args.block_lengths is None else lengths.minimum(args.block_lengths.clamp(min=0))
    is_used = (indices >= 0) & (indices < blocks) & (lengths[indices.clamp(0, blocks - 1)] > 0)
    used = is_used.sum(3, dtype=torch.int32)
    return Lists(
        indices.where(is_used, blocks).sort().values.flatten(0, 1)[None].contiguous(),
        used.clamp(min=1).flatten(0, 1)[None].contiguous(),
        pad(lengths, (0, 1), value=size),
        (used == 0).repeat_interleave(size, dim=2)[..., :queries].mT,
        (torch.arange(size, device=indices.device) < lengths[:, None]).flatten()[:keys, None, None],
    )


def blocked(x: Tensor, heads: int, tokens: int) -> Tensor:
    """A copy as [1, B H, tokens, D]."""
    batch, count, own, width = x.shape
    copy = x.new_empty(batch, own, heads // own, tokens, width)
    copy[..., :count, :], copy[..., count:, :] = x.transpose(1, 2)[:, :, None], 0
    return copy.view(1, -1, tokens, width)


def blocked_keys(args: BlockSparseArgs, lists: Lists) -> list[Tensor]:
    """k and v."""
    used = (x if args.block_lengths is None else x.where(lists.is_key, 0) for x in (args.k, args.v))
    return [blocked(x, args.q.shape[2], len(lists.lengths) * args.block_size) for x in used]


def unblocked(x: Tensor, like: Tensor) -> Tensor:
    return x[0, :, : like.shape[1]].unflatten(0, (len(like), -1)).transpose(1, 2)


def key_gradient(x: Tensor, k: Tensor, lists: Lists) -> Tensor:
    return unblocked(x, k).unflatten(2, (k.shape[2], -1)).sum(3).where(lists.is_key, 0).contiguous()


def attend(kernel: Callable[[BlockSparseArgs], tuple[Tensor, Tensor]], args: BlockSparseArgs) -> Results:
    """The kernel gets pieces of the call, whose lists have no counts."""

    def piece(q: Tensor, k: Tensor, v: Tensor, indices: Tensor) -> Results:
        out, lse = kernel(args._replace(q=q, k=k, v=v, indices=indices, counts=None))
        return out, lse.mT

    out, lse = in_pieces(piece, args.q, args.k, args.v, masks.BlockLists(args.indices, args.counts).listed())
    return out, None if lse is None else lse.mT.contiguous()
