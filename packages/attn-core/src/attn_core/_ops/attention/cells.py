"""A mask as kernels with a `mask_mod` read it: a lookup of one cell, and the classes of its tiles.

Neither visits every cell of a structured mask, and neither waits for the device.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from attn_core._ops.attention import masks
from attn_core._ops.attention.common_masks import document_offsets, is_documents
from attn_core.plugin._tiles import TILE, Tiles, tiled

Mod = Callable[..., Tensor]

_MOST_COMPARED = 4  # intervals of a row. More are stored as a bit for each cell.


class Cells(NamedTuple):
    is_visible: Mod
    """Takes indices (b, h, i, j), which broadcast."""
    tiles: Callable[[], Tiles]
    by_batch: bool
    by_head: bool


def _cells(tables: list[Tensor], look_up: Mod, tiles: Callable[[], Tiles]) -> Cells:
    """`look_up(tables, lead, i, j)` reads `table[(*lead, i)]`. The tables lose a batch or head axis of one element."""
    by_batch, by_head = (size > 1 for size in tables[0].shape[:2])
    own = [x[slice(None) if by_batch else 0, slice(None) if by_head else 0].contiguous() for x in tables]
    return Cells(lambda b, h, i, j: look_up(own, (b,) * by_batch + (h,) * by_head, i, j), tiles, by_batch, by_head)


def _of_tensor(mask: Tensor, queries: int, keys: int) -> Cells:
    table = mask[tuple(slice(1 if stride == 0 else None) for stride in mask.stride()[:2])]

    def tiles() -> Tiles:
        cut = pad(table, (0, -keys % TILE, 0, -queries % TILE)).unflatten(3, (-1, TILE)).unflatten(2, (-1, TILE))
        return Tiles(cut.any(5).any(3), cut.all(5).all(3))

    return _cells([table], lambda own, lead, i, j: own[0][(*lead, i, j)], tiles)


def _of_block_lists(mask: masks.BlockLists, queries: int, keys: int) -> Cells:
    (height, width), listed = mask.block_size, mask.listed().long()
    count = -(-keys // width)
    table = listed.new_zeros(*listed.shape[:3], count + 1, dtype=torch.bool)
    table.scatter_(3, listed.where((listed >= 0) & (listed < count), count), True)

    def tiles() -> Tiles:
        """By the number of listed blocks among those that a tile overlaps."""
        found, area = table, listed.new_ones(())
        for axis, length, size in ((3, keys, width), (2, queries, height)):
            first, last = (tiled(length, table.device)[:, at] // size for at in (0, -1))
            sums = found.cumsum(axis, dtype=torch.int32)
            found = sums.index_select(axis, last) - sums.index_select(axis, first) + found.index_select(axis, first)
            area = area * (last + 1 - first).view(-1, *[1] * (3 - axis))
        return Tiles(found > 0, found == area)

    return _cells([table], lambda own, lead, i, j: own[0][(*lead, i // height, j // width)], tiles)


def _intervals(mask: masks.Slices | masks.Intervals, queries: int) -> tuple[Tensor, Tensor]:
    """As `masks.intervals_of`, but a query of `masks.documents` has only its own document's."""
    if not isinstance(mask, masks.Slices) or not is_documents(mask):
        return masks.intervals_of(mask, slice(0, queries))
    offsets = document_offsets(mask)
    end = torch.arange(1, queries + 1, dtype=torch.int32, device=offsets.device)[None, None, :, None]
    # A query before the first document or after the last gets an empty interval.
    padded, own = torch.cat([offsets[:1], offsets, offsets[-1:]]), torch.searchsorted(offsets, end)
    lows, highs = padded[own], padded[own + 1]
    return lows, highs if mask.types is None else highs.minimum(end)


def disjoint_intervals(mask: masks.Slices | masks.Intervals, queries: int, keys: int) -> tuple[Tensor, Tensor]:
    """Low and high bounds, int64 [B or 1, H or 1, Sq, N], which rise along a row and lie within the keys."""
    lows, highs = _intervals(mask, queries)
    lows, order = lows.long().clamp(0, keys).sort()
    highs = highs.gather(3, order).clamp(max=keys).maximum(lows).cummax(3).values
    return lows.maximum(pad(highs, (1, 0))[..., :-1]), highs


def _of_few_intervals(lows: Tensor, highs: Tensor, keys: int, starts_at_0: bool) -> Cells:
    """Each bound that is looked up slows FlexAttention's backward, so a first one that is known to be 0 is not."""

    def tiles() -> Tiles:
        bounds = torch.stack([lows, highs.where(lows < highs, 0)])
        if overhang := -lows.shape[2] % TILE:
            bounds = pad(bounds, (0, 0, 0, overhang))
        low, high = bounds.unflatten(3, (-1, 1, TILE))
        edges = torch.arange(0, keys + TILE, TILE, dtype=low.dtype, device=low.device)[:, None, None]
        first, end = edges[:-1], edges[1:]
        return Tiles(((low < end) & (high > first)).any((4, 5)), ((low <= first) & (high >= end)).any(5).all(4))

    def look_up(own: list[Tensor], lead: tuple[Tensor, ...], i: Tensor, j: Tensor) -> Tensor:
        below = [j < bounds[(*lead, i)] for bounds in own]
        result = below[0] if starts_at_0 else below[1] & ~below[0]
        for n in range(1 if starts_at_0 else 2, len(own), 2):
            result = result | below[n + 1] & ~below[n]
        return result

    columns = [x for pair in zip(lows.unbind(3), highs.unbind(3), strict=True) for x in pair]
    return _cells(columns[starts_at_0:], look_up, tiles)


def _of_many_intervals(lows: Tensor, highs: Tensor, keys: int) -> Cells:
    """They are disjoint."""

    def rows_within(first: Tensor, end: Tensor) -> Tensor:
        """For each tile, how many intervals of its rows span it."""
        spans = (lows < highs) & (first < end)
        first, end, counts = (
            pad(x, (0, 0, 0, -x.shape[2] % TILE)).unflatten(2, (-1, TILE)).flatten(3) for x in (first, end, spans.int())
        )
        steps = counts.new_zeros(*counts.shape[:3], -(-keys // TILE) + 1)
        return steps.scatter_add_(3, first, counts).scatter_add_(3, end, -counts).cumsum(3)[..., :-1]

    def tiles() -> Tiles:
        touched = rows_within(lows // TILE, (highs + TILE - 1) // TILE) > 0
        return Tiles(touched, rows_within((lows + TILE - 1) // TILE, highs // TILE) == TILE)

    # Words of 32 keys. A bound sets or clears all bits from its own on, which is a sum of two steps along the row.
    words = lows.new_zeros(*lows.shape[:3], keys // 32 + 2, dtype=torch.int32)
    for bounds, sign in ((lows, 1), (highs, -1)):
        from_here = (-1 << bounds % 32).int()
        words.scatter_add_(3, bounds // 32, sign * from_here).scatter_add_(3, bounds // 32 + 1, sign * ~from_here)
    table = words.cumsum_(3).view(torch.uint8)  # a tile of wider elements would overflow FlexAttention's shared memory
    return _cells([table], lambda own, lead, i, j: own[0][(*lead, i, j >> 3)] >> (j & 7) & 1 == 1, tiles)


def cells_of(mask: masks.Plain, queries: int, keys: int) -> Cells:
    if isinstance(mask, Tensor):
        return _of_tensor(mask[(None,) * (4 - mask.ndim)].expand(-1, -1, queries, keys), queries, keys)
    if isinstance(mask, masks.BlockLists):
        return _of_block_lists(mask, queries, keys)
    count = mask.bounds.shape[-2] // 2 + 1 if isinstance(mask, masks.Intervals) else len(mask.q_ranges)
    if 0 < count <= _MOST_COMPARED or is_documents(mask):
        return _of_few_intervals(*_intervals(mask, queries), keys, isinstance(mask, masks.Intervals))
    return _of_many_intervals(*disjoint_intervals(mask, queries, keys), keys)
