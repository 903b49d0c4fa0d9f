"""Rows into a cache."""

import torch
from torch import Tensor

from attn_core._ops import checks
from attn_core._ops.pages import scatter
from attn_core._ops.sparse_mla import layouts
from attn_core._ops.sparse_mla.arguments import check_number
from attn_sparse_mla_v4._cache import check_pages
from attn_sparse_mla_v4._codecs import BY_ROW_BYTES, CODECS
from attn_sparse_mla_v4.stages.arguments import INTEGERS, Arguments, check_beside, rope_dim
from attn_sparse_mla_v4.stages.registration import Stage
from attn_sparse_mla_v4.stages.rows.transform import check_hadamard, transformed

INDEX_SIZES = tuple(CODECS[name].layout.row_bytes for name in ("index-fp8", "index-mxfp4"))
V4_SIZES = (layouts.V4.row_bytes, *INDEX_SIZES)


def checked_cache(
    name: str, cache: Tensor, first_name: str, first: Tensor, *, sizes: tuple[int, ...] = V4_SIZES, plain: bool = False
) -> tuple[Tensor, int]:
    """The cache as [pages, P, bytes], or with `plain` also as [pages, P, channels]; and its channels."""
    check_beside(name, cache, (*layouts.BYTES, *checks.FLOATS) if plain else layouts.BYTES, first_name, first)
    is_bytes = cache.dtype in layouts.BYTES
    check_pages(name, cache, sizes if is_bytes else None)
    if not cache.numel():
        raise ValueError(f"{name} has shape {tuple(cache.shape)}; it takes at least one row")
    if len(cache) > 1 and cache.stride(0) * cache.element_size() % 16:
        raise ValueError(f"{name} has strides {cache.stride()}; its pages must be a multiple of 16 bytes apart")
    if is_bytes:
        return cache.view(torch.uint8)[:, :, 0], BY_ROW_BYTES[cache.shape[3].__index__()].layout.channels
    return cache[:, :, 0], cache.shape[3]


def is_other_than_bf16(cache: Tensor) -> bool:
    return cache.dtype not in (torch.uint8, torch.bfloat16)


def reference(
    cache: Tensor, slots: Tensor, rows: Tensor, gain: Tensor | None, positions: Tensor | None, cos_sin: Tensor | None,
    eps: float, hadamard: bool,
) -> None:  # fmt: skip
    is_changed = gain is not None or positions is not None or hadamard
    rows = transformed(rows, gain, eps, positions, cos_sin, hadamard) if is_changed else rows
    if cache.dtype != torch.uint8:
        scatter(cache, slots, rows.to(cache.dtype))
        return
    codec = BY_ROW_BYTES[cache.shape[2]]
    contents = codec.encode(rows.bfloat16() if is_changed else rows)
    for part, content in zip(codec.layout.parts(cache), contents, strict=True):
        scatter(part, slots, content)


INSERT_ROWS = Stage(
    "insert_rows", reference, writes=("cache",), aligned=("cache", "rows", "gain", "cos_sin"),
    dims={"channels": 512, "rope_dim": 64}, features=("plain_cache_not_bf16",),
)  # fmt: skip


def insert_rows(
    cache: Tensor,
    slots: Tensor,
    rows: Tensor,
    *,
    gain: Tensor | None = None,
    eps: float = 1e-6,
    positions: Tensor | None = None,
    cos_sin: Tensor | None = None,
    hadamard: bool = False,
    backend: str | None = None,
) -> None:
    """`write_cache` as one kernel, after any of three steps. Those run in fp32, and are rounded to bf16 once.

    Args:
        cache: Of the layout "v4", "index-fp8" or "index-mxfp4"; or floats, [pages, P, 1, channels].
        slots: int32 or int64 [T], all different. One out of range, such as -1, writes nothing.
        rows: [T, channels].
        gain: fp32 [channels]. Each row is first RMS-normalised with it.
        eps: The norm's.
        positions: int64 [T]. With `cos_sin`, the row's last channels are then rotated, as in `attn_core.QueryRope`.
        cos_sin: fp32 [positions, R].
        hadamard: A row of 128 channels then goes through the orthonormal Walsh-Hadamard transform.
        backend: Pins a backend by name.
    """
    checked = Arguments("rows", rows, checks.FLOATS)
    pages, channels = checked_cache("cache", cache, "rows", rows, plain=True)
    checked.rows("rows", rows, rows.dtype, ("T", channels))
    slots = checked.packed("slots", slots, INTEGERS, (len(rows),))
    gain = None if gain is None else checked.packed("gain", gain, torch.float32, (channels,))
    positions = checked.rotation(positions, cos_sin, len(rows), channels)
    check_number("eps", eps)
    check_hadamard("hadamard", hadamard, channels)
    forward = INSERT_ROWS.resolve(rows, backend, (channels, rope_dim(cos_sin)), (is_other_than_bf16(pages),))
    if len(rows):
        forward(pages, slots, rows, gain, positions, cos_sin, float(eps), hadamard)
