"""The operands of FP8 GEMMs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from attn_core.plugin import caches, checks
from attn_sparse_mla_v4._codecs import from_mxfp4
from attn_sparse_mla_v4._ops.checker import Arguments

BLOCK = 128
FP8, NIBBLES = torch.float8_e4m3fn, (torch.uint8, torch.int8)


@dataclass(frozen=True)
class Quantized:
    """Codes and their scales, in one of three forms. A word is an int32 of four UE8M0 bytes, the first the lowest.

    By row:   e4m3 [..., K] and words [..., ceil(K / 512)], a scale for 128 channels. Activations take this form.
    By block: e4m3 [N, K] and fp32 [N / 128, K / 128], as the released weights are.
    MXFP4:    uint8 or int8 [N, K / 2] and words [N, K / 128], a scale for 32 channels.
    """

    values: Tensor
    scales: Tensor
    """With any strides."""


def words_of(channels: int) -> int:
    return -(-channels // (4 * BLOCK))


def allocate(like: Tensor, shape: tuple[int, ...]) -> Quantized:
    """By row, for [T, K] or [T, G, K]: group-major, with token-major scales."""
    rows, *groups, channels = shape
    values = like.new_empty(*groups, rows, channels, dtype=FP8).movedim(-2, 0)
    scales = like.new_empty(*groups, words_of(channels), (rows + 3) // 4 * 4, dtype=torch.int32)
    return Quantized(values, scales[..., :rows].movedim(-1, 0))


def check_channels(name: str, x: Tensor) -> None:
    if not x.shape[-1] or x.shape[-1] % BLOCK:
        raise ValueError(f"{name} has shape {tuple(x.shape)}; its last axis must be a positive multiple of {BLOCK}")


def checked_out(
    checked: Arguments, name: str, out: Quantized | None, like: Tensor, shape: tuple[int, ...]
) -> Quantized:
    if out is None:
        return allocate(like, shape)
    checks.check_type(name, out, Quantized)
    checked.rows(f"{name}.values", out.values, FP8, shape)
    checked.tensor(f"{name}.scales", out.scales, torch.int32, (*shape[:-1], words_of(shape[-1])))
    checks.check_writable(f"{name}.values", out.values)
    checks.check_writable(f"{name}.scales", out.scales)
    return out


def check_weight(checked: Arguments, name: str, weight: Quantized, channels: int, *, any_form: bool = False) -> None:
    checks.check_type(name, weight, Quantized)
    values, scales = weight.values, weight.scales
    is_mxfp4 = any_form and getattr(values, "dtype", None) in NIBBLES
    checked.rows(f"{name}.values", values, NIBBLES if is_mxfp4 else FP8, ("N", channels // 2 if is_mxfp4 else channels))
    if not len(values) or len(values) % BLOCK:
        raise ValueError(f"{name}.values has {len(values)} rows; it takes a positive multiple of {BLOCK}")
    if is_mxfp4 or (any_form and getattr(scales, "dtype", None) == torch.int32):
        words = channels // BLOCK if is_mxfp4 else words_of(channels)
        checked.tensor(f"{name}.scales", scales, torch.int32, (len(values), words))
    else:
        checked.tensor(f"{name}.scales", scales, torch.float32, (len(values) // BLOCK, channels // BLOCK))


def by_block(weight: Tensor) -> Quantized:
    blocks = weight.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK)).transpose(1, 2)
    codes, exponents = caches.to_fp8(blocks.flatten(2), BLOCK * BLOCK, caches.OUTPUT_FLOOR)
    return Quantized(codes.view(blocks.shape).transpose(1, 2).reshape(weight.shape), caches.scale_of(exponents[..., 0]))


def scales_by_row(of_blocks: Tensor) -> Tensor | None:
    """The same scales as words, if all are powers of two. Rows lie next to each other, as the kernels read them."""
    bits = of_blocks.view(torch.int32)
    exponents = bits >> 23
    if ((bits != exponents << 23) | (exponents < 1) | (exponents > 254)).any():
        return None
    padded = torch.nn.functional.pad(exponents.to(torch.uint8), (0, -bits.shape[1] % 4))
    return padded.view(torch.int32).T.repeat_interleave(BLOCK, 1).contiguous().T


def widened(values: Tensor, scales: Tensor) -> Tensor:
    """Any of the three forms as fp32."""
    if scales.dtype != torch.int32:
        return caches.from_fp8(values, scales.repeat_interleave(BLOCK, 0)[: len(values)])
    exponents = (scales[..., None] >> torch.arange(0, 32, 8, device=scales.device) & 255).flatten(-2)
    if values.dtype in NIBBLES:
        return from_mxfp4(values.view(torch.uint8), exponents).float()
    return caches.from_fp8(values, caches.scale_of(exponents[..., : values.shape[-1] // BLOCK]))
