"""Sparse MLA for prefill and decode. A persistent program takes items of HEADS heads, one query and one split.

With two SIDES, an item has half of the output's channels, which then fit into the registers of four warps.
"""

import triton
import triton.language as tl

from attn_core.plugin.triton import Float, Int, Ptr, kernel
from attn_sparse_mla_v4._backends.triton.kernels.numbers import rotated
from attn_sparse_mla_v4._backends.triton.kernels.panels import Panels, parted
from attn_sparse_mla_v4._backends.triton.kernels.pool import attend_pool, selected
from attn_sparse_mla_v4._backends.triton.kernels.results import NO_OFFSET, UNSPECIALISED, store_results

_OF_A_POOL = ("page_rows", "slots", "indices", "index_t", "width", "lengths", "tokens", "length_b", "length_s")


@triton.jit
def _load_query(
    source: Ptr,
    exists: Int,
    row: Int,
    positions: Ptr,
    table: Ptr,
    table_rows: Int,
    table_stride: Int,
    eps: Float,
    DIM: tl.constexpr,
    NORM: tl.constexpr,
) -> tuple[Panels, Float]:
    """Q, and the factor of each head's norm, which is applied to its scores."""
    half = source + tl.arange(0, 256)[None, :]
    parts: Panels = (tl.load(half, exists, 0.0), tl.load(half + 256, exists, 0.0))
    if DIM > 512:
        parts += (tl.load(source + 512 + tl.arange(0, 64)[None, :], exists, 0.0),)
    factor = tl.full([source.shape[0]], 1, tl.float32)
    if positions is not None:
        position = tl.load(positions + row)
        if NORM:
            squares = tl.zeros(factor.shape, tl.float32)
            for part in tl.static_range(len(parts)):
                squares += tl.sum(parts[part].to(tl.float32) * parts[part].to(tl.float32), 1)
            factor = tl.where(position >= 0, tl.rsqrt(tl.maximum(squares / DIM + eps, 1.2e-38)), 1.0)
        parts, last = parts[: len(parts) - 1], parts[len(parts) - 1]
        parts += (rotated(last.to(tl.float32), position, table, table_rows, table_stride, 1).to(last.dtype),)
    return parts, factor


@kernel((*UNSPECIALISED, *_OF_A_POOL, *(f"x_{name}" for name in _OF_A_POOL), "q_table_rows", "rows"))
def attend(
    q: Ptr,
    q_t: Int,
    q_h: Int,
    q_positions: Ptr,
    q_cos_sin: Ptr,
    q_table_rows: Int,
    q_table_stride: Int,
    q_eps: Float,
    scale_log2: Float,
    cache: Ptr,
    page_stride: Int,
    row_stride: Int,
    page_rows: Int,
    slots: Int,
    indices: Ptr,
    index_t: Int,
    width: Int,
    lengths: Ptr,
    tokens: Int,
    length_b: Int,
    length_s: Int,
    x_cache: Ptr,
    x_page_stride: Int,
    x_row_stride: Int,
    x_page_rows: Int,
    x_slots: Int,
    x_indices: Ptr,
    x_index_t: Int,
    x_width: Int,
    x_lengths: Ptr,
    x_tokens: Int,
    x_length_b: Int,
    x_length_s: Int,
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
    rows: Int,
    heads: Int,
    splits: Int,
    DIM: tl.constexpr,
    LAYOUT: tl.constexpr,
    X_LAYOUT: tl.constexpr,
    Q_NORM: tl.constexpr,
    O_BLOCK: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    SIDES: tl.constexpr,
    HAS_FP8: tl.constexpr,
) -> None:
    """The arguments that start with x_ describe the extra pool."""
    groups = tl.cdiv(heads, HEADS)
    if partial_out is None:
        splits = 1
    for number in tl.range(tl.program_id(0), rows * groups * splits * SIDES, tl.num_programs(0), disable_licm=True):
        item, side = number // SIDES, number % SIDES
        split, row = item % splits, tl.cast(item // splits // groups, tl.int64)
        head = item // splits % groups * HEADS + tl.arange(0, HEADS)
        query, norm = _load_query(
            q + row * q_t + head.to(tl.int64)[:, None] * q_h,
            (head < heads)[:, None],
            row,
            q_positions,
            q_cos_sin,
            q_table_rows,
            q_table_stride,
            q_eps,
            DIM,
            Q_NORM,
        )
        length = selected(lengths, tokens, length_b, length_s, width, row)
        x_length = selected(x_lengths, x_tokens, x_length_b, x_length_s, x_width, row)
        tiles = tl.cdiv(length, KEYS)
        first, last = 0, tiles + tl.cdiv(x_length, KEYS)
        if partial_out is not None:
            share = tl.cdiv(last, splits)
            first, last = split * share, (split + 1) * share

        top, total = tl.full([HEADS], NO_OFFSET, tl.float32), tl.zeros([HEADS], tl.float32)
        results = (tl.zeros([HEADS, 256], tl.float32),) * (2 // SIDES)
        if cache is not None:
            results, top, total = attend_pool(
                results,
                top,
                total,
                query,
                norm * scale_log2,
                side,
                cache,
                page_stride,
                row_stride,
                page_rows,
                slots,
                indices + row * index_t,
                length,
                first,
                last,
                DIM,
                LAYOUT,
                KEYS,
                HAS_FP8,
            )
        if x_cache is not None:
            results, top, total = attend_pool(
                results,
                top,
                total,
                query,
                norm * scale_log2,
                side,
                x_cache,
                x_page_stride,
                x_row_stride,
                x_page_rows,
                x_slots,
                x_indices + row * x_index_t,
                x_length,
                first - tiles,
                last - tiles,
                DIM,
                X_LAYOUT,
                KEYS,
                HAS_FP8,
            )

        panels, head = parted(results), head.to(tl.int64)
        if partial_out is None:
            store_results(
                panels,
                side * (512 // SIDES),
                top,
                total,
                top,
                row,
                head,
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
        else:
            part = (row * heads + head) * splits + split
            tl.store(partial_statistics + 2 * part, top + tl.log2(total), (head < heads) & (side == 0))
            tl.store(partial_statistics + 2 * part + 1, top, (head < heads) & (side == 0))
            start = partial_out + part[:, None] * 512 + side * (512 // SIDES) + tl.arange(0, 64)[None, :]
            multiplier = tl.where(total == 0, 0.0, 1 / total)[:, None]
            for panel in tl.static_range(8 // SIDES):
                tl.store(start + 64 * panel, panels[panel] * multiplier, (head < heads)[:, None])
