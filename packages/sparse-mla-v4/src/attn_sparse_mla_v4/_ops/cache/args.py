"""What the implementations receive. Each writes to the fields that are marked `Out`, and returns nothing."""

from typing import NamedTuple

import torch

from attn_core.plugin import Description, Out, OutRows, Rows, caches, checks
from attn_sparse_mla_v4 import _cache, _codecs
from attn_sparse_mla_v4._ops.checker import check_beside, rope_dim

INDEX_SIZES = tuple(_codecs.CODECS[name].layout.row_bytes for name in ("index-fp8", "index-mxfp4"))
V4_SIZES = (caches.V4.row_bytes, *INDEX_SIZES)


def checked_cache(
    name: str,
    cache: torch.Tensor,
    first_name: str,
    first: torch.Tensor,
    *,
    sizes: tuple[int, ...] = V4_SIZES,
    plain: bool = False,
) -> tuple[torch.Tensor, int]:
    """The cache as [pages, P, bytes], or with `plain` also as [pages, P, channels]; and its channels."""
    check_beside(name, cache, (*caches.BYTES, *checks.FLOATS) if plain else caches.BYTES, first_name, first)
    is_bytes = cache.dtype in caches.BYTES
    _cache.check_pages(name, cache, sizes if is_bytes else None)
    if not cache.numel():
        raise ValueError(f"{name} has shape {tuple(cache.shape)}; it takes at least one row")
    if len(cache) > 1 and cache.stride(0) * cache.element_size() % 16:
        raise ValueError(f"{name} has strides {cache.stride()}; its pages must be a multiple of 16 bytes apart")
    if is_bytes:
        return cache.view(torch.uint8)[:, :, 0], _codecs.BY_ROW_BYTES[cache.shape[3].__index__()].layout.channels
    return cache[:, :, 0], cache.shape[3]


def is_other_than_bf16(cache: torch.Tensor) -> bool:
    return cache.dtype not in (torch.uint8, torch.bfloat16)


class InsertArgs(NamedTuple):
    cache: OutRows
    slots: torch.Tensor | None
    """Without them, row t goes to slot t."""
    rows: Rows
    gain: Rows | None
    positions: torch.Tensor | None
    cos_sin: Rows | None
    eps: float
    hadamard: bool

    def describe(self) -> Description:
        dims = {"channels": self.rows.shape[1], "rope_dim": rope_dim(self.cos_sin)}
        return Description("insert_rows", (self.rows,), dims, {"plain_cache_not_bf16": is_other_than_bf16(self.cache)})


class GatherArgs(NamedTuple):
    cache: Rows
    slots: torch.Tensor
    out: OutRows

    def describe(self) -> Description:
        return Description("gather_rows", (self.out,))


class GatherKeysArgs(NamedTuple):
    cache: Rows
    slots: torch.Tensor
    codes: OutRows
    scales: Out

    def describe(self) -> Description:
        return Description("gather_index_keys", (self.slots,))
