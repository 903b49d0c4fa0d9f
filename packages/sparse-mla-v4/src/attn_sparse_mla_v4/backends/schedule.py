"""Cuts a call into work items, from its shapes alone. Kernels divide each query's real length among its splits."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from attn_core import _device
from attn_core._ops.sparse_mla.call import MlaCall
from attn_core._ops.sparse_mla.options import VALUE_DIM

# Costs, as the number of selected rows that take as long: starting and ending an item, writing and reading
# back a partial result of 64 heads, and launching the merge.
_ITEM, _PARTIAL, _MERGE = 128, 128, 160
_MOST_SPLITS = 64


class Schedule(NamedTuple):
    blocks: int
    splits: int
    partial_out: Tensor | None
    """With several splits: fp32 [T, H, splits, 512]."""
    partial_statistics: Tensor | None
    """fp32 [T, H, splits, 2]: lse and the largest logit, in base 2."""


def multiprocessors(device: torch.device) -> int:
    return _device.query(device).multiprocessors


@functools.lru_cache(maxsize=4096)
def best_splits(items: int, heads: int, tiles: int, tile_rows: int, workers: int) -> int:
    def cost(splits: int) -> float:
        item = -(-tiles // splits) * tile_rows + _ITEM + (splits > 1) * _PARTIAL * heads / 64
        return -(-items * splits // workers) * item + (splits > 1) * _MERGE

    return min(range(1, max(1, min(tiles, _MOST_SPLITS, 4 * workers // items)) + 1), key=cost)


def schedule(call: MlaCall, group_heads: int, tile_rows: int) -> Schedule:
    """For a persistent kernel whose items have up to `group_heads` heads."""
    rows, heads, _ = call.q.shape
    items, workers = rows * -(-heads // group_heads), multiprocessors(call.q.device)
    # A merge would sum in an order that depends on the batch, occupy further SMs, and end all rows at once.
    if call.batch_invariant or call.max_sms or call.q_ready is not None or call.o_ready is not None:
        return Schedule(min(items, workers, call.max_sms or workers), 1, None, None)

    tiles = sum(-(-indices.shape[1] // tile_rows) for _, indices, _ in call.pools())
    splits = best_splits(items, min(heads, group_heads), tiles, tile_rows, workers)
    if splits == 1:
        return Schedule(min(items, workers), 1, None, None)
    out, statistics = (call.q.new_empty(rows, heads, splits, size, dtype=torch.float32) for size in (VALUE_DIM, 2))
    return Schedule(min(items * splits, workers), splits, out, statistics)
