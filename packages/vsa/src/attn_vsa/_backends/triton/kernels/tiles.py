"""Addressing that the kernels share. Tensors are [B, S, H, D]; a tile is consecutive tokens of one head."""

import triton
import triton.language as tl

from attn_core.plugin.triton import Float, Int, Ptr
from attn_core.plugin.triton import kernel as specialised_but_for

# Run-time values that must not select another compiled kernel when they change.
UNSPECIALISED = (
    "indices",
    "index_b",
    "index_h",
    "index_n",
    "width",
    "counts",
    "count_b",
    "count_h",
    "count_n",
    "has_counts",
    "lengths",
    "has_lengths",
    "readers",
    "readers_per_head",
    "starts",
    "queries",
    "keys",
    "heads",
    "kv_heads",
    "order",
    "order_h",
    "blocks",
    "text_blocks",
    "nodes",
    "slots",
    "spacing",
)
kernel = specialised_but_for(UNSPECIALISED)

LOG2_E, LN_2 = tl.constexpr(1.4426950408889634), tl.constexpr(0.6931471805599453)
NO_TOP = tl.constexpr(-3e38)
"""A row's maximum before it has seen a key. It is finite, so that a step without valid keys adds 0, not NaN."""


@triton.jit
def locate(length: Int, heads: Int, TILE: tl.constexpr) -> tuple[Int, Int, Int]:
    """This program's batch, head and first token. Neighbouring programs share a head, and so its keys in L2."""
    tiles = tl.cdiv(length, TILE)
    flat_head = tl.program_id(0) // tiles
    return (flat_head // heads).to(tl.int64), (flat_head % heads).to(tl.int64), tl.program_id(0) % tiles * TILE


@triton.jit
def load_tile(head: Ptr, token_stride: Int, first: Int, valid: Int, TILE: tl.constexpr, DIM: tl.constexpr) -> Float:
    """Rows from `valid` on are zeros, and are not read."""
    rows = tl.arange(0, TILE)[:, None]
    start = head + tl.cast(first, tl.int64) * token_stride
    return tl.load(start + (rows * token_stride + tl.arange(0, DIM)[None, :]), rows < valid, 0.0)


@triton.jit
def load_tokens(order: Ptr, first: Int, slots: Int, length: Int, TILE: tl.constexpr) -> Int:
    """From a list of `slots` tokens. Those that a sequence of this length lacks become -1."""
    at = first + tl.arange(0, TILE)
    tokens = tl.load(order + at, at < slots, -1)
    return tl.where(tokens < length, tokens, -1)


@triton.jit
def spread_tokens(count: Int, ROWS: tl.constexpr, first: Int = 0) -> Int:
    """A sample of `count` tokens in steps of their golden section. It is even, and follows no side of a video."""
    fractions = (first + tl.arange(0, ROWS)).to(tl.int64) * 2654435769 & 0xFFFFFFFF
    return (fractions * count >> 32).to(tl.int32)


@triton.jit
def gather(head: Ptr, token_stride: Int, tokens: Int, DIM: tl.constexpr) -> Float:
    """A negative token gives zeros."""
    return tl.load(head + tokens.to(tl.int64)[:, None] * token_stride + tl.arange(0, DIM), tokens[:, None] >= 0, 0.0)


@triton.jit
def scatter(head: Ptr, token_stride: Int, tokens: Int, rows: Float, DIM: tl.constexpr) -> None:
    addresses = head + tokens.to(tl.int64)[:, None] * token_stride + tl.arange(0, DIM)
    tl.store(addresses, rows.to(head.dtype.element_ty), tokens[:, None] >= 0)


@triton.jit
def softmax_step(scores: Float, scale_log2: Float, top: Float) -> tuple[Float, Float, Float]:
    """The weights, the rows' new maxima in base 2, and the factor for their earlier sums. Scales are positive."""
    scales = tl.full(top.shape, 1.0, tl.float32) * scale_log2  # of which there may be one for each row
    new_top = tl.maximum(top, tl.max(scores, 1) * scales)
    return (
        tl.exp2(scores * scales[:, None] - new_top[:, None]),
        new_top,
        tl.exp2(top - new_top),
    )


@triton.jit
def flat_rows(batch: Int, head: Int, first: Int, length: Int, heads: Int, TILE: tl.constexpr) -> Int:
    """A tile's row numbers in a contiguous [B, S, H] tensor."""
    return (batch * length + first + tl.arange(0, TILE)) * heads + head


@triton.jit
def store_tile(tensor: Ptr, rows: Int, inside: Int, values: Float, DIM: tl.constexpr) -> None:
    tl.store(
        tensor + rows[:, None] * DIM + tl.arange(0, DIM)[None, :], values.to(tensor.dtype.element_ty), inside[:, None]
    )


@triton.jit
def list_length(count: Ptr, has_counts: Int, width: Int) -> Int:
    return tl.minimum(tl.maximum(tl.load(count, has_counts != 0, width), 0), width)


@triton.jit
def valid_keys(
    block: Int, offset: Int, lengths: Ptr, has_lengths: Int, keys: Int, BLOCK: tl.constexpr
) -> tuple[Int, Int]:
    """The first token and the number of valid ones, from `offset` within a key block that may be out of range."""
    in_range = (block >= 0) & (block < tl.cdiv(keys, BLOCK))
    block = tl.where(in_range, block, 0)
    length = tl.minimum(tl.maximum(tl.load(lengths + block, has_lengths != 0, BLOCK), 0), keys - block * BLOCK)
    return block * BLOCK + offset, tl.where(in_range, length - offset, 0)
