"""Divides the work of Hopper's persistent kernels: query tiles into work items, and the backward into passes."""

from typing import NamedTuple

TILE, WIDE_TILE = 64, 128
FORWARD_CONSUMERS, QUERY_GRADIENT_CONSUMERS = 3, 2


class Schedule(NamedTuple):
    """The launch size, then the numbers that `Schedule` in csrc/block_sparse/sm90/params.cuh is made of."""

    blocks: int
    items: int
    lead_tiles: int
    wide_items: int
    tail_width: int
    tail_start: int


def schedule(consumers: int, flat_heads: int, tiles: int, lead_tiles: int, multiprocessors: int) -> Schedule:
    """Use items with a tile for every consumer, which share the most loads, and narrower ones to fill the last wave.

    With three consumers, eight tiles an SM then take 3 + 3 + 2 steps, not three waves of 3.
    """
    tiles -= lead_tiles
    tail_width = 1 if flat_heads * tiles <= multiprocessors else 2
    wide_per_head, narrow_per_head = -(-tiles // consumers), -(-tiles // tail_width)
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
    items = flat_heads * (-(-lead_tiles // consumers) + narrow_per_head) + wide_items - tail_start
    return Schedule(min(items, multiprocessors), items, lead_tiles, wide_items, tail_width, tail_start)


def one_pass_is_faster(sums: int, keys: int, listed: int) -> bool:
    """For a backward with `sums` elements of dq to a KV head, whose queries list `listed` of `keys` keys.

    Short lists do not repay zeroing and reading the fp32 sums. Sums that overflow L2 stay there only while many CTAs
    add to them at once, so the denser the lists, the more of them there may be.
    """
    return listed >= 1024 and sums * keys <= 2**26 * listed
