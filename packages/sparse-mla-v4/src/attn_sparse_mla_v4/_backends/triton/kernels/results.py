"""Ends a softmax and stores its results, directly or after merging splits."""

import triton
import triton.language as tl

from attn_core.plugin.triton import Float, Int, Ptr, kernel
from attn_sparse_mla_v4._backends.triton.kernels.numbers import rotated, scale_of, to_e4m3
from attn_sparse_mla_v4._backends.triton.kernels.panels import Panels

# The offset of a softmax that has seen nothing. It is finite, so that a logit of -inf has a weight of 0, not NaN.
NO_OFFSET = tl.constexpr(-3e38)
_LN_2 = tl.constexpr(0.6931471805599453)
UNSPECIALISED = ("scales_t", "scales_g", "scales_h", "group_heads", "o_table_rows", "heads", "splits")


@triton.jit
def _exponent(largest: Float) -> Int:
    return ((tl.maximum(largest, 1e-10).to(tl.int32, bitcast=True) + 0x1FFFFF) >> 23) - 8  # 448 is 1.75 * 2**8


@triton.jit
def _store_by_32(x: Float, codes: Ptr, exponents: Ptr, exists: Int) -> None:
    """One panel, and its two exponents."""
    blocks = tl.reshape(x, [x.shape[0], 2, 32])
    exponent = _exponent(tl.max(tl.abs(blocks), 2))
    tl.store(codes, to_e4m3(tl.reshape(blocks * scale_of(254 - exponent)[:, :, None], x.shape)), exists[:, None])
    tl.store(exponents[:, None] + tl.arange(0, 2)[None, :], exponent.to(tl.uint8), exists[:, None])


@triton.jit
def store_results(
    results: Panels,
    first_channel: Int,
    offset: Float,
    total: Float,
    largest: Float,
    row: Int,
    head: Int,
    heads: Int,
    sink: Ptr,
    lse: Ptr,
    max_logits: Ptr,
    out: Ptr,
    out_t: Int,
    out_h: Int,
    values: Ptr,
    values_t: Int,
    values_g: Int,
    scales: Ptr,
    scales_t: Int,
    scales_g: Int,
    scales_h: Int,
    group_heads: Int,
    o_positions: Ptr,
    o_cos_sin: Ptr,
    o_table_rows: Int,
    o_table_stride: Int,
    O_BLOCK: tl.constexpr,
) -> None:
    """`results` are summed with the weights 2**(logit - offset), which add up to `total`."""
    exists, channel = head < heads, first_channel + tl.arange(0, 64)[None, :]
    is_first = exists & (first_channel == 0)
    if lse is not None:
        tl.store(lse + row * heads + head, (offset + tl.log2(total)) * _LN_2, is_first)
    if max_logits is not None:
        tl.store(max_logits + row * heads + head, tl.where(total == 0, float("-inf"), largest * _LN_2), is_first)
    denominator = total
    if sink is not None:
        denominator += tl.exp2(tl.load(sink + head, exists, 0.0) / _LN_2 - offset)
    multiplier = tl.where(total == 0, 0.0, 1 / denominator)[:, None]
    if out is not None:
        start = out + row * out_t + head[:, None] * out_h + channel
        for panel in tl.static_range(len(results)):
            tl.store(start + 64 * panel, (results[panel] * multiplier).to(out.dtype.element_ty), exists[:, None])
    if values is not None:
        position = tl.where(first_channel + 64 * len(results) == 512, tl.load(o_positions + row), -1)
        group, member = head // group_heads, head % group_heads
        codes = values + (row * values_t + group * values_g + member * 512)[:, None] + channel
        word = scales + row * scales_t + group * scales_g + member * (128 // O_BLOCK) * scales_h
        for block in tl.static_range(len(results) // 2):
            low, high = results[2 * block] * multiplier, results[2 * block + 1] * multiplier
            if block == len(results) // 2 - 1:
                high = rotated(high, position, o_cos_sin, o_table_rows, o_table_stride, -1)
            number, first = first_channel // 128 + block, codes + 128 * block
            if O_BLOCK == 32:
                exponents = (word + number * scales_h).to(tl.pointer_type(tl.uint8))
                _store_by_32(low, first, exponents, exists)
                _store_by_32(high, first + 64, exponents + 2, exists)
            else:
                exponent = _exponent(tl.max(tl.maximum(tl.abs(low), tl.abs(high)), 1))
                inverse = scale_of(254 - exponent)[:, None]
                tl.store(first, to_e4m3(low * inverse), exists[:, None])
                tl.store(first + 64, to_e4m3(high * inverse), exists[:, None])
                tl.store(word.to(tl.pointer_type(tl.uint8)) + number, exponent.to(tl.uint8), exists)


@kernel(UNSPECIALISED)
def merge(
    sink: Ptr,
    lse: Ptr,
    max_logits: Ptr,
    out: Ptr,
    out_t: Int,
    out_h: Int,
    values: Ptr,
    values_t: Int,
    values_g: Int,
    scales: Ptr,
    scales_t: Int,
    scales_g: Int,
    scales_h: Int,
    group_heads: Int,
    o_positions: Ptr,
    o_cos_sin: Ptr,
    o_table_rows: Int,
    o_table_stride: Int,
    partial_out: Ptr,
    partial_statistics: Ptr,
    heads: Int,
    splits: Int,
    SPLITS: tl.constexpr,
    O_BLOCK: tl.constexpr,
) -> None:
    """A program takes one head of one query, SPLITS splits at a time."""
    flat_head = tl.program_id(0).to(tl.int64)
    offset, largest = tl.full([1], NO_OFFSET, tl.float32), tl.full([1], NO_OFFSET, tl.float32)
    total, results = tl.zeros([1], tl.float32), (tl.zeros([1, 64], tl.float32),) * 8
    for first in range(0, splits, SPLITS):
        part, exists = flat_head * splits + first + tl.arange(0, SPLITS), first + tl.arange(0, SPLITS) < splits
        lses = tl.load(partial_statistics + 2 * part, exists, float("-inf"))
        largest = tl.maximum(largest, tl.max(tl.load(partial_statistics + 2 * part + 1, exists, NO_OFFSET), 0))
        new_offset = tl.maximum(offset, tl.max(lses, 0))
        weights, factor = tl.exp2(lses - new_offset), tl.exp2(offset - new_offset)
        offset, total = new_offset, total * factor + tl.sum(weights, 0)
        added: Panels = ()
        for panel in tl.static_range(8):
            parts = tl.load(
                partial_out + part[:, None] * 512 + 64 * panel + tl.arange(0, 64)[None, :], exists[:, None], 0.0
            )
            added += (results[panel] * factor[:, None] + tl.sum(parts * weights[:, None], 0)[None, :],)
        results = added
    store_results(
        results,
        0,
        offset,
        total,
        largest,
        flat_head // heads,
        flat_head % heads + tl.arange(0, 1),
        heads,
        sink,
        lse,
        max_logits,
        out,
        out_t,
        out_h,
        values,
        values_t,
        values_g,
        scales,
        scales_t,
        scales_g,
        scales_h,
        group_heads,
        o_positions,
        o_cos_sin,
        o_table_rows,
        o_table_stride,
        O_BLOCK,
    )
