"""Reads the rows that a query selects, in any layout, and folds them into its softmax."""

import triton
import triton.language as tl

from attn_core._triton import Float, Int, Ptr
from attn_sparse_mla_v4.backends.triton_kernels.numbers import from_e4m3, scale_of, through_bf16


@triton.jit
def selected(lengths: Ptr, tokens: Int, request_stride: Int, token_stride: Int, width: Int, row: Int) -> Int:
    if lengths is not None:
        width = tl.maximum(
            tl.minimum(width, tl.load(lengths + row // tokens * request_stride + row % tokens * token_stride)), 0
        )
    return width


@triton.jit
def _bf16_channels(source: Ptr, valid: Int) -> Float:
    words = tl.load(source.to(tl.pointer_type(tl.uint16))[:, None] + tl.arange(0, 64)[None, :], valid[:, None], 0)
    return (words.to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def _fp8_channels(source: Ptr, valid: Int, BLOCKS: tl.constexpr, HAS_FP8: tl.constexpr) -> Float:
    """[rows, BLOCKS, channels]: the first 512 bytes of each row."""
    codes = tl.load(source[:, None] + tl.arange(0, 512)[None, :], valid[:, None], 0)
    return tl.reshape(from_e4m3(codes, HAS_FP8), [source.shape[0], BLOCKS, 512 // BLOCKS])


@triton.jit
def _load_rows(
    cache: Ptr, page_stride: Int, row_stride: Int, page_rows: Int, slots: Int, valid: Int,
    DIM: tl.constexpr, DTYPE: tl.constexpr, HAS_FP8: tl.constexpr,
) -> tuple[Float, Float]:  # fmt: skip
    """The first 512 channels and the last 64. Rows that are not valid are zeros, and are not read."""
    page, row = cache + (slots // page_rows).to(tl.int64) * page_stride, (slots % page_rows).to(tl.int64)
    if cache.dtype.element_ty != tl.uint8:
        source = (page + row * row_stride)[:, None]
        main = tl.load(source + tl.arange(0, 512)[None, :], valid[:, None], 0.0)
        tail = tl.load(source + (DIM - 64) + tl.arange(0, 64)[None, :], valid[:, None], 0.0)
    elif DIM == 512:
        source, block = page + row * 576, tl.arange(0, 8)
        exponents = tl.load(
            (page + page_rows.to(tl.int64) * 576 + row * 8)[:, None] + block[None, :], valid[:, None], 0
        )
        rotary = _bf16_channels(source + 448, valid)
        blocks = _fp8_channels(source, valid, 8, HAS_FP8) * scale_of(exponents)[:, :, None]
        main = tl.reshape(tl.where(block[None, :, None] < 7, blocks, rotary[:, None, :]), [slots.shape[0], 512]).to(
            DTYPE
        )
        tail = rotary.to(DTYPE)
    else:
        source = page + row * 656
        scales = tl.load(
            (source + 512).to(tl.pointer_type(tl.float32))[:, None] + tl.arange(0, 4)[None, :], valid[:, None], 0.0
        )
        blocks = _fp8_channels(source, valid, 4, HAS_FP8) * scales[:, :, None]
        main = through_bf16(tl.reshape(blocks, [slots.shape[0], 512]), DTYPE)
        tail = _bf16_channels(source + 528, valid).to(DTYPE)
    return main, tail


@triton.jit
def attend_pool(
    result: Float, top: Float, total: Float, q: Float, q_tail: Float, scale_log2: Float,
    cache: Ptr, page_stride: Int, row_stride: Int, page_rows: Int, slots: Int, indices: Ptr, length: Int,
    first_tile: Int, last_tile: Int, DIM: tl.constexpr, KEYS: tl.constexpr, HAS_FP8: tl.constexpr,
) -> tuple[Float, Float, Float]:  # fmt: skip
    """Folds in those of the tiles from `first_tile` to `last_tile` that the list has."""
    for tile in range(tl.maximum(first_tile, 0), tl.minimum(last_tile, tl.cdiv(length, KEYS))):
        position = tile * KEYS + tl.arange(0, KEYS)
        slot = tl.load(indices + position, position < length, -1)
        valid = (slot >= 0) & (slot < slots)
        keys, tails = _load_rows(cache, page_stride, row_stride, page_rows, slot, valid, DIM, q.dtype, HAS_FP8)
        scores = tl.dot(q, keys.T)
        if DIM > 512:
            scores = tl.dot(q_tail, tails.T, scores)
        logits = tl.where(valid[None, :], scores * scale_log2, float("-inf"))
        new_top = tl.maximum(top, tl.max(logits, 1))
        weights, factor = tl.exp2(logits - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * factor + tl.sum(weights, 1)
        result = tl.dot(weights.to(keys.dtype), keys, result * factor[:, None])
    return result, top, total
