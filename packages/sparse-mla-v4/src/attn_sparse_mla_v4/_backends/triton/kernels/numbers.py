"""Rotation and 8-bit conversions. They also work on GPUs without FP8 instructions."""

import triton
import triton.language as tl

from attn_core.plugin.triton import Float, Int, Ptr


@triton.jit
def rotated(x: Float, position: Int, table: Ptr, table_rows: Int, table_stride: Int, DIRECTION: tl.constexpr) -> Float:
    """Turns the last 64 columns. A negative position leaves them as they are, and one beyond the table gives NaN."""
    WIDTH: tl.constexpr = x.shape[1]
    pair = tl.arange(0, WIDTH // 2) - (WIDTH // 2 - 32)
    cos_sin, turns = table + position * table_stride + pair, (position >= 0) & (pair >= 0)
    cos = tl.load(cos_sin, turns & (position < table_rows), tl.where(turns, float("nan"), 1.0))[None, :]
    sin = tl.load(cos_sin + 32, turns & (position < table_rows), 0.0)[None, :] * DIRECTION
    a, b = tl.split(tl.reshape(x, [x.shape[0], WIDTH // 2, 2]))
    return tl.reshape(tl.join(a * cos - b * sin, a * sin + b * cos), x.shape)


@triton.jit
def scale_of(exponents: Int) -> Float:
    return tl.maximum(exponents.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)


@triton.jit
def from_e4m3(codes: Int, HAS_FP8: tl.constexpr) -> Float:
    if HAS_FP8:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        bits = codes.to(tl.int32)
        halves = ((bits & 127) << 7 | (bits & 128) << 8).to(tl.uint16).to(tl.float16, bitcast=True)
        values = tl.where(bits & 127 == 127, float("nan"), halves.to(tl.float32) * 256)
    return values


@triton.jit
def from_e2m1(codes: Int) -> Float:
    """Two channels from each byte. A code's bits are those of an fp16 number that is 2**14 times smaller."""
    nibbles = tl.reshape(tl.join(codes & 15, codes >> 4), [codes.shape[0], 2 * codes.shape[1]]).to(tl.int32)
    return ((nibbles & 7) << 9 | (nibbles & 8) << 12).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 2**14


@triton.jit
def to_e4m3(x: Float) -> Int:
    """Rounds magnitudes of at most 448 to the nearest code, ties to even."""
    size = tl.abs(x)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    subnormal = (size + 2.0**14).to(tl.int32, bitcast=True) & 15  # at 2**14, floats are 2**-9 apart
    codes = tl.where(size < 2.0**-6, subnormal, tl.where(size <= 448, normal, 127))
    return (codes | x.to(tl.int32, bitcast=True) >> 24 & 128).to(tl.uint8)


@triton.jit
def through_bf16(x: Float, DTYPE: tl.constexpr) -> Float:
    """A cache's rows are bf16 numbers, whatever q's dtype."""
    if tl.bfloat16 != DTYPE:
        bits = x.to(tl.int32, bitcast=True)
        x = tl.where(x == x, ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).to(tl.float32, bitcast=True), x)
    return x.to(DTYPE)


@triton.jit
def from_bf16(words: Int, DTYPE: tl.constexpr) -> Float:
    if tl.bfloat16 == DTYPE:
        values = words.to(DTYPE, bitcast=True)
    else:
        values = (words.to(tl.int32) << 16).to(tl.float32, bitcast=True).to(DTYPE)
    return values
