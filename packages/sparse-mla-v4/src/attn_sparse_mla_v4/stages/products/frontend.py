"""The persistent frontend."""

from functools import partial
from typing import Any

from torch import Tensor

from attn_sparse_mla_v4.stages import quantized
from attn_sparse_mla_v4.stages.arguments import parts_of
from attn_sparse_mla_v4.stages.products import linear, stem
from attn_sparse_mla_v4.stages.quantized import Quantized
from attn_sparse_mla_v4.stages.registration import Stage


def _reference(
    x: Tensor, weight: Tensor, weight_scales: Tensor, q_gain: Tensor, kv_gain: Tensor, positions: Tensor,
    cos_sin: Tensor, latent: Tensor, latent_scales: Tensor, keys: Tensor, eps: float, wq_b: Tensor, wq_b_scales: Tensor,
    q: Tensor,
) -> None:  # fmt: skip
    stem.Stem(
        x, weight, weight_scales, q_gain, kv_gain, positions, cos_sin, latent, latent_scales, keys, eps
    ).reference(None)
    linear.product(latent, latent_scales, wq_b, wq_b_scales, q)


FRONTEND = Stage(
    "frontend", _reference, writes=(*stem.WRITTEN, "q"), aligned=(*stem.ALIGNED, "wq_b", "q"), dims=stem.DIMS,
    features=stem.FEATURES, kernel=partial(stem.launch, "frontend"),
)  # fmt: skip


def frontend(
    x: Tensor,
    stacked: Quantized,
    wq_b: Quantized,
    *,
    q_gain: Tensor,
    kv_gain: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    eps: float = 1e-6,
    out: tuple[Quantized, Tensor, Tensor] | None = None,
    backend: str | None = None,
) -> tuple[Quantized, Tensor, Tensor]:
    """From a layer's input to its keys and raw queries, in one launch that takes the whole GPU.

    Args:
        x: [T, D].
        stacked: wq_a on top of wkv, [Rq + d, D], by block.
        wq_b: [H d, Rq], by block.
        q_gain: fp32 [Rq], of the latent's norm.
        kv_gain: fp32 [d], of the key's norm.
        positions: int64 [T].
        cos_sin: fp32 [positions, R].
        eps: Of both norms.
        out: Buffers like the result.
        backend: Pins a backend by name.

    Returns:
        The normalised latent [T, Rq], the normalised and rotated keys [T, d], and the raw queries [T, H d].
    """
    buffers: tuple[Any, ...] = parts_of("out", out, 3)
    checked, first = stem.checked_stem(x, stacked, q_gain, kv_gain, positions, cos_sin, eps, *buffers[:2])
    quantized.check_weight(checked, "wq_b", wq_b, len(q_gain))
    q = checked.out("out[2]", buffers[2], x.dtype, (len(x), len(wq_b.values)))
    forward = FRONTEND.resolve(x, backend, first.dims, (first.is_wide,))
    if len(x):
        forward(*first, wq_b.values, wq_b.scales, q)
    return Quantized(first.latent, first.latent_scales), first.keys, q
