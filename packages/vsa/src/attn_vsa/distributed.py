"""VSA over several GPUs by Ulysses: ranks trade their share of the tokens for a share of the heads, and back."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from attn_core._distributed import checked_together, process_group
from attn_core._ops import checks
from attn_vsa._attention import (
    checked_activations,
    checked_prefix,
    checked_tile,
    checked_topk,
    checked_triple,
    video_sparse_attention,
)

__all__ = ["ulysses_attention"]


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup | None) -> Tensor:
        ctx.way_back = (received, sent, group)
        result = x.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(result, x.contiguous(), received, sent, group)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(grad, *ctx.way_back), None, None, None


def _checked(
    q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, options: dict[str, Any], ranks: int
) -> tuple[list[Tensor], dict[str, object], int]:
    """The tensors to exchange, all that the ranks must agree on, and this rank's length."""
    q, k, v, gate = checked_activations(q, k, v, gate)
    if q.shape[2] % ranks or k.shape[2] % ranks:
        raise ValueError(f"q has {q.shape[2]} heads and k {k.shape[2]}; the {ranks} ranks must divide both")
    checked_topk(options["sparsity"], options["topk"], 1)
    checks.check_flag("deterministic", options["deterministic"])
    tensors = [q, k, v] if gate is None else [q, k, v, gate]
    facts = {
        **options,
        "grid": checked_triple("grid", options["grid"], 0),
        "tile": checked_tile("tile", options["tile"]),
        "prefix": checked_prefix(options["prefix"]),
        "scale": checks.checked_scale(options["scale"], q.shape[3]),
        "batch, heads and head_dim": [(x.shape[0], *x.shape[2:]) for x in tensors],
        "dtype": str(q.dtype),
        "the need for gradients": torch.is_grad_enabled() and any(x.requires_grad for x in tensors),
    }
    return tensors, facts, q.shape[1]


def ulysses_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    grid: Sequence[int],
    sparsity: float | None = None,
    topk: int | None = None,
    gate: Tensor | None = None,
    tile: Sequence[int] = (4, 4, 4),
    prefix: int | Sequence[int] = 0,
    scale: float | None = None,
    deterministic: bool = False,
    backend: str | None = None,
    group: dist.ProcessGroup | DeviceMesh | None = None,
    lengths: Sequence[int] | None = None,
) -> Tensor:
    """`video_sparse_attention` on a sequence that is sharded over a group. Every rank of it must call this.

    q, k, v, gate and the result are this rank's run of the sequence, [B, L_rank, H, D]. The runs follow each other
    in rank order and may have any lengths. `grid` and `prefix` describe the whole. The ranks must divide H and Hkv.

    Args:
        group: a process group or one-dimensional mesh; by default all ranks.
        lengths: each rank's L_rank. Without it the ranks first compare their arguments, so that all raise if one is
            at fault; on GPUs that waits for the device. With it they do not, and must pass matching arguments.
    """
    group = process_group(group)
    ranks = dist.get_world_size(group)
    options: dict[str, Any] = {
        "grid": grid,
        "sparsity": sparsity,
        "topk": topk,
        "tile": tile,
        "prefix": prefix,
        "scale": scale,
        "deterministic": deterministic,
        "backend": backend,
    }
    if lengths is None:
        tensors, lengths = checked_together(lambda: _checked(q, k, v, gate, options, ranks), group)
    else:
        tensors = _checked(q, k, v, gate, options, ranks)[0]
    length, lengths = tensors[0].shape[1], list(lengths)
    tokens = sum(checked_prefix(prefix)) + math.prod(grid)
    if len(lengths) != ranks or sum(lengths) != tokens or lengths[dist.get_rank(group)] != length:
        raise ValueError(
            f"the ranks' lengths are {lengths}, and q has {length} tokens here; it takes one length for each of the "
            f"{ranks} ranks, adding up to the {tokens} tokens of the grid {tuple(grid)} and any prefix"
        )

    # [ranks, L_rank, B, heads, D] goes out, and [L, B, heads, D] comes in, with all tensors' heads side by side.
    shares = [x.shape[2] // ranks for x in tensors]
    outgoing = torch.cat(
        [x.unflatten(2, (ranks, share)).permute(2, 1, 0, 3, 4) for x, share in zip(tensors, shares, strict=True)], dim=3
    )
    whole = (
        _AllToAll.apply(outgoing.flatten(0, 1), [length] * ranks, lengths, group).transpose(0, 1).split(shares, dim=2)
    )
    out = video_sparse_attention(whole[0], whole[1], whole[2], gate=None if gate is None else whole[3], **options)
    mine = _AllToAll.apply(out.transpose(0, 1), lengths, [length] * ranks, group)
    return mine.unflatten(0, (ranks, length)).permute(2, 1, 0, 3, 4).flatten(2, 3)
