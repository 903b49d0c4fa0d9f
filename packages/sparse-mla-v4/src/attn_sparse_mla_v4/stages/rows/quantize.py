"""Activations as the operand of an FP8 product."""

import torch
from torch import Tensor

from attn_core._ops import checks
from attn_core._ops.sparse_mla import layouts
from attn_core._ops.sparse_mla.arguments import check_number
from attn_core._ops.sparse_mla.options import VALUE_DIM
from attn_core._ops.sparse_mla.reference import OUTPUT_FLOOR, rotated
from attn_sparse_mla_v4.stages.arguments import Arguments, rope_dim
from attn_sparse_mla_v4.stages.quantized import BLOCK, Quantized, check_channels, checked_out
from attn_sparse_mla_v4.stages.registration import Stage
from attn_sparse_mla_v4.stages.rows.transform import transformed

WIDEST_NORM = 2048  # of the kernels


def reference(
    x: Tensor, gain: Tensor | None, positions: Tensor | None, cos_sin: Tensor | None, values: Tensor, scales: Tensor,
    unquantized: Tensor | None, eps: float,
) -> None:  # fmt: skip
    rows = transformed(x, gain, eps, None, None, False).to(x.dtype).float()
    if positions is not None and cos_sin is not None:
        rows = rotated(rows.reshape(len(x), -1, VALUE_DIM), positions, cos_sin, inverse=True).view(x.shape)
    if unquantized is not None:
        unquantized.copy_(rows)
    codes, exponents = layouts.to_fp8(rows, BLOCK, OUTPUT_FLOOR)
    values.copy_(codes)
    padded = torch.nn.functional.pad(exponents, (0, -exponents.shape[-1] % 4))
    scales.copy_(padded.flatten().view(torch.int32).view(scales.shape))


QUANTIZE = Stage(
    "quantize", reference, writes=("values", "scales", "unquantized"),
    aligned=("x", "gain", "cos_sin", "values", "unquantized"), dims={"rope_dim": 64}, features=("norm_above_2048",),
)  # fmt: skip


def quantize(
    x: Tensor,
    *,
    gain: Tensor | None = None,
    eps: float = 1e-6,
    positions: Tensor | None = None,
    cos_sin: Tensor | None = None,
    out: Quantized | None = None,
    unquantized: Tensor | None = None,
    backend: str | None = None,
) -> Quantized:
    """e4m3 codes, with a power-of-two scale for every 128 channels.

    Args:
        x: [T, K], or [T, G, K] for a grouped product. K is a multiple of 128.
        gain: fp32 [K]. Each row is first RMS-normalised with it, and rounded to x's dtype.
        eps: The norm's.
        positions: int64 [T]. With `cos_sin`, each 512 channels are a head of attention's output, and are rotated back.
        cos_sin: As in `attn_core.QueryRope`.
        out: Is written and returned.
        unquantized: Like x. It receives the rows as they are before quantising.
        backend: Pins a backend by name.
    """
    checked = Arguments("x", x, checks.FLOATS)
    shape = tuple(checked.rows("x", x, x.dtype, ("T", "K"), ("T", "G", "K")).shape)
    check_channels("x", x)
    check_number("eps", eps)
    gain = None if gain is None else checked.packed("gain", gain, torch.float32, shape[-1:])
    positions = checked.rotation(positions, cos_sin, len(x), VALUE_DIM)
    if positions is not None and shape[-1] % VALUE_DIM:
        raise ValueError(f"x has shape {shape}; with positions its last axis must be a multiple of {VALUE_DIM}")
    out = checked_out(checked, "out", out, x, shape)
    if unquantized is not None:
        checked.out("unquantized", unquantized, x.dtype, shape)
    forward = QUANTIZE.resolve(x, backend, (rope_dim(cos_sin),), (gain is not None and shape[-1] > WIDEST_NORM,))
    if x.numel():
        forward(x, gain, positions, cos_sin, out.values, out.scales, unquantized, float(eps))
    return out
