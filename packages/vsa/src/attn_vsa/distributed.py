"""VSA over several GPUs by Ulysses: ranks trade their share of the tokens for a share of the heads, and back."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from attn_core.plugin import checks, custom_op, distributed
from attn_vsa._attention import (
    checked_activations,
    checked_prefix,
    checked_tile,
    checked_topk,
    checked_triple,
    video_sparse_attention,
)
from attn_vsa._pipeline import fine_backend

__all__ = ["ulysses_attention"]

_OPTIONS = ("grid", "sparsity", "topk", "tile", "prefix", "scale", "deterministic", "backend")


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
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor | None,
    options: dict[str, Any],
    lengths: Sequence[int] | None,
    ranks: int,
) -> tuple[list[Tensor], dict[str, Any]]:
    """The tensors to exchange, and the checked options. It raises for all that the call could after the exchange."""
    q, k, v, gate = checked_activations(q, k, v, gate)
    if q.shape[2] % ranks or k.shape[2] % ranks:
        raise ValueError(f"q has {q.shape[2]} heads and k {k.shape[2]}; the {ranks} ranks must divide both")
    if lengths is not None and not (isinstance(lengths, Sequence) and all(checks.is_int(x) for x in lengths)):
        raise ValueError(f"lengths is {lengths!r}; it takes None, or an int for each of the {ranks} ranks")
    checked_topk(options["sparsity"], options["topk"], 1)
    options = {
        **options,
        "grid": checked_triple("grid", options["grid"], 0),
        "tile": checked_tile("tile", options["tile"]),
        "prefix": checked_prefix(options["prefix"]),
        "scale": checks.checked_scale(options["scale"], q.shape[3]),
    }
    fine_backend(q, k, v, math.prod(options["tile"]), options["deterministic"], options["backend"])
    return [q, k, v] if gate is None else [q, k, v, gate], options


def _needs_gradients(tensors: list[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def _agreed_lengths(
    check: Callable[[], tuple[list[Tensor], dict[str, Any], bool]],
    given: Sequence[int] | None,
    group: dist.ProcessGroup,
) -> tuple[list[Tensor], list[int]]:
    """The checked tensors and each rank's length. Either all ranks return, or all raise."""

    def describe() -> tuple[tuple[list[Tensor], dict[str, Any]], dict[str, object], int]:
        tensors, options, needs_gradients = check()
        facts = {
            **options,
            "lengths": None if given is None else list(given),
            "batch, heads and head_dim": [(x.shape[0], *x.shape[2:]) for x in tensors],
            "dtype": str(tensors[0].dtype),
            "the kind of device": tensors[0].device.type,
            "the need for gradients": needs_gradients,
        }
        return (tensors, options), facts, tensors[0].shape[1]

    (tensors, options), lengths = distributed.checked_together(describe, group)
    if given is not None and list(given) != lengths:
        raise ValueError(f"lengths is {list(given)}; it takes the numbers of tokens that the ranks' q have, {lengths}")
    if sum(lengths) != (tokens := sum(options["prefix"]) + math.prod(options["grid"])):
        raise ValueError(
            f"the ranks' lengths are {lengths}; it takes lengths adding up to the {tokens} tokens of the grid "
            f"{options['grid']} and any prefix"
        )
    return tensors, lengths


@custom_op("attn_vsa::agree", fake=lambda q, *_: q.new_zeros(()), tags=[torch.Tag.cudagraph_unsafe])
def _agree(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor | None,
    grid: Sequence[int],
    sparsity: float | None,
    topk: int | None,
    tile: Sequence[int],
    prefix: Sequence[int],
    scale: float,
    deterministic: bool,
    backend: str | None,
    needs_gradients: bool,
    lengths: Sequence[int],
    group_name: str,
) -> Tensor:
    """The comparison inside a compiled graph, where it must run at every call too. It returns a zero."""
    values = tuple(grid), sparsity, topk, tuple(tile), tuple(prefix), scale, deterministic, backend
    checked = [x for x in (q, k, v, gate) if x is not None], dict(zip(_OPTIONS, values, strict=True)), needs_gradients
    _agreed_lengths(lambda: checked, lengths, torch._C._distributed_c10d._resolve_process_group(group_name))  # type: ignore[arg-type]
    return q.new_zeros(())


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
    The ranks first compare their arguments on the host, and all raise if one is at fault.

    Args:
        group: a process group or one-dimensional mesh; by default all ranks.
        lengths: each rank's L_rank, which `torch.compile` needs to trace the call. It is checked.
    """
    group = distributed.process_group(group)
    ranks = dist.get_world_size(group)
    options: dict[str, Any] = dict(
        zip(_OPTIONS, (grid, sparsity, topk, tile, prefix, scale, deterministic, backend), strict=True)
    )

    def check() -> tuple[list[Tensor], dict[str, Any], bool]:
        tensors, checked = _checked(q, k, v, gate, options, lengths, ranks)
        return tensors, checked, _needs_gradients(tensors)

    if torch.compiler.is_compiling() and lengths is not None:
        (tensors, checked, needs_gradients), counts = check(), list(lengths)
        described: list[Any] = [*[*tensors, None][:4], *checked.values(), needs_gradients, counts, group.group_name]
        # Adding the zero keeps the comparison in the graph, and ahead of the exchange.
        tensors[0] = tensors[0] + _agree(*described)
    else:
        tensors, counts = _agreed_lengths(check, lengths, group)
    length = tensors[0].shape[1]

    # [ranks, L_rank, B, heads, D] goes out, and [L, B, heads, D] comes in, with all tensors' heads side by side.
    shares = [x.shape[2] // ranks for x in tensors]
    outgoing = torch.cat(
        [x.unflatten(2, (ranks, share)).permute(2, 1, 0, 3, 4) for x, share in zip(tensors, shares, strict=True)], dim=3
    )
    whole = (
        _AllToAll.apply(outgoing.flatten(0, 1), [length] * ranks, counts, group).transpose(0, 1).split(shares, dim=2)
    )
    out = video_sparse_attention(whole[0], whole[1], whole[2], gate=None if gate is None else whole[3], **options)
    mine = _AllToAll.apply(out.transpose(0, 1), counts, [length] * ranks, group)
    return mine.unflatten(0, (ranks, length)).permute(2, 1, 0, 3, 4).flatten(2, 3)
