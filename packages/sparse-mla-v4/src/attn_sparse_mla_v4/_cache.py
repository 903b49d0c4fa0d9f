"""Allocates paged caches, quantises rows into them, and reads rows back. Nothing here waits for the device."""

from collections.abc import Collection

import torch
from torch import Tensor

from attn_core.plugin import caches, checks
from attn_sparse_mla_v4._codecs import BY_ROW_BYTES, CODECS, Codec


def allocate_cache(
    pages: int, page_size: int, layout: str = "v4", *, device: torch.device | str | int | None = None
) -> Tensor:
    """A cache of zeros: uint8 [pages, page_size, 1, bytes a row]. Slot n is row n % page_size of page n // page_size.

    `layout` is "v4" (512 channels in 584 bytes), "v3.2" (576 in 656), "index-fp8" (128 in 132) or "index-mxfp4"
    (128 in 68). Pages may be padded, so `clone` and `contiguous` can give a tensor that kernels refuse.
    """
    checks.check_count("pages", pages, 0)
    checks.check_count("page_size", page_size, 1)
    if not isinstance(layout, str) or layout not in CODECS:
        raise ValueError(f"layout is {layout!r}; it takes {checks.one_of(map(repr, CODECS))}")
    size, multiple = CODECS[layout].layout.row_bytes, CODECS[layout].page_multiple
    padded = torch.zeros(pages, -(-page_size * size // multiple) * multiple, dtype=torch.uint8, device=device)
    return padded[:, : page_size * size].unflatten(1, (page_size, 1, size))


def check_pages(name: str, cache: Tensor, sizes: Collection[int] | None) -> None:
    """`sizes` are those that its last axis may have; None means any."""
    if cache.ndim != 4 or cache.shape[2] != 1 or (sizes is not None and cache.shape[3] not in sizes):
        last = "channels" if sizes is None else checks.one_of(sizes)
        raise ValueError(f"{name} has shape {tuple(cache.shape)}; it takes [pages, P, 1, {last}]")
    _, rows, _, size = cache.shape
    if not caches.has_whole_pages(cache):
        raise ValueError(f"{name} has strides {cache.stride()}; it takes {rows * size} or more, then {size}, any and 1")


def _located(cache: Tensor, slots: Tensor) -> tuple[Codec, tuple[Tensor, Tensor]]:
    """The cache's codec, and views of its data and scales."""
    checks.check_tensor("cache", cache, caches.BYTES, None)
    check_pages("cache", cache, BY_ROW_BYTES)
    checks.check_tensor("slots", slots, (torch.int32, torch.int64), None)
    if slots.device != cache.device:
        raise ValueError(f"slots is on device {slots.device}; it must be on the cache's, {cache.device}")
    codec = BY_ROW_BYTES[cache.shape[3]]
    return codec, codec.layout.parts(cache.view(torch.uint8)[:, :, 0])


@torch.no_grad()
def write_cache(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
    """Quantise `rows`, [*slots.shape, channels], into distinct slots. One out of range, such as -1, writes nothing."""
    codec, parts = _located(cache, slots)
    checks.check_tensor("rows", rows, checks.FLOATS, None)
    shape = (*slots.shape, codec.layout.channels)
    if tuple(rows.shape) != shape or rows.device != cache.device:
        raise ValueError(f"rows has shape {tuple(rows.shape)}, on {rows.device}; it takes {shape}, on {cache.device}")
    if cache.numel() and slots.numel():
        for part, content in zip(parts, codec.encode(rows.reshape(-1, shape[-1])), strict=True):
            caches.scatter(part, slots.flatten(), content)


def read_cache(cache: Tensor, slots: Tensor) -> Tensor:
    """The rows that the slots stand for, bf16 [*slots.shape, channels]. A slot out of range gives zeros."""
    codec, parts = _located(cache, slots)
    shape = (*slots.shape, codec.layout.channels)
    if not cache.numel() or not slots.numel():
        return torch.zeros(shape, dtype=torch.bfloat16, device=cache.device)
    return codec.decode(*(caches.gather(part, slots.flatten()) for part in parts)).view(shape)
