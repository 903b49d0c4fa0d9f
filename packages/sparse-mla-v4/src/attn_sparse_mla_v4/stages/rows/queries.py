"""The indexer's queries and weights, as `index_logits` takes them."""

import torch
from torch import Tensor

from attn_core._ops import checks
from attn_sparse_mla_v4._codecs import CODECS
from attn_sparse_mla_v4.stages.arguments import Arguments, parts_of, rope_dim
from attn_sparse_mla_v4.stages.quantized import FP8, NIBBLES
from attn_sparse_mla_v4.stages.registration import Stage
from attn_sparse_mla_v4.stages.rows.transform import INDEX_DIM, transformed


def reference(
    q: Tensor, weights: Tensor, positions: Tensor | None, cos_sin: Tensor | None, codes: Tensor, scales: Tensor | None,
    scaled_weights: Tensor, scale: float, hadamard: bool,
) -> None:  # fmt: skip
    rows = transformed(q, None, 0, positions, cos_sin, hadamard).bfloat16() if positions is not None or hadamard else q
    data, factors = CODECS["index-fp8" if scales is None else "index-mxfp4"].encode(rows.flatten(0, 1))
    codes.view(torch.uint8).copy_(data.view(codes.shape))
    scaled_weights.copy_(weights.float() * scale)
    if scales is None:
        scaled_weights.mul_(factors.view(torch.float32).view(weights.shape))
    else:
        scales.copy_(factors.view(torch.int32).view(weights.shape))


INDEX_QUERIES = Stage(
    "index_queries", reference, writes=("codes", "scales", "scaled_weights"), aligned=("q", "cos_sin", "codes"),
    dims={"rope_dim": 64},
)  # fmt: skip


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
    checked = Arguments("q", q, checks.FLOATS)
    tokens, heads, _ = checked.rows("q", q, q.dtype, ("T", "H", INDEX_DIM)).shape
    checked.tensor("weights", weights, q.dtype, (tokens, heads))
    positions = checked.rotation(positions, cos_sin, tokens, INDEX_DIM)
    checks.check_flag("hadamard", hadamard)
    checks.check_flag("mxfp4", mxfp4)
    scale = checks.checked_scale(scale, max(heads.__index__(), 1) * INDEX_DIM)
    codes, scaled, scales = parts_of("out", out, 3)
    codes = checked.out("out[0]", codes, NIBBLES if mxfp4 else FP8, (tokens, heads, INDEX_DIM >> mxfp4), whole=True)
    scaled = checked.out("out[1]", scaled, torch.float32, (tokens, heads), whole=True)
    scales = checked.out("out[2]", scales, torch.int32, (tokens, heads), whole=True) if mxfp4 else None
    forward = INDEX_QUERIES.resolve(q, backend, (rope_dim(cos_sin),))
    if q.numel():
        forward(q, weights, positions, cos_sin, codes, scales, scaled, scale, hadamard)
    return codes, scaled, scales
