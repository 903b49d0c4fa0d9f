"""`block_sparse_attention`: each block of queries sees the key blocks that it lists."""

from collections.abc import Callable
from typing import Any, Literal, overload

import torch
from torch import Tensor

from attn_core._dispatch.choice import planned
from attn_core._ops.block_sparse import reference
from attn_core._ops.block_sparse.args import BlockSparseArgs
from attn_core.plugin import checks, resolve


def _plan(*arguments: Any) -> tuple[Callable[..., Any], tuple[Any, ...] | None]:
    """The implementation; and the record's options, if calls that look like this one need no more checks."""
    args = BlockSparseArgs.checked(*arguments[:-1])
    forward = resolve(args, arguments[-1])
    is_ready = all(x is None or (x.dtype == torch.int32 and x.stride(-1) == 1) for x in arguments[3:6])
    options = (args.block_size, args.scale, args.with_lse, args.deterministic, args.int8)
    return (
        forward if args.indices.numel() and args.k.numel() else reference.forward,
        options if is_ready and not checks.checks_contents() else None,
    )


@overload
def block_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    counts: Tensor | None = ...,
    *,
    block_size: int = ...,
    block_lengths: Tensor | None = ...,
    scale: float | None = ...,
    return_lse: Literal[False] = ...,
    deterministic: bool = ...,
    int8: bool = ...,
    backend: str | None = ...,
) -> Tensor: ...
@overload
def block_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    counts: Tensor | None = ...,
    *,
    block_size: int = ...,
    block_lengths: Tensor | None = ...,
    scale: float | None = ...,
    return_lse: Literal[True],
    deterministic: bool = ...,
    int8: bool = ...,
    backend: str | None = ...,
) -> tuple[Tensor, Tensor]: ...
def block_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    counts: Tensor | None = None,
    *,
    block_size: int = 64,
    block_lengths: Tensor | None = None,
    scale: float | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    int8: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention in which each block of queries sees only the key blocks that it lists, under one softmax.

    Args:
        q: [B, Sq, H, D], cut into Nq = ceil(Sq / block_size) blocks.
        k: [B, Sk, Hkv, D], cut into Nk blocks. Hkv divides H; query head h reads head h // (H / Hkv).
        v: the same shape as k.
        indices: int32 or int64 [B, H, Nq, M], each query block's key blocks in any order. An entry outside
            0 to Nk - 1, such as -1, is ignored. A block listed twice counts twice.
        counts: [B, H, Nq], how many entries of each list are used; by default all M.
        block_size: 64, 128 or 256.
        block_lengths: [Nk], how many leading keys of each block are valid, from 0; by default all.
            The other keys and values may hold anything, NaN included, and their gradient is 0.
        scale: multiplies the scores; by default D ** -0.5.
        return_lse: also return the natural log of each softmax's denominator, fp32 [B, Sq, H], without gradient.
        deterministic: use only a backend whose results and gradients have the same bits in every run.
        int8: for inference, compute the scores from q and k rounded to 8 bits. The output is then off by about 1%,
            and on Hopper long lists at D = 128 take up to a tenth less time. The reference does not round.
        backend: the implementation to use; by default the best that accepts the call.

    Returns:
        [B, Sq, H, D] in q's dtype. A query that sees nothing gives 0, with an lse of -inf.
    """
    tensors = (*checks.autocast_qkv(q, k, v), indices, counts, block_lengths)
    forward, options = planned(_plan, tensors, (block_size, scale, return_lse, deterministic, int8, backend))
    if options is None:
        out, lse = forward(BlockSparseArgs.checked(*tensors, block_size, scale, return_lse, deterministic, int8))
    else:
        out, lse = forward(BlockSparseArgs(*tensors, *options))
    return (out, lse) if return_lse else out
