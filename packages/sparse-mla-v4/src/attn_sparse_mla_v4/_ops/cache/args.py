"""What the implementations receive. Each writes to the fields that are marked `Out`, and returns nothing."""

from typing import NamedTuple

import torch

from attn_core.plugin import Description, Out, OutRows, Rows, caches, checks
from attn_sparse_mla_v4 import _cache, _codecs
from attn_sparse_mla_v4._ops.checker import check_beside, rope_dim

INDEX_LAYOUTS = ("index-fp8", "index-mxfp4")
ALL_LAYOUTS = tuple(_codecs.CODECS)
INSERTED_LAYOUTS = tuple(name for name in _codecs.CODECS if name != "v3.2")


class Pages(NamedTuple):
    cache: torch.Tensor
    """[pages, P, bytes], or floats [pages, P, channels]."""
    channels: int
    layout: str
    """Empty for floats."""


def checked_cache(
    name: str,
    cache: torch.Tensor,
    first_name: str,
    first: torch.Tensor,
    layouts: tuple[str, ...],
    *,
    layout: str | None = None,
    plain: bool = False,
) -> Pages:
    """With `plain`, the cache may also hold floats."""
    check_beside(name, cache, (*caches.BYTES, *checks.FLOATS) if plain else caches.BYTES, first_name, first)
    if cache.dtype in caches.BYTES:
        found = _cache.codec_of(name, cache, layout, layouts).layout
        pages = Pages(cache.view(torch.uint8)[:, :, 0], found.channels, found.name)
    elif layout is None:
        _cache.check_pages(name, cache)
        pages = Pages(cache[:, :, 0], cache.shape[3], "")
    else:
        raise ValueError(f"layout is {layout!r}; for a cache of floats it takes None")
    if not cache.numel():
        raise ValueError(f"{name} has shape {tuple(cache.shape)}; it takes at least one row")
    if len(cache) > 1 and cache.stride(0) * cache.element_size() % 16:
        raise ValueError(f"{name} has strides {cache.stride()}; its pages must be a multiple of 16 bytes apart")
    return pages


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
    layout: str = ""
    """Empty where the cache itself tells."""

    def describe(self) -> Description:
        dims = {"channels": self.rows.shape[1], "rope_dim": rope_dim(self.cos_sin)}
        return Description("insert_rows", (self.rows,), dims, {"plain_cache_not_bf16": is_other_than_bf16(self.cache)})


class GatherArgs(NamedTuple):
    cache: Rows
    slots: torch.Tensor
    out: OutRows
    layout: str

    def describe(self) -> Description:
        return Description("gather_rows", (self.out,))


class GatherKeysArgs(NamedTuple):
    cache: Rows
    slots: torch.Tensor
    codes: OutRows
    scales: Out

    def describe(self) -> Description:
        return Description("gather_index_keys", (self.slots,))
