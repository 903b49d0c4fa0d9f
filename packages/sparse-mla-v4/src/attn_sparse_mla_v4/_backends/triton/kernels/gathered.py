"""What the kernels for training share.

Heads are [T, H, D] and rows [N, D], both with a last stride of 1. `indices` are contiguous [T, M], with -1 for no row.
"""

import triton
import triton.language as tl

from attn_core.plugin.triton import Float, Int, Ptr, kernel


@triton.jit
def places(parts: Int, SIZE: tl.constexpr) -> tuple[Int, Int]:
    """The program's query, and its run of SIZE along an axis that has so many. A query's programs are neighbours."""
    return (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts * SIZE + tl.arange(0, SIZE)


@triton.jit
def load_heads(x: Ptr, head_stride: Int, head: Int, heads: Int, channel: Int) -> Float:
    return tl.load(x + head[:, None].to(tl.int64) * head_stride + channel, head[:, None] < heads, 0)


@triton.jit
def load_rows(rows: Ptr, row_stride: Int, slot: Int, channel: Int) -> Float:
    return tl.load(rows + slot[:, None].to(tl.int64) * row_stride + channel, slot[:, None] >= 0, 0)


@kernel(())
def add_in_order(
    terms: Ptr, order: Ptr, starts: Ptr, sums: Ptr, DIM: tl.constexpr, CHANNELS: tl.constexpr, TERMS: tl.constexpr
) -> None:
    """Adds to row n of `sums` the rows of `terms` that `order` lists from starts[n] to starts[n + 1]."""
    row, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    start, end = tl.load(starts + row), tl.load(starts + row + 1)
    if start == end:
        return
    total = tl.zeros([TERMS, CHANNELS], tl.float32)
    for first in range(start, end, TERMS):
        place = first + tl.arange(0, TERMS)
        term = tl.load(order + place, place < end, -1)[:, None]
        total += tl.load(terms + term * DIM + channel, (term >= 0) & (channel < DIM), 0).to(tl.float32)
    sums += row * DIM + channel
    tl.store(sums, tl.load(sums, channel < DIM) + tl.sum(total, 0), channel < DIM)
