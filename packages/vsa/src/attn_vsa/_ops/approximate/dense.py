"""Dense attention, in the inputs' own precision, for those rows that need it."""

from typing import Any

import torch
from torch import Tensor

from attn_core import BlockSparseArgs
from attn_vsa._ops.approximate.args import ApproximateArgs
from attn_vsa._ops.approximate.steps import ROWS, Steps
from attn_vsa._ops.approximate.tokens import text_lengths

_BLOCK = 128
_SPLITS = 16  # of the keys, so that a few rows fill the GPU


def _keys(args: ApproximateArgs) -> tuple[Tensor, Tensor, Tensor | None]:
    """k and v with all padding at the end, and their blocks' lengths. With padding, `args` is one sample."""
    k, v = args.k, args.v
    if args.prefix_lengths is None and args.suffix_lengths is None:
        return k, v, None
    (prefix, suffix), token = text_lengths(args), torch.arange(k.shape[1], device=k.device)
    if args.prefix_lengths is not None:
        source = token.where(token < prefix, token + args.prefix - prefix).clamp(max=k.shape[1] - 1)
        k, v = k.index_select(1, source), v.index_select(1, source)
    return k, v, (prefix + args.video_tokens + suffix - token[::_BLOCK]).clamp(0, _BLOCK).int()


def exact_rows(steps: Steps[Any], args: ApproximateArgs, tokens: Tensor) -> Tensor:
    """fp32 [ROWS, H, D], for these tokens of one sample's video."""
    (k, v, lengths), heads, blocks = _keys(args), args.q.shape[2], -(-args.k.shape[1] // _BLOCK)
    splits = min(_SPLITS, blocks)
    lists = torch.arange(-(-blocks // splits) * splits, dtype=torch.int32, device=k.device).view(splits, -1)
    lists = lists.repeat_interleave(ROWS // _BLOCK, 0).expand(1, heads, -1, -1)
    q = args.video(args.q).index_select(1, tokens.repeat(splits))
    out, lse = steps.block_sparse(BlockSparseArgs(q, k, v, lists, None, lengths, _BLOCK, args.scale, True))
    return (out.view(splits, ROWS, heads, -1) * lse.view(splits, ROWS, heads, 1).softmax(0)).sum(0).float()


def every_row(steps: Steps[Any], args: ApproximateArgs) -> Tensor:
    if len(args.q) > 1 and (args.prefix_lengths is not None or args.suffix_lengths is not None):
        return torch.cat([every_row(steps, args.sample(number)) for number in range(len(args.q))])
    return dense_rows(steps, args, args.q.new_ones(args.q.shape[2], dtype=torch.bool))


def dense_rows(steps: Steps[Any], args: ApproximateArgs, is_dense: Tensor | None) -> Tensor:
    """An output that is right for the text, and for the heads that bool [H] flags."""
    q, blocks = args.q, -(-args.q.shape[1] // _BLOCK)
    counts = q.new_zeros(len(q), q.shape[2], blocks, dtype=torch.int32)
    if is_dense is not None:
        counts.masked_fill_(is_dense[:, None], blocks)
    if args.prefix:
        counts[..., : -(-args.prefix // _BLOCK)] = blocks
    if args.suffix:
        counts[..., (q.shape[1] - args.suffix) // _BLOCK :] = blocks
    (k, v, lengths), lists = _keys(args), torch.arange(blocks, dtype=torch.int32, device=q.device)
    lists = lists.expand(*counts.shape, -1)
    return steps.block_sparse(BlockSparseArgs(q, k, v, lists, counts, lengths, _BLOCK, args.scale))[0]
