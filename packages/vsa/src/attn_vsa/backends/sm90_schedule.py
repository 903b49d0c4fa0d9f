"""Cuts the query tiles into work items for the persistent Hopper kernel."""

from typing import NamedTuple

TILE = 64
WIDE = 3


class Schedule(NamedTuple):
    """The launch size, then the fields of `Schedule` in csrc/sm90/params.cuh."""

    blocks: int
    items: int
    wide_items: int
    tail_width: int
    tail_start: int


def schedule(flat_heads: int, q_length: int, multiprocessors: int) -> Schedule:
    """Use items of three tiles, which share the most loads, and narrower ones to fill the last wave.

    Eight tiles an SM then take 3 + 3 + 2 steps, not three waves of 3.
    """
    tiles = -(-q_length // TILE)
    tail_width = 1 if flat_heads * tiles <= multiprocessors else 2
    wide_per_head, narrow_per_head = -(-tiles // WIDE), -(-tiles // tail_width)
    all_wide = flat_heads * wide_per_head
    room = -(-all_wide // multiprocessors) * multiprocessors

    # Each narrow item beyond the room is removed by widening: whole heads first, then six tiles at
    # a time, which turns three narrow items into two wide ones.
    excess = flat_heads * narrow_per_head - room
    wide_items = tail_start = 0
    if excess > 0:
        heads, sixes = divmod(excess, narrow_per_head - wide_per_head)
        if 6 * sixes > tiles:
            heads, sixes = heads + 1, 0
        wide_items = heads * wide_per_head + 2 * sixes
        tail_start = heads * narrow_per_head + 3 * sixes
    items = wide_items + flat_heads * narrow_per_head - tail_start
    return Schedule(min(items, multiprocessors), items, wide_items, tail_width, tail_start)
