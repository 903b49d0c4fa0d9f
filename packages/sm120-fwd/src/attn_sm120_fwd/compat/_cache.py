"""Appending to FlashAttention's KV cache. Nothing here waits for the device."""

import torch
from torch import Tensor

from attn_core._ops import checks
from attn_core._ops.pages import scatter


def check_rotary(cos: Tensor, sin: Tensor, q: Tensor) -> None:
    for name, table in (("rotary_cos", cos), ("rotary_sin", sin)):
        checks.check_tensor(name, table, checks.FLOATS, q.device)
        if table.ndim != 2 or table.shape != cos.shape or not table.numel() or 2 * table.shape[1] > q.shape[3]:
            raise ValueError(f"{name} has shape {tuple(table.shape)}; both take [positions, up to {q.shape[3] // 2}]")


def rotated(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turns the first channels of [B, S, H, D]."""
    if checks.reads_contents(positions):
        checks.check_range("the rotary position", positions, 0, len(cos) - 1)
    c, s = (table[positions.clamp(0, len(table) - 1)][:, :, None].float() for table in (cos, sin))
    pairs, axis = (
        x[..., : 2 * cos.shape[1]].float().unflatten(3, (-1, 2) if interleaved else (2, -1)),
        4 if interleaved else 3,
    )
    a, b = pairs.unbind(axis)
    turned = torch.stack([a * c - b * s, a * s + b * c], dim=axis).flatten(3)
    return torch.cat([turned.to(x.dtype), x[..., 2 * cos.shape[1] :]], dim=3)


def append(cache: Tensor, table: Tensor, positions: Tensor, new: Tensor) -> None:
    """A token for which the table has no page is dropped."""
    if not new.numel() or not cache.numel() or not table.numel():
        return
    columns = positions // cache.shape[1]
    pages = table.gather(1, columns.clamp(0, table.shape[1] - 1)).long()
    slots = (pages * cache.shape[1] + positions % cache.shape[1]).where((columns >= 0) & (columns < table.shape[1]), -1)
    scatter(cache, slots.flatten(), new.flatten(0, 1))
