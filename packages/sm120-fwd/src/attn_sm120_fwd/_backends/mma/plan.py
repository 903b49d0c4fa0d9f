"""A mask as the kernels read it, and the classes of its tiles."""

from typing import NamedTuple, cast

import torch
from torch import Tensor

from attn_core import AttentionArgs, masks
from attn_core.plugin import load_image
from attn_sm120_fwd._backends.mma import tiling

DENSE, SLICES, INTERVALS, BLOCK_LISTS = range(1, 5)


class Encoded(NamedTuple):
    """csrc/attention/sm80/masks.cuh's `Mask`."""

    table: Tensor | None = None
    kind: int = 0
    block_queries: int = 1
    block_keys: int = 1


class Plan(NamedTuple):
    encoded: Encoded
    words: Tensor
    made_for: tuple[int, ...]


def encode(mask: Tensor | masks.Slices | masks.Intervals | masks.BlockLists, queries: int, keys: int) -> Encoded:
    if isinstance(mask, masks.Slices):
        types = torch.zeros_like(mask.q_ranges[:, :1]) if mask.types is None else mask.types[:, None]
        return Encoded(torch.cat([mask.q_ranges, mask.k_ranges, types], dim=1)[None, None], SLICES)
    if isinstance(mask, masks.Intervals):
        return Encoded(mask.bounds[(None,) * (4 - mask.bounds.ndim)][..., :queries].mT, INTERVALS)
    if isinstance(mask, masks.BlockLists):
        return Encoded(mask.listed(), BLOCK_LISTS, *mask.block_size)
    whole = mask[(None,) * (4 - mask.ndim)].expand(-1, -1, queries, keys)
    shared = (slice(1 if stride == 0 else None) for stride in whole.stride()[:2])
    return Encoded(whole[tuple(shared)], DENSE)


def cut_of(
    machine: tiling.Machine, q: Tensor, k: Tensor, table: Tensor | None, keys: int, packed: int = 0
) -> tiling.Cut:
    """Heads with masks of their own cannot share a tile."""
    group = q.shape[2] // k.shape[2]
    pack = 1 if table is not None and table.shape[1] > 1 else group
    return tiling.cut(machine, tuple(q.shape), pack, group, keys, packed)


def key_of(q: Tensor, k: Tensor, cut: tiling.Cut) -> tuple[int, ...]:
    """All that a plan depends on besides its mask: the last arguments of the plan kernel."""
    shape = tiling.TILINGS[cut.tiling]
    return q.shape[1], k.shape[1], shape.rows, shape.keys, cut.pack


def classify(table: Tensor, mask: Encoded, key: tuple[int, ...]) -> Tensor:
    queries, keys, tile_rows, tile_keys, pack = key
    sizes = -(-queries * pack // tile_rows), 2 * -(-keys // (32 * tile_keys))
    words = table.new_empty(*table.shape[:2], *sizes, dtype=torch.int32)
    with torch.cuda.device_of(table):
        load_image("attn_sm120_fwd", table.device).plan(table, words, *mask[1:], *key)
    return words


def plan_for(mask: Tensor | masks.Slices | masks.Intervals | masks.BlockLists, q: Tensor, k: Tensor) -> Plan:
    encoded = encode(mask, q.shape[1], k.shape[1])
    table = cast(Tensor, encoded.table)
    key = key_of(q, k, cut_of(tiling.machine_of(q.device), q, k, table, k.shape[1]))
    return Plan(encoded, classify(table, encoded, key), key)


def prepare_mask(mask: masks.Mask, q: Tensor, k: Tensor) -> masks.Prepared:
    """Checks the mask against q and k, and returns it as a `masks.Prepared`.

    The first `attention` call then plans it for all calls with the same shapes, such as a model's layers. Once the
    mask's tensors have been written to, it is planned anew.
    """
    AttentionArgs.checked(q, k, k, mask=mask)
    return mask if isinstance(mask, masks.Prepared) else masks.Prepared(mask)
