"""Folds the rows that a query selects into its softmax."""

import triton
import triton.language as tl

from attn_core.plugin.triton import Float, Int, Ptr
from attn_sparse_mla_v4._backends.triton.kernels.panels import Panels
from attn_sparse_mla_v4._backends.triton.kernels.rows import load_rows, widened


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
    LAYOUT: tl.constexpr,
    KEYS: tl.constexpr,
    HAS_FP8: tl.constexpr,
) -> tuple[Panels, Float, Float]:
    """Folds in those of the tiles from `first_tile` to `last_tile` that the list has."""
    first_tile, length = tl.maximum(first_tile, 0), tl.minimum(length, last_tile * KEYS)
    slot = _slots(indices, length, first_tile, KEYS)
    for tile in tl.range(first_tile, tl.cdiv(length, KEYS), disable_licm=True):
        # The scores need the slots in other threads, and reading them again takes fewer registers than keeping them.
        valid = _slots(indices, length, tile, KEYS) < slots
        stored = load_rows(cache, page_stride, row_stride, page_rows, slots, slot, DIM, LAYOUT)
        slot, scores = _slots(indices, length, tile + 1, KEYS), tl.zeros([top.shape[0], KEYS], tl.float32)
        # Widening a part only when it is due saves registers, but costs a barrier.
        keys: Panels = ()
        for part in tl.static_range(len(q)):
            keys += (widened(stored, part, DIM, LAYOUT, q[0].dtype, HAS_FP8),)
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
