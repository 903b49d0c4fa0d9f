"""Video Sparse Attention as its three steps: pool, select and attend. The arguments have been checked."""

from typing import Any

import torch
from torch import Tensor

from attn_core import BlockSparseArgs
from attn_core.plugin import backend_for, checks, implements, resolve
from attn_vsa._ops.attend.args import AttendArgs
from attn_vsa._ops.pool.args import PoolArgs
from attn_vsa._ops.select.args import SelectArgs
from attn_vsa._ops.tiling import Blocks

# From this many elements of q on, the tiled copies are made for a part of the heads at a time.
_ELEMENTS_TO_SPLIT, _PARTS = 2**25, 4


def fine_backend(q: Tensor, k: Tensor, v: Tensor, block_size: int, deterministic: bool, backend: str | None) -> str:
    """The backend of `block_sparse_attention` for these tensors. An enclosing `explain` ends here."""
    checks.check_flag("deterministic", deterministic)
    args = BlockSparseArgs(
        q, k, v, q.new_empty(0, dtype=torch.int32), None, None, block_size, 1.0, False, deterministic
    )
    resolve(args, backend)
    return backend_for(args, backend)


def _step(args: PoolArgs | SelectArgs | AttendArgs, backend: str) -> Any:
    return resolve(args, backend if implements(backend, args.describe().op) else "reference")(args)


def _keeps_all(topk: int, blocks: Blocks) -> bool:
    """Without a guard, so that a traced `topk` needs no second graph."""
    is_all = topk == blocks.counts()[1] - blocks.prefix_blocks
    return (
        torch.fx.experimental.symbolic_shapes.statically_known_true(is_all)
        if torch.compiler.is_compiling()
        else bool(is_all)
    )


def _steps(args: AttendArgs, topk: int, adds_coarse: bool, backend: str) -> Tensor:
    keeps_all = _keeps_all(topk, args.blocks)
    if adds_coarse or not keeps_all:
        q_means, k_means, v_means = _step(
            PoolArgs(args.q, args.k, args.v if adds_coarse else None, args.blocks), backend
        )
        select = SelectArgs(
            q_means,
            k_means,
            v_means if adds_coarse else None,
            args.blocks.prefix_blocks,
            None if keeps_all else topk,
            args.scale,
        )
        indices, coarse = _step(select, backend)
        stage = {"coarse": coarse, "q_means": q_means, "k_means": k_means, "v_means": v_means} if adds_coarse else {}
        args = args._replace(indices=None if keeps_all else indices, **stage)
    return _step(args, backend)[0]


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
    backend: str | None = None,
) -> Tensor:
    """Each step runs on the backend of `block_sparse_attention` if that has it, and else on the step's reference."""
    chosen = fine_backend(q, k, v, blocks.size, deterministic, backend)
    steps = chosen if q.numel() and k.numel() and all(blocks.grid) else "reference"
    learns = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, gate))
    args = AttendArgs(
        q, k, v, gate, blocks, None, scale, None, None, None, None, learns, heads_first, deterministic, backend
    )
    is_fused = steps != "reference" and implements(steps, "vsa_attend")
    blocks, tiling = (blocks, None) if is_fused else blocks.padded(q.device)
    if tiling is None:
        return _steps(args, topk, adds_coarse, steps)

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
        outs.append(tiling.untile(_steps(args._replace(blocks=blocks, **tiled), topk, adds_coarse, steps)))
        del tiled
    return outs[0] if len(outs) == 1 else torch.cat(outs, dim=2)
