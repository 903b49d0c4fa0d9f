"""Sorts tokens into blocks of similar ones: halves them along their main direction, a level of the tree at a time.

That is done on WIDTH features, which span the directions in which a head's tokens vary most.
"""

import triton
import triton.language as tl

from attn_core.plugin.triton import Float, Int, Ptr
from attn_vsa._backends.triton.kernels.tiles import (
    gather,
    kernel,
    load_tile,
    scatter,
    spread_tokens,
)


@triton.jit
def _orthonormal(basis: Float, WIDTH: tl.constexpr) -> Float:
    """Gram-Schmidt over the rows."""
    numbers = tl.arange(0, WIDTH)[:, None]
    basis /= tl.max(tl.abs(basis), 1)[:, None] + 1e-30
    for number in range(WIDTH):
        row = tl.sum(tl.where(numbers == number, basis, 0.0), 0)
        row *= tl.rsqrt(tl.sum(row * row, 0) + 1e-12)
        rest = basis - tl.sum(basis * row, 1)[:, None] * row
        basis = tl.where(numbers < number, basis, tl.where(numbers == number, row, rest))
    return basis


@triton.jit
def _side_by_side(q: Ptr, q_s: Int, k: Ptr, k_s: Int, tokens: Int, DIM: tl.constexpr) -> Float:
    """[tokens, 2 DIM] in fp32: each query, and then its key."""
    both = tl.join(gather(q, q_s, tokens, DIM), gather(k, k_s, tokens, DIM))
    return both.permute(0, 2, 1).reshape(tokens.shape[0], 2 * DIM).to(tl.float32)


@kernel
def find_basis(
    q: Ptr,
    q_s: Int,
    q_h: Int,
    k: Ptr,
    k_s: Int,
    k_h: Int,
    bases: Ptr,
    keys: Int,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    QUERY_SHARE: tl.constexpr,
) -> None:
    """One step of subspace iteration on a sample, from WIDTH of its tokens. A last row holds their mean."""
    head, channels = tl.program_id(0).to(tl.int64), tl.arange(0, 2 * DIM)
    q, k = q + head * q_h, k + head * k_h
    sample = _side_by_side(q, q_s, k, k_s, spread_tokens(keys, 64), DIM)
    mean = tl.sum(sample, 0) / 64
    squares = tl.sum((sample - mean) * (sample - mean), 0)
    of_q, of_k = tl.sum(tl.where(channels < DIM, squares, 0.0), 0), tl.sum(tl.where(channels < DIM, 0.0, squares), 0)
    weights = tl.where(channels < DIM, QUERY_SHARE * tl.rsqrt(of_q + 1e-30), tl.rsqrt(of_k + 1e-30))

    start = (_side_by_side(q, q_s, k, k_s, spread_tokens(keys, WIDTH, 64), DIM) - mean) * weights
    basis, start = tl.zeros([WIDTH, 2 * DIM], tl.float32), start.to(bases.dtype.element_ty)
    for part in range(8):
        rows = (_side_by_side(q, q_s, k, k_s, spread_tokens(keys, 64, part * 64), DIM) - mean) * weights
        basis = tl.dot(tl.dot(start, rows.to(start.dtype).T).to(start.dtype), rows.to(start.dtype), basis)
    bases += head * (WIDTH + 1) * 2 * DIM + channels
    tl.store(bases + tl.arange(0, WIDTH)[:, None] * 2 * DIM, (_orthonormal(basis, WIDTH) * weights).to(start.dtype))
    tl.store(bases + WIDTH * 2 * DIM, mean.to(start.dtype))


@triton.jit
def _projected(rows: Float, bases: Ptr, DIM: tl.constexpr, WIDTH: tl.constexpr) -> Float:
    basis = tl.load(bases + tl.arange(0, WIDTH)[:, None] * 2 * DIM + tl.arange(0, DIM))
    mean = tl.load(bases + WIDTH * 2 * DIM + tl.arange(0, DIM)).to(tl.float32)
    return tl.dot((rows.to(tl.float32) - mean).to(basis.dtype), basis.T)


@kernel
def project(
    q: Ptr,
    q_s: Int,
    q_h: Int,
    k: Ptr,
    k_s: Int,
    k_h: Int,
    bases: Ptr,
    features: Ptr,
    order: Ptr,
    keys: Int,
    heads: Int,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """It also starts the order."""
    head, first = (tl.program_id(0) % heads).to(tl.int64), tl.program_id(0) // heads * 64
    bases += head * (WIDTH + 1) * 2 * DIM
    found = _projected(load_tile(q + head * q_h, q_s, first, keys - first, 64, DIM), bases, DIM, WIDTH)
    found += _projected(load_tile(k + head * k_h, k_s, first, keys - first, 64, DIM), bases + DIM, DIM, WIDTH)
    tokens = first + tl.arange(0, 64)
    scatter(features + head * keys * WIDTH, WIDTH, tl.where(tokens < keys, tokens, -1), found, WIDTH)
    tl.store(order + head * keys + tokens, tokens, tokens < keys)


@kernel
def halve(
    features: Ptr,
    order: Ptr,
    halved: Ptr,
    codes: Ptr,
    keys: Int,
    nodes: Int,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> None:
    """A program takes one node of a level, which is a run of whole blocks, from `order` to `halved`."""
    head, node, blocks = (
        (tl.program_id(0) // nodes).to(tl.int64),
        (tl.program_id(0) % nodes).to(tl.int64),
        tl.cdiv(keys, 64),
    )
    first = (node * blocks // nodes * 64).to(tl.int32)
    count = tl.minimum(((node + 1) * blocks // nodes * 64).to(tl.int32), keys) - first
    wanted = ((2 * node + 1) * blocks // (2 * nodes) * 64).to(tl.int32) - first
    features += head * keys * WIDTH
    order, halved, codes = order + head * keys + first, halved + head * keys + first, codes + head * keys + first

    # The direction between the two halves of a sample, improved from that of its farthest token.
    sample = gather(features, WIDTH, tl.load(order + tl.arange(0, SAMPLES) * count.to(tl.int64) // SAMPLES), WIDTH).to(
        tl.float32
    )
    mean = tl.sum(sample, 0) / SAMPLES
    sample -= mean
    signs = (tl.arange(0, SAMPLES) == tl.argmax(tl.sum(sample * sample, 1), 0)).to(tl.float32)
    for _ in tl.static_range(5):
        direction = tl.sum(sample * signs[:, None], 0)
        along = tl.sum(sample * direction, 1)
        signs = tl.where(along < 0, -1.0, 1.0)

    # Count the tokens in 64 bins along it. The median lies within a standard deviation of the mean.
    direction *= 20 * tl.rsqrt(tl.sum(along * along, 0) / SAMPLES + 1e-30)
    shift, histogram = 32 - tl.sum(mean * direction, 0), tl.zeros([64], tl.int32)
    for start in range(0, count, CHUNK):
        at = start + tl.arange(0, CHUNK)
        rows = gather(features, WIDTH, tl.load(order + at, at < count, -1), WIDTH).to(tl.float32)
        place = tl.sum(rows * direction, 1) + shift
        code = tl.where((at < count) & (place < 63), tl.maximum(place, 0.0), 63.0).to(tl.int32)
        tl.store(codes + at, code.to(tl.int8), at < count)
        histogram += tl.histogram(code, 64)
    is_below = tl.cumsum(histogram, 0) < wanted
    middle, ties = tl.sum(is_below.to(tl.int32), 0), wanted - tl.sum(tl.where(is_below, histogram, 0), 0)
    tl.debug_barrier()

    # A stable partition. The first half also takes the first ties of the middle bin. One sum counts both kinds.
    below, tied = 0, 0
    for start in range(0, count, CHUNK):
        at = start + tl.arange(0, CHUNK)
        code, tokens = tl.load(codes + at, at < count, 64), tl.load(order + at, at < count)
        kinds = tl.where(code < middle, 1, tl.where(code == middle, 1 << 16, 0))
        before = tl.cumsum(kinds, 0) - kinds
        tie_rank = tied + (before >> 16)
        firsts = below + (before & 0xFFFF) + tl.minimum(tie_rank, ties)
        is_first = (code < middle) | (code == middle) & (tie_rank < ties)
        tl.store(halved + tl.where(is_first, firsts, wanted + at - firsts), tokens, at < count)
        both = tl.sum(kinds, 0)
        below, tied = below + (both & 0xFFFF), tied + (both >> 16)
