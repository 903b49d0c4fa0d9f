"""Reads the rows that a query selects, in any layout, and folds them into its softmax."""

import triton
import triton.language as tl

from attn_core.plugin.triton import Float, Int, Ptr
from attn_sparse_mla_v4._backends.triton.kernels.numbers import from_bf16, from_e4m3, scale_of, through_bf16
from attn_sparse_mla_v4._backends.triton.kernels.panels import Panels, joined


@triton.jit
def selected(lengths: Ptr, tokens: Int, request_stride: Int, token_stride: Int, width: Int, row: Int) -> Int:
    if lengths is not None:
        width = tl.maximum(
            tl.minimum(width, tl.load(lengths + row // tokens * request_stride + row % tokens * token_stride)), 0
        )
    return width


@triton.jit
def _slots(indices: Ptr, length: Int, tile: Int, KEYS: tl.constexpr) -> Int:
    """Unsigned, so that a negative slot is too large."""
    position = tile * KEYS + tl.arange(0, KEYS)
    return tl.load(indices + position, position < length, -1).to(tl.uint32)


@triton.jit
def _load_rows(
    cache: Ptr, page_stride: Int, row_stride: Int, page_rows: Int, slots: Int, slot: Int, DIM: tl.constexpr
) -> Panels:
    """Each panel as it is stored, and then any scales. Rows that are not valid are zeros, and are not read."""
    slot, page_rows = slot[:, None], tl.cast(page_rows, tl.uint32)
    valid, channel = slot < slots, tl.arange(0, 64)[None, :]
    page, row = cache + (slot // page_rows).to(tl.int64) * page_stride, (slot % page_rows).to(tl.int64)
    stored: Panels = ()
    if cache.dtype.element_ty != tl.uint8:
        for panel in tl.static_range(DIM // 64):
            stored += (tl.load(page + row * row_stride + channel + 64 * panel, valid, 0.0, cache_modifier=".cg"),)
    else:
        source = page + row * (576 if DIM == 512 else 656)
        # Eight channels a thread, as in the bf16 panel, so that all can be joined in registers.
        for panel in tl.static_range(DIM // 64 - 1):
            stored += (tl.load(tl.max_contiguous(source + channel + 64 * panel, [1, 8]), valid, 0),)
        stored += (tl.load((source + (448 if DIM == 512 else 528)).to(tl.pointer_type(tl.uint16)) + channel, valid, 0),)
        if DIM == 512:
            stored += (
                tl.load((page + page_rows.to(tl.int64) * 576 + row * 8).to(tl.pointer_type(tl.int64)), valid, 0),
            )
        else:
            for block in tl.static_range(4):
                stored += (tl.load((source + 512).to(tl.pointer_type(tl.float32)) + block, valid, 0.0),)
    return stored


@triton.jit
def _panel(stored: Panels, PANEL: tl.constexpr, DIM: tl.constexpr, DTYPE: tl.constexpr, HAS_FP8: tl.constexpr) -> Float:
    x = stored[PANEL]
    if x.dtype == tl.uint16:
        x = from_bf16(x, DTYPE)
    elif x.dtype == tl.uint8:
        if DIM == 512:
            x = (from_e4m3(x, HAS_FP8) * scale_of(stored[8] >> 8 * PANEL & 255)).to(DTYPE)
        else:
            x = through_bf16(from_e4m3(x, HAS_FP8) * stored[9 + PANEL // 2], DTYPE)
    return x


@triton.jit
def _part(stored: Panels, PART: tl.constexpr, DIM: tl.constexpr, DTYPE: tl.constexpr, HAS_FP8: tl.constexpr) -> Float:
    """A half of the first 512 channels, or the ninth panel."""
    panels: Panels = ()
    for panel in tl.static_range(4 * PART, min(4 * PART + 4, DIM // 64)):
        panels += (_panel(stored, panel, DIM, DTYPE, HAS_FP8),)
    return joined(panels) if PART < 2 else panels[0]


@triton.jit
def _add(results: Panels, factor: Float, weights: Float, values: Panels, FIRST: tl.constexpr) -> Panels:
    added: Panels = ()
    for half in tl.static_range(len(results)):
        added += (tl.dot(weights, values[FIRST + half], results[half] * factor[:, None]),)
    return added


@triton.jit
def attend_pool(
    results: Panels,
    top: Float,
    total: Float,
    q: Panels,
    scale_log2: Float,
    side: Int,
    cache: Ptr,
    page_stride: Int,
    row_stride: Int,
    page_rows: Int,
    slots: Int,
    indices: Ptr,
    length: Int,
    first_tile: Int,
    last_tile: Int,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
    HAS_FP8: tl.constexpr,
) -> tuple[Panels, Float, Float]:
    """Folds in those of the tiles from `first_tile` to `last_tile` that the list has."""
    first_tile, length = tl.maximum(first_tile, 0), tl.minimum(length, last_tile * KEYS)
    slot = _slots(indices, length, first_tile, KEYS)
    for tile in tl.range(first_tile, tl.cdiv(length, KEYS), disable_licm=True):
        # The scores need the slots in other threads, and reading them again takes fewer registers than keeping them.
        valid = _slots(indices, length, tile, KEYS) < slots
        stored = _load_rows(cache, page_stride, row_stride, page_rows, slots, slot, DIM)
        slot, scores = _slots(indices, length, tile + 1, KEYS), tl.zeros([top.shape[0], KEYS], tl.float32)
        # Widening a part only when it is due saves registers, but costs a barrier.
        keys: Panels = ()
        for part in tl.static_range(len(q)):
            keys += (_part(stored, part, DIM, q[0].dtype, HAS_FP8),)
            if cache.dtype.element_ty == tl.uint8:
                scores = tl.dot(q[part], keys[part].T, scores)
        if cache.dtype.element_ty != tl.uint8:
            for part in tl.static_range(len(q)):
                scores = tl.dot(q[part], keys[part].T, scores)
        logits = tl.where(valid[None, :], scores * scale_log2[:, None], float("-inf"))
        new_top = tl.maximum(top, tl.max(logits, 1))
        weights, factor = tl.exp2(logits - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * factor + tl.sum(weights, 1)
        weights = weights.to(q[0].dtype)
        if side == 0:
            results = _add(results, factor, weights, keys, 0)
        else:
            results = _add(results, factor, weights, keys, 2 - len(results))
    return results, top, total
