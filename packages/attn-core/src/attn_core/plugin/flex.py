"""`attention` through PyTorch's FlexAttention, compiled. A plugin offers it as "attn_core.plugin.flex:forward"."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from attn_core.plugin._tiles import TILE, tiled
from attn_core.plugin.softmax import join_sink

# Each mix of options is a graph of one function. Beyond its limit, Dynamo would leave the function unfused.
_MOST_GRAPHS = 256


def _visible_cells(
    is_visible: Callable[..., torch.Tensor], batch: int, heads: int, queries: int, keys: int, device: torch.device
) -> torch.Tensor:
    """Of each tile. The result has no batch or head axis unless the function uses that index."""
    b, h = (torch.arange(count, device=device) for count in (batch, heads))
    i, j = tiled(queries, device)[None, None, :, None, :, None], tiled(keys, device)[None, None, None, :, None, :]
    cells = is_visible(b.view(-1, 1, 1, 1, 1, 1), h.view(1, -1, 1, 1, 1, 1), i.int(), j.int())
    return torch.broadcast_tensors(cells, i, j)[0].sum((4, 5), dtype=torch.int32)


def _flex(*args: Any, **options: Any) -> Any:
    """It keeps our graphs apart from those that a user compiles of PyTorch's function."""
    return flex_attention(*args, **options)


@functools.cache
def _compiled(function: Callable[..., Any]) -> Any:
    compiled = torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS)(torch.compile(function))
    # A backward that reuses its saved tensors' memory would refuse `retain_graph=True`.
    return torch._functorch.config.patch(donated_buffer=False)(compiled)


def _fused(function: Callable[..., Any]) -> Any:
    """Each step is a graph of its own. In torch 2.11, a mask that reads tensors made in the same graph can be wrong."""
    return function if torch.compiler.is_compiling() else _compiled(function)


def _lists(flags: torch.Tensor) -> list[torch.Tensor]:
    """For partial and for full tiles: the number of flagged ones in each row, and their columns before the others."""
    counts, columns = flags.sum(4, dtype=torch.int32), flags.argsort(dim=4, descending=True, stable=True).int()
    return [counts[0], columns[0], counts[1], columns[1]]


def _block_mask(seen: Any, has_mod: bool) -> BlockMask | None:
    if seen.is_visible is None:
        return None
    (batch, queries, heads, _), keys = seen.q.shape, seen.k.shape[1]
    if has_mod:  # nothing is known of it but what it gives for each cell
        counts = _fused(_visible_cells)(seen.is_visible, batch, heads, queries, keys, seen.q.device)
        touched, full = counts > 0, counts == TILE * TILE
    else:
        touched, full = seen.tiles()
    if queries % TILE or keys % TILE:  # as in PyTorch's own block masks, a tile that overhangs is partial
        full[:, :, queries // TILE :] = full[..., keys // TILE :] = False
    flags = torch.stack([touched > full, full])
    lists: Any = (*_lists(flags), *_lists(flags.mT.contiguous()))
    return BlockMask((queries, keys), *lists, BLOCK_SIZE=(TILE, TILE), mask_mod=seen.is_visible)  # type: ignore[misc]


def forward(args: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Takes an `attn_core.AttentionArgs`."""
    q, softcap, score_mod, seen = args.q, args.softcap, args.score_mod, args.visibility()
    has_mod = args.mask_mod is not None
    key = ("flex", q.shape[1], args.k.shape[1], args.band)
    blocks = _block_mask(seen, True) if has_mod else args.planned(key, lambda: _block_mask(seen, False))
    cap = None if softcap is None else q.new_full((), softcap, dtype=torch.float32)
    slopes = None if args.alibi_slopes is None else args.alibi_slopes.contiguous()

    def changed(
        score: torch.Tensor, b: torch.Tensor, h: torch.Tensor, i: torch.Tensor, j: torch.Tensor
    ) -> torch.Tensor:
        if cap is not None:
            score = cap * (score / cap).tanh()
        if slopes is not None:
            score = score - slopes[seen.place(b, h, i, j)[0], h] * seen.ahead(b, h, i, j).abs()
        return score if score_mod is None else score_mod(score, *seen.place(b, h, i, j))

    is_plain = cap is None and slopes is None and score_mod is None
    # In torch 2.11, the kernel that it chooses for few queries gave a wrong lse under a window.
    out, aux = _fused(_flex)(
        seen.q.contiguous().transpose(1, 2),
        seen.k.contiguous().transpose(1, 2),
        seen.v.contiguous().transpose(1, 2),
        None if is_plain else changed,
        blocks,
        args.scale,
        enable_gqa=True,
        kernel_options={"FORCE_USE_FLEX_ATTENTION": True},
        return_aux=AuxRequest(lse=True),
    )
    if not torch.compiler.is_compiling() and (function := getattr(out.grad_fn, "_forward_cls", None)):
        function.metadata.bw_donated_idxs = []  # compiled without donation it is None, which PyTorch takes for some
    if not args.with_lse and args.sink is None:
        return out.transpose(1, 2).reshape(*q.shape[:3], -1).contiguous(), None
    out, lse = out.transpose(1, 2), aux.lse.transpose(1, 2)
    if args.sink is not None:
        share, lse = join_sink(lse, args.sink)
        out = (out * share).to(out.dtype)
    return out.reshape(*q.shape[:3], -1).contiguous(), lse.detach().reshape(q.shape[:3]).contiguous()
