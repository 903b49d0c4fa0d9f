"""Sparse MLA for prefill and decode. A persistent program takes items of HEADS heads, one query and one split."""

import triton
import triton.language as tl

from attn_core._triton import Float, Int, Ptr, kernel
from attn_sparse_mla_v4.backends.triton_kernels.numbers import rotated, table_row
from attn_sparse_mla_v4.backends.triton_kernels.pool import attend_pool, selected
from attn_sparse_mla_v4.backends.triton_kernels.results import NO_OFFSET, UNSPECIALISED, store_results

_OF_A_POOL = ("page_rows", "slots", "indices", "index_t", "width", "lengths", "tokens", "length_b", "length_s")


@triton.jit
def _load_query(
    source: Ptr, exists: Int, row: Int, positions: Ptr, table: Ptr, table_rows: Int, table_stride: Int, eps: Float,
    DIM: tl.constexpr,
) -> tuple[Float, Float]:  # fmt: skip
    """The first 512 channels and the last 64."""
    main = tl.load(source + tl.arange(0, 512)[None, :], exists, 0.0)
    tail = tl.load(source + (DIM - 64) + tl.arange(0, 64)[None, :], exists, 0.0)
    if positions is not None:
        cos_sin, is_raw = table_row(positions, table, table_rows, table_stride, row)
        wide, wide_tail = main.to(tl.float32), tail.to(tl.float32)
        squares = tl.sum(wide * wide, 1)
        if DIM > 512:
            squares += tl.sum(wide_tail * wide_tail, 1)
        factor = tl.where(is_raw, tl.rsqrt(tl.maximum(squares / DIM + eps, 1.2e-38)), 1.0)[:, None]
        wide *= factor
        if DIM == 512:
            wide = rotated(wide, cos_sin, is_raw, 1)
        main, tail = wide.to(main.dtype), rotated(wide_tail * factor, cos_sin, is_raw, 1).to(main.dtype)
    return main, tail


@kernel((*UNSPECIALISED, *_OF_A_POOL, *(f"x_{name}" for name in _OF_A_POOL), "q_table_rows", "rows"))
def attend(
    q: Ptr, q_t: Int, q_h: Int, q_positions: Ptr, q_cos_sin: Ptr, q_table_rows: Int, q_table_stride: Int, q_eps: Float,
    scale_log2: Float,
    cache: Ptr, page_stride: Int, row_stride: Int, page_rows: Int, slots: Int, indices: Ptr, index_t: Int, width: Int,
    lengths: Ptr, tokens: Int, length_b: Int, length_s: Int,
    x_cache: Ptr, x_page_stride: Int, x_row_stride: Int, x_page_rows: Int, x_slots: Int, x_indices: Ptr, x_index_t: Int,
    x_width: Int, x_lengths: Ptr, x_tokens: Int, x_length_b: Int, x_length_s: Int,
    sink: Ptr, lse: Ptr, max_logits: Ptr, out: Ptr, out_t: Int, out_h: Int,
    values: Ptr, values_t: Int, values_g: Int, scales: Ptr, scales_t: Int, scales_g: Int, scales_h: Int,
    group_heads: Int, o_positions: Ptr, o_cos_sin: Ptr, o_table_rows: Int, o_table_stride: Int,
    partial_out: Ptr, partial_statistics: Ptr, rows: Int, heads: Int, splits: Int,
    DIM: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr, HAS_FP8: tl.constexpr,
) -> None:  # fmt: skip
    """The arguments that start with x_ describe the extra pool."""
    groups = tl.cdiv(heads, HEADS)
    for item in range(tl.program_id(0), rows * groups * splits, tl.num_programs(0)):
        split, row = item % splits, tl.cast(item // splits // groups, tl.int64)
        head = tl.cast(item // splits % groups * HEADS, tl.int64) + tl.arange(0, HEADS)
        q_main, q_tail = _load_query(
            q + row * q_t + head[:, None] * q_h, (head < heads)[:, None], row,
            q_positions, q_cos_sin, q_table_rows, q_table_stride, q_eps, DIM,
        )  # fmt: skip
        length = selected(lengths, tokens, length_b, length_s, width, row)
        x_length = selected(x_lengths, x_tokens, x_length_b, x_length_s, x_width, row)
        tiles = tl.cdiv(length, KEYS)
        share = tl.cdiv(tiles + tl.cdiv(x_length, KEYS), splits)
        first, last = split * share, (split + 1) * share

        top, total = tl.full([HEADS], NO_OFFSET, tl.float32), tl.zeros([HEADS], tl.float32)
        result = tl.zeros([HEADS, 512], tl.float32)
        if cache is not None:
            result, top, total = attend_pool(
                result, top, total, q_main, q_tail, scale_log2, cache, page_stride, row_stride, page_rows, slots,
                indices + row * index_t, length, first, last, DIM, KEYS, HAS_FP8,
            )  # fmt: skip
        if x_cache is not None:
            result, top, total = attend_pool(
                result, top, total, q_main, q_tail, scale_log2, x_cache, x_page_stride, x_row_stride, x_page_rows,
                x_slots, x_indices + row * x_index_t, x_length, first - tiles, last - tiles, DIM, KEYS, HAS_FP8,
            )  # fmt: skip

        if partial_out is None:
            store_results(
                result, top, total, top, row, head, heads, sink, lse, max_logits, out, out_t, out_h,
                values, values_t, values_g, scales, scales_t, scales_g, scales_h, group_heads,
                o_positions, o_cos_sin, o_table_rows, o_table_stride,
            )  # fmt: skip
        else:
            part = (row * heads + head) * splits + split
            tl.store(partial_statistics + 2 * part, top + tl.log2(total), head < heads)
            tl.store(partial_statistics + 2 * part + 1, top, head < heads)
            normalised = result * tl.where(total == 0, 0.0, 1 / total)[:, None]
            tl.store(
                partial_out + part[:, None] * 512 + tl.arange(0, 512)[None, :], normalised, (head < heads)[:, None]
            )
