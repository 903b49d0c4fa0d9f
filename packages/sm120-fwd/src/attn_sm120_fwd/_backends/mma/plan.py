"""A mask as the kernels read it, and the classes of its tiles."""

import contextlib
from typing import NamedTuple

import torch
from torch import Tensor

from attn_core import AttentionArgs, UnsupportedError, masks
from attn_core.plugin import backend_for, load_image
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
    versions: tuple[int, ...]
    """Of the mask's tensors, which PyTorch raises at each write in place."""


def _versions(mask: masks.Mask) -> tuple[int, ...] | None:
    """None where a write could go unnoticed: in inference tensors, and between the runs of a graph."""
    if torch.compiler.is_compiling() or torch.cuda.is_current_stream_capturing():
        return None
    tensors = [mask] if isinstance(mask, Tensor) else [x for x in vars(mask).values() if isinstance(x, Tensor)]
    return None if any(x.is_inference() for x in tensors) else tuple(x._version for x in tensors)


def current_plan(mask: masks.Mask | None, queries: int, keys: int) -> Plan | None:
    """The plan that came with the mask, if it was made for these lengths and for what the mask now holds."""
    if not isinstance(mask, masks.Prepared) or not isinstance(plan := mask.plan, Plan):
        return None
    return plan if _versions(mask.mask) == plan.versions and plan.made_for[:2] == (queries, keys) else None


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


def prepare_mask(mask: masks.Mask, q: Tensor, k: Tensor) -> masks.Prepared:
    """Classes the mask's tiles once, for all `attention` calls with these shapes of q and k, such as a model's layers.

    It does not wait for the device. With other shapes, on another backend, or once the mask's tensors have been
    written to, the result acts as the plain mask.
    """
    plain = mask.mask if isinstance(mask, masks.Prepared) else mask
    is_ours = False
    if not torch.compiler.is_compiling():
        with torch.no_grad(), contextlib.suppress(UnsupportedError):  # the call itself may pin another backend
            is_ours = backend_for(AttentionArgs.checked(q, k, k, mask=plain)) == "sm120.mma"
    if (
        not is_ours
        or not q.numel()
        or not k.numel()
        or (versions := _versions(plain)) is None
        or (encoded := encode(plain, q.shape[1], k.shape[1])).table is None
    ):
        return masks.Prepared(plain, None)
    key = key_of(q, k, cut_of(tiling.machine_of(q.device), q, k, encoded.table, k.shape[1]))
    return masks.Prepared(plain, Plan(encoded, classify(encoded.table, encoded, key), key, versions))
