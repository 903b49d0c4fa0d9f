"""Cuts a call into work items, from its shapes alone. Kernels divide each query's real length among its splits."""

import functools
from typing import NamedTuple

import torch

from attn_core import SparseMlaArgs
from attn_core.plugin import caches, device_facts

_MOST_SPLITS = 64


class Tiling(NamedTuple):
    """One way in which a backend can cut a query."""

    heads: int
    """The most that an item has."""
    rows: int
    """Of a key tile."""
    tile_time: float
    """The microseconds of an SM that a tile takes."""
    resident: int = 1
    """Blocks that an SM holds."""
    sides: int = 1
    """Items that share the output's channels."""
    blocks: int = 1
    """That take an item together."""


class Schedule(NamedTuple):
    blocks: int
    group_heads: int
    splits: int
    partial_out: torch.Tensor | None
    """With several splits: fp32 [T, H, splits, 512]."""
    partial_statistics: torch.Tensor | None
    """fp32 [T, H, splits, 2]: lse and the largest logit, in base 2."""


def multiprocessors(device: torch.device) -> int:
    return device_facts(device).multiprocessors


@functools.lru_cache(maxsize=4096)
def best_cut(
    queries: int, heads: int, widths: tuple[int, ...], tilings: tuple[Tiling, ...], sms: int
) -> tuple[Tiling, int]:
    """The quickest tiling and number of splits, by a model fitted to FP8 decode on an H100."""

    def time(cut: tuple[Tiling, int]) -> float:
        tiling, splits = cut
        rounds = -(-_items(queries, heads, tiling) * splits // (sms // tiling.blocks))
        item = -(-_tiles(widths, tiling) // splits) * tiling.tile_time + 2 / tiling.sides
        if splits == 1:
            return rounds * item
        # An item writes its partial result, and the merge reads them all.
        written = min(heads, tiling.heads // tiling.blocks) / tiling.sides
        return rounds * (item + written / 22) + splits * (queries * heads / 1200 + 0.04)

    def most_splits(tiling: Tiling) -> int:
        return max(1, min(_tiles(widths, tiling), _MOST_SPLITS, 4 * sms // _items(queries, heads, tiling)))

    return min(((tiling, splits + 1) for tiling in tilings for splits in range(most_splits(tiling))), key=time)


def _items(queries: int, heads: int, tiling: Tiling) -> int:
    return queries * -(-heads // tiling.heads) * tiling.sides


def _tiles(widths: tuple[int, ...], tiling: Tiling) -> int:
    return sum(-(-width // tiling.rows) for width in widths)


def schedule(call: SparseMlaArgs, tilings: tuple[Tiling, ...]) -> Schedule:
    """For persistent kernels. `tilings` are in order of their heads."""
    (queries, heads, _), sms = call.q.shape, multiprocessors(call.q.device)
    # A merge would sum in an order that depends on the batch, occupy further SMs, and end all rows at once.
    if call.batch_invariant or call.max_sms or call.q_ready is not None or call.o_ready is not None:
        tiling, splits = next((tiling for tiling in tilings if tiling.heads >= heads), tilings[-1]), 1
    else:
        tiling, splits = best_cut(queries, heads, tuple(pool[1].shape[1] for pool in call.pools()), tilings, sms)
    resident = min(sms * tiling.resident, call.max_sms or sms * tiling.resident)
    blocks = min(_items(queries, heads, tiling) * splits, resident // tiling.blocks) * tiling.blocks
    if splits == 1:
        return Schedule(blocks, tiling.heads, 1, None, None)
    out, statistics = (
        call.q.new_empty(queries, heads, splits, size, dtype=torch.float32) for size in (caches.VALUE_DIM, 2)
    )
    return Schedule(blocks, tiling.heads, splits, out, statistics)
