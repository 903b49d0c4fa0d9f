"""All that hides keys in `attention`, as one function of indices, for kernels that take a mask or a `mask_mod`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from attn_core._ops.attention.cells import Mod, cells_of
from attn_core._ops.attention.masks import Mask, plain, planned
from attn_core._ops.attention.sequences import Sequences, Tokens, laid_out
from attn_core.plugin._tiles import Tiles, tiled


class Visibility(NamedTuple):
    """The functions take indices (b, h, i, j) into these q and k, which broadcast."""

    q: Tensor
    k: Tensor
    v: Tensor
    is_visible: Mod | None
    by_batch: bool
    """Whether `is_visible` depends on b."""
    by_head: bool
    place: Callable[..., tuple[Tensor, Tensor, Tensor, Tensor]]
    """The indices within a sequence, as a user's mod takes them."""
    ahead: Mod
    """How far the key lies after the query's position."""
    tiles: Callable[[], Tiles]
    """The classes of the tiles under all but the `mask_mod`."""


class _Axis(NamedTuple):
    """[B, S], about queries or keys."""

    sequence: Tensor
    within: Tensor
    """The index in its sequence, or 0 for an unused token."""
    from_end: Tensor
    group: Tensor
    """A query sees only the keys of its own."""


def _axis(tokens: Tokens, is_used: Tensor, no_group: int) -> _Axis:
    sequence = tokens.sequence.contiguous()
    return _Axis(sequence, tokens.index * is_used, tokens.index - tokens.length, sequence.where(is_used, no_group))


def _tiles_within(of_i: Tensor, of_j: Tensor, low: Tensor | int, high: Tensor | int) -> Tiles:
    """For cells that are visible where `of_j - of_i` is from low to high. Both are [B or 1, tiles, TILE]."""
    least_i, most_i = of_i[:, None, :, None].aminmax(dim=4)
    least_j, most_j = of_j[:, None, None].aminmax(dim=4)
    least, most = least_j - most_i, most_j - least_i
    return Tiles((most >= low) & (least <= high), (least >= low) & (most <= high))


def visibility(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None,
    left: int,
    right: int,
    sequences: Sequences | None,
    mask_mod: Mod | None = None,
) -> Visibility:
    """With `sequences`, the tensors are copies of one batch size in which unused tokens are zeros."""
    rows = columns = None
    if sequences is not None:
        q, k, v, queries, keys, is_key = laid_out(q, k, v, sequences)
        rows, columns = _axis(queries, queries.is_used, -1), _axis(keys, is_key, -2)
    # Numbers are held in tensors, so that other lengths need no other kernel.
    shift = q.new_full((), k.shape[1] - q.shape[1], dtype=torch.int32)
    lengths, device = (q.shape[1], k.shape[1]), q.device
    cells = None if mask is None else planned(mask, ("cells", *lengths), lambda: cells_of(plain(mask), *lengths))
    has_band, span = left >= 0 or right >= 0, q.shape[1] + k.shape[1]
    low, high = (
        q.new_full((), sign * (span if side < 0 else min(side, span)), dtype=torch.int32) if has_band else sign * span
        for sign, side in ((-1, left), (1, right))
    )

    def place(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        if rows is None or columns is None:
            return b, h, i, j
        return rows.sequence[b, i], h, rows.within[b, i], columns.within[b, j]

    def positions(b: Tensor, i: Tensor, j: Tensor) -> tuple[Tensor, Tensor]:
        return (i + shift, j) if rows is None or columns is None else (rows.from_end[b, i], columns.from_end[b, j])

    def ahead(b: Tensor, _h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        of_i, of_j = positions(b, i, j)
        return of_j - of_i

    def is_visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        tests = []
        if has_band:
            of_i, of_j = positions(b, i, j)
            tests += [of_j >= of_i + low, of_j <= of_i + high]
        if rows is not None and columns is not None:
            tests.append(rows.group[b, i] == columns.group[b, j])
        if cells is not None:
            tests.append(cells.is_visible(b, h, i, j))
        if mask_mod is not None:
            tests.append(mask_mod(*place(b, h, i, j)))
        result = tests[0]
        for test in tests[1:]:
            result = result & test
        return result

    def tiles() -> Tiles:
        parts = [] if cells is None else [cells.tiles()]
        if parts and not has_band and rows is None:
            return parts[0]
        i, j = (tiled(count, device) for count in lengths)
        if rows is not None and columns is not None:
            parts.append(_tiles_within(rows.group[:, i], columns.group[:, j], 0, 0))
            parts.append(_tiles_within(rows.from_end[:, i], columns.from_end[:, j], low, high))
        else:
            parts.append(_tiles_within(i[None] + shift, j[None], low, high))
        return parts[0] if len(parts) == 1 else parts[0] & parts[1]

    hides = has_band or sequences is not None or cells is not None or mask_mod is not None
    by_batch = (cells is not None and cells.by_batch) or sequences is not None or mask_mod is not None
    by_head = (cells is not None and cells.by_head) or mask_mod is not None
    return Visibility(q, k, v, is_visible if hides else None, by_batch, by_head, place, ahead, tiles)
