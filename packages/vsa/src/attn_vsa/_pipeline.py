"""Video Sparse Attention as its three steps: pool, select and attend. The arguments have been checked."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_core import BlockSparseArgs
from attn_core.plugin import backend_for, checks, implements, planned, resolve
from attn_vsa._ops.attend.args import AttendArgs
from attn_vsa._ops.pool.args import PoolArgs
from attn_vsa._ops.select.args import SelectArgs
from attn_vsa._ops.tiling import Blocks

# From this many elements of q on, the tiled copies are made for a part of the heads at a time.
_ELEMENTS_TO_SPLIT, _PARTS = 2**25, 4


def fine_backend(
    q: Tensor, k: Tensor, v: Tensor, block_size: int, deterministic: bool, backend: str | None, int8: bool = False
) -> str:
    """The backend of `block_sparse_attention` for these tensors. An enclosing `explain` ends here."""
    checks.check_flag("deterministic", deterministic)
    args = BlockSparseArgs(
        q, k, v, q.new_empty(0, dtype=torch.int32), None, None, block_size, 1.0, False, deterministic, int8
    )
    args.check_int8()
    resolve(args, backend)
    return backend_for(args, backend)


class _Steps(NamedTuple):
    pool: Callable[[PoolArgs], Any]
    select: Callable[[SelectArgs], Any]
    attend: Callable[[AttendArgs], Any]
    are_fused: bool  # they read the caller's token order


def _plan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_size: int,
    deterministic: bool,
    backend: str | None,
    int8: bool,
    has_video: bool,
) -> _Steps:
    """The steps run on the backend of `block_sparse_attention` if that has them, and else on their references."""
    chosen, blocks = fine_backend(q, k, v, block_size, deterministic, backend, int8), Blocks(block_size)
    name = chosen if has_video and q.numel() and k.numel() and implements(chosen, "vsa_attend") else "reference"
    means = q.new_empty(0, dtype=torch.float32)
    return _Steps(
        resolve(PoolArgs(q, k, v, blocks), name),
        resolve(SelectArgs(means, means, None, 0, None, 1.0), name),
        resolve(AttendArgs(q, k, v, None, blocks, None, 1.0), name),
        name != "reference",
    )


def _keeps_all(topk: int, blocks: Blocks) -> bool:
    """Without a guard, so that a traced `topk` needs no second graph."""
    is_all = topk == blocks.counts()[1] - blocks.prefix_blocks
    return (
        torch.fx.experimental.symbolic_shapes.statically_known_true(is_all)
        if torch.compiler.is_compiling()
        else bool(is_all)
    )


def _run(steps: _Steps, args: AttendArgs, topk: int, adds_coarse: bool) -> Tensor:
    q, k, v, blocks, scale = args.q, args.k, args.v, args.blocks, args.scale
    count = None if _keeps_all(topk, blocks) else topk
    if adds_coarse or count is not None:
        means = steps.pool(PoolArgs(q, k, v if adds_coarse else None, blocks))
        select = SelectArgs(means[0], means[1], means[2] if adds_coarse else None, blocks.prefix_blocks, count, scale)
        indices, coarse = steps.select(select)
        stage = {"coarse": coarse, "q_means": means[0], "k_means": means[1], "v_means": means[2]} if adds_coarse else {}
        args = args._replace(indices=None if count is None else indices, **stage)
    return steps.attend(args)[0]


def attend_blocks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor | None,
    blocks: Blocks,
    *,
    topk: int,
    scale: float,
    adds_coarse: bool,
    heads_first: bool = False,
    deterministic: bool = False,
    int8: bool = False,
    backend: str | None = None,
) -> Tensor:
    steps = planned(_plan, (q, k, v), (blocks.size, deterministic, backend, int8, all(blocks.grid)))
    learns = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, gate))
    args = AttendArgs(
        q, k, v, gate, blocks, None, scale, None, None, None, None, learns, heads_first, deterministic, backend, int8
    )
    if int8 and learns:
        raise ValueError("int8 is True, and gradients are needed; it has none, so call it under torch.no_grad()")
    blocks, tiling = (blocks, None) if steps.are_fused else blocks.padded(q.device)
    if tiling is None:
        return _run(steps, args, topk, adds_coarse)

    # Each reference would make tiled copies of its own, and of all heads at once.
    kv_heads = k.shape[2] if q.numel() < _ELEMENTS_TO_SPLIT else max(1, k.shape[2] // _PARTS)
    parts = [
        x.split(kv_heads * x.shape[2] // k.shape[2], dim=2) if kv_heads < k.shape[2] else (x,)
        for x in (q, k, v, gate)
        if x is not None
    ]
    outs = []
    for part in zip(*parts, strict=True):
        tiled: Any = {name: tiling.tile(x) for name, x in zip(("q", "k", "v", "gate"), part, strict=False)}
        outs.append(tiling.untile(_run(steps, args._replace(blocks=blocks, **tiled), topk, adds_coarse)))
        del tiled
    return outs[0] if len(outs) == 1 else torch.cat(outs, dim=2)
