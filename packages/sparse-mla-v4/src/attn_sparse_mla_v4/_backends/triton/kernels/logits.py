"""The indexer's logits. A program takes one query, against a share of the tiles of its keys."""

import triton
import triton.language as tl

from attn_core.plugin.triton import Float, Int, Ptr, kernel
from attn_sparse_mla_v4._backends.triton.kernels.numbers import from_e4m3, scale_of


@triton.jit
def _from_e2m1(codes: Int) -> Float:
    return ((codes & 7) << 9 | (codes & 8) << 12).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 2.0**14


@triton.jit
def _fp8_rows(rows: Ptr, exists: Int, HAS_FP8: tl.constexpr) -> Float:
    return from_e4m3(tl.load(rows[:, None] + tl.arange(0, 128), exists[:, None], 0), HAS_FP8).to(tl.float16)


@triton.jit
def _mxfp4_rows(rows: Ptr, words: Ptr, exists: Int) -> tuple[Float, Float]:
    """fp16 rows, and a scale for each: the largest of its four."""
    word, byte = tl.load(words, exists, 0), tl.arange(0, 64)
    top = tl.maximum(tl.maximum(word & 255, word >> 8 & 255), tl.maximum(word >> 16 & 255, word >> 24 & 255))
    factors = scale_of(tl.maximum((word[:, None] >> byte // 16 * 8 & 255) - top[:, None] + 127, 0))
    pairs = tl.load(rows[:, None] + byte, exists[:, None], 0).to(tl.int32)
    values = tl.interleave(_from_e2m1(pairs) * factors, _from_e2m1(pairs >> 4) * factors)
    return values.to(tl.float16), scale_of(top)


@kernel(("pages", "page_rows", "table_stride", "out_stride", "rows", "columns", "tokens", "keys", "splits", "relative"))
def score_keys(
    q: Ptr,
    q_scales: Ptr,
    weights: Ptr,
    starts: Ptr,
    ends: Ptr,
    codes: Ptr,
    page_stride: Int,
    row_stride: Int,
    scales: Ptr,
    scale_stride: Int,
    pages: Int,
    page_rows: Int,
    table: Ptr,
    table_stride: Int,
    out: Ptr,
    out_stride: Int,
    rows: Int,
    columns: Int,
    tokens: Int,
    keys: Int,
    splits: Int,
    relative: Int,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    HAS_FP8: tl.constexpr,
) -> None:
    for item in range(tl.program_id(0), rows * splits, tl.num_programs(0)):
        row = tl.cast(item // splits, tl.int64)
        start = 0 if starts is None else tl.minimum(tl.maximum(tl.load(starts + row), 0), keys)
        end = keys if ends is None else tl.minimum(tl.maximum(tl.load(ends + row), 0), keys)
        shift = start * relative
        end = shift + tl.minimum(end - shift, columns)
        heads = row * HEADS + tl.arange(0, HEADS)
        of_head = tl.load(weights + heads)
        if q_scales is None:
            query = _fp8_rows(q + heads * 128, heads >= 0, HAS_FP8)
        else:
            query, head_scales = _mxfp4_rows(q + heads * 64, q_scales + heads, heads >= 0)
            of_head *= head_scales

        for tile in range(item % splits, tl.cdiv(end - start, KEYS), splits):
            offset = tile * KEYS + tl.arange(0, KEYS)
            key, is_seen = start + offset, offset < end - start
            page = tl.zeros([KEYS], tl.int64)
            if table is not None:
                page = tl.load(table + row // tokens * table_stride + key // page_rows, is_seen, -1).to(tl.int64)
            exists, place = is_seen & (page >= 0) & (page < pages), (key % page_rows).to(tl.int64)
            data, factors = codes + page * page_stride + place * row_stride, scales + page * scale_stride + place
            if q_scales is None:
                values, of_key = _fp8_rows(data, exists, HAS_FP8), tl.load(factors, exists, 0)
            else:
                values, of_key = _mxfp4_rows(data, factors, exists)
            products = tl.maximum(tl.dot(values, tl.trans(query)), 0, propagate_nan=tl.PropagateNan.ALL)
            tl.store(out + row * out_stride + key - shift, tl.sum(products * of_head, 1) * of_key, is_seen)
