"""Allocates paged caches, quantises rows into them, and reads rows back. Nothing here waits for the device."""

from collections.abc import Iterable

import torch
from torch import Tensor

from attn_core.plugin import caches, checks
from attn_sparse_mla_v4._codecs import CODECS, Codec


def allocate_cache(
    pages: int, page_size: int, layout: str = "v4", *, device: torch.device | str | int | None = None
) -> Tensor:
    """A cache of zeros: uint8 [pages, page_size, 1, bytes a row]. Slot n is row n % page_size of page n // page_size.

    `layout` is "v4" (512 channels in 584 bytes), "v3.2" (576 in 656), "index-fp8" (128 in 132), "index-mxfp4"
    (128 in 68), or one of 512 channels that every call must name again: "v3.2-no-rope", "v4.1" and "v4.1-split" (528
    bytes), "v4.1-fp4" and "v4.1-fp4-split" (288).
    Pages may be padded, so `clone` and `contiguous` can give a tensor that kernels refuse.
    """
    checks.check_count("pages", pages, 0)
    checks.check_count("page_size", page_size, 1)
    if not isinstance(layout, str) or layout not in CODECS:
        raise ValueError(f"layout is {layout!r}; it takes {checks.one_of(map(repr, CODECS))}")
    size, multiple = CODECS[layout].layout.row_bytes, CODECS[layout].page_multiple
    padded = torch.zeros(pages, -(-page_size * size // multiple) * multiple, dtype=torch.uint8, device=device)
    return padded[:, : page_size * size].unflatten(1, (page_size, 1, size))


def check_pages(name: str, cache: Tensor) -> None:
    if cache.ndim != 4 or cache.shape[2] != 1:
        raise ValueError(f"{name} has shape {tuple(cache.shape)}; it takes [pages, P, 1, channels]")
    _, rows, _, size = cache.shape
    if not caches.has_whole_pages(cache):
        raise ValueError(f"{name} has strides {cache.stride()}; it takes {rows * size} or more, then {size}, any and 1")


def codec_of(name: str, cache: Tensor, layout: str | None, accepted: Iterable[str] = CODECS) -> Codec:
    """Checks a cache of bytes, whose layout must be one of the accepted ones."""
    found = caches.layout_of(name, cache, "layout", layout, [CODECS[each].layout for each in accepted])
    check_pages(name, cache)
    return CODECS[found.name]


def _located(cache: Tensor, slots: Tensor, layout: str | None) -> tuple[Codec, Tensor]:
    """The cache's codec, and its bytes as [pages, P, bytes]."""
    checks.check_tensor("cache", cache, caches.BYTES, None)
    codec = codec_of("cache", cache, layout)
    checks.check_tensor("slots", slots, (torch.int32, torch.int64), None)
    if slots.device != cache.device:
        raise ValueError(f"slots is on device {slots.device}; it must be on the cache's, {cache.device}")
    return codec, cache.view(torch.uint8)[:, :, 0]


@torch.no_grad()
def write_cache(cache: Tensor, slots: Tensor, rows: Tensor, *, layout: str | None = None) -> None:
    """Quantise `rows`, [*slots.shape, channels], into distinct slots. One out of range, such as -1, writes nothing.

    `layout` is as in `allocate_cache`. It is needed for rows of 528 and 288 bytes.
    """
    codec, pages = _located(cache, slots, layout)
    checks.check_tensor("rows", rows, checks.FLOATS, None)
    shape = (*slots.shape, codec.layout.channels)
    if tuple(rows.shape) != shape or rows.device != cache.device:
        raise ValueError(f"rows has shape {tuple(rows.shape)}, on {rows.device}; it takes {shape}, on {cache.device}")
    if cache.numel() and slots.numel():
        codec.write(pages, slots.flatten(), rows.reshape(-1, shape[-1]))


def read_cache(cache: Tensor, slots: Tensor, *, layout: str | None = None) -> Tensor:
    """The rows that the slots stand for, bf16 [*slots.shape, channels]. A slot out of range gives zeros.

    `layout` is as in `write_cache`.
    """
    codec, pages = _located(cache, slots, layout)
    shape = (*slots.shape, codec.layout.channels)
    if not cache.numel() or not slots.numel():
        return torch.zeros(shape, dtype=torch.bfloat16, device=cache.device)
    return codec.layout.read(pages, slots.flatten()).view(shape)
