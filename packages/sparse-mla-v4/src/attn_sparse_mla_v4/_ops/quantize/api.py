"""`quantize` and `index_queries`: activations as the operands of FP8 and MXFP4 GEMMs."""

import torch
from torch import Tensor

from attn_core.plugin import caches, checks
from attn_sparse_mla_v4._ops import checker, quantized, transform
from attn_sparse_mla_v4._ops.quantize.args import QuantizeArgs, QueriesArgs


def quantize(
    x: Tensor,
    *,
    gain: Tensor | None = None,
    eps: float = 1e-6,
    positions: Tensor | None = None,
    cos_sin: Tensor | None = None,
    out: quantized.Quantized | None = None,
    unquantized: Tensor | None = None,
    backend: str | None = None,
) -> quantized.Quantized:
    """e4m3 codes, with a power-of-two scale for every 128 channels.

    Args:
        x: [T, K], or [T, G, K] for a grouped GEMM. K is a multiple of 128.
        gain: fp32 [K]. Each row is first RMS-normalised with it, and rounded to x's dtype.
        eps: The norm's.
        positions: int64 [T]. With `cos_sin`, each 512 channels are a head of attention's output, and are rotated back.
        cos_sin: As in `attn_core.QueryRope`.
        out: Is written and returned.
        unquantized: Like x. It receives the rows as they are before quantising.
        backend: Pins a backend by name.
    """
    checked = checker.Arguments("x", x, checks.FLOATS)
    shape = tuple(checked.rows("x", x, x.dtype, ("T", "K"), ("T", "G", "K")).shape)
    quantized.check_channels("x", x)
    checks.check_number("eps", eps)
    gain = None if gain is None else checked.packed("gain", gain, torch.float32, shape[-1:])
    positions = checked.rotation(positions, cos_sin, len(x), caches.VALUE_DIM)
    if positions is not None and shape[-1] % caches.VALUE_DIM:
        raise ValueError(f"x has shape {shape}; with positions its last axis must be a multiple of {caches.VALUE_DIM}")
    out = quantized.checked_out(checked, "out", out, x, shape)
    if unquantized is not None:
        checked.out("unquantized", unquantized, x.dtype, shape)
    checker.run(
        QuantizeArgs(x, gain, positions, cos_sin, out.values, out.scales, unquantized, float(eps)), backend, x.numel()
    )
    return out


def index_queries(
    q: Tensor,
    weights: Tensor,
    *,
    positions: Tensor | None = None,
    cos_sin: Tensor | None = None,
    hadamard: bool = False,
    mxfp4: bool = False,
    scale: float | None = None,
    out: tuple[Tensor, Tensor, Tensor | None] | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Rotates and quantises the indexer's queries as `insert_rows` does its keys, and scales their weights.

    Args:
        q: [T, H, 128].
        weights: [T, H], in q's dtype.
        positions: int64 [T], with `cos_sin`.
        cos_sin: fp32 [positions, R].
        hadamard: As for the keys.
        mxfp4: Otherwise the codes are e4m3, and each head's scale is multiplied into its weight.
        scale: Multiplies the weights; by default (128 H) ** -0.5.
        out: Contiguous tensors like the result.
        backend: Pins a backend by name.

    Returns:
        The `q`, `weights` and `q_scales` of `index_logits`. The last is None without `mxfp4`.
    """
    checked = checker.Arguments("q", q, checks.FLOATS)
    tokens, heads, _ = checked.rows("q", q, q.dtype, ("T", "H", transform.INDEX_DIM)).shape
    checked.tensor("weights", weights, q.dtype, (tokens, heads))
    positions = checked.rotation(positions, cos_sin, tokens, transform.INDEX_DIM)
    checks.check_flag("hadamard", hadamard)
    checks.check_flag("mxfp4", mxfp4)
    scale = checks.checked_scale(scale, max(heads.__index__(), 1) * transform.INDEX_DIM)
    codes, scaled, scales = checker.parts_of("out", out, 3)
    codes = checked.out(
        "out[0]",
        codes,
        quantized.NIBBLES if mxfp4 else quantized.FP8,
        (tokens, heads, transform.INDEX_DIM >> mxfp4),
        whole=True,
    )
    scaled = checked.out("out[1]", scaled, torch.float32, (tokens, heads), whole=True)
    scales = checked.out("out[2]", scales, torch.int32, (tokens, heads), whole=True) if mxfp4 else None
    checker.run(QueriesArgs(q, weights, positions, cos_sin, codes, scales, scaled, scale, hadamard), backend, q.numel())
    return codes, scaled, scales
