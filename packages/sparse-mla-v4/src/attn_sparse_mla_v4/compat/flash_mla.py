"""The sparse functions of FlashMLA, with its own conventions. See docs/sparse-mla.md."""

from dataclasses import dataclass

import torch
from torch import Tensor

from attn_core import KVPool, sparse_mla
from attn_core._ops import checks
from attn_core._ops.sparse_mla.layouts import BYTES
from attn_core._ops.sparse_mla.options import VALUE_DIM

__all__ = ["FlashMLASchedMeta", "flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata", "install"]


@dataclass
class FlashMLASchedMeta:
    """Our kernels need no plan, so these fields keep their defaults, and one object serves any call."""

    have_initialized: bool = False
    config: object = None
    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    return FlashMLASchedMeta(), None


def _check_rank(name: str, x: Tensor, dtypes: tuple[torch.dtype, ...], axes: tuple[object, ...]) -> None:
    checks.check_tensor(name, x, dtypes, None)
    if x.ndim != len(axes) or any(axis == 1 and size != 1 for axis, size in zip(axes, x.shape, strict=True)):
        raise ValueError(f"{name} has shape {tuple(x.shape)}; it takes [{', '.join(map(str, axes))}]")


def _check_widths(q: Tensor, name: str, value_dim: int) -> None:
    if q.shape[-1] not in (512, 576):
        raise ValueError(f"q has shape {tuple(q.shape)}; its last axis takes 512 or 576")
    if value_dim != VALUE_DIM:
        raise ValueError(f"{name} is {value_dim!r}; it takes {VALUE_DIM}")


def _their_lse(lse: Tensor) -> Tensor:
    """A row that sees nothing has +inf there."""
    return lse.nan_to_num_(nan=torch.nan, posinf=torch.inf, neginf=torch.inf)


@torch.no_grad()
def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Prefill. Returns out [s_q, h, 512], and max_logits and lse [s_q, h], in natural log and without the sink."""
    _check_rank("q", q, checks.FLOATS, ("s_q", "h", "d_qk"))
    _check_rank("kv", kv, (q.dtype,), ("s_kv", 1, "d_qk"))
    _check_rank("indices", indices, (torch.int32,), ("s_q", 1, "topk"))
    _check_widths(q, "d_v", d_v)
    result, lse, max_logits = sparse_mla(
        q, KVPool(kv, indices[:, 0], topk_length),
        scale=sm_scale, sink=attn_sink, out=out, return_lse=True, return_max_logits=True,
    )  # fmt: skip
    return result, max_logits, _their_lse(lse)


@torch.no_grad()
def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Sparse decode over FP8 caches. Returns out [b, s_q, h, 512] and lse [b, h, s_q]."""
    if indices is None:
        raise ValueError(
            "indices is None, which selects FlashMLA's dense decode; that is outside attn-sparse-mla-v4, "
            "which takes int32 [b, s_q, topk]"
        )
    for name, value, wanted in (("causal", causal, False), ("is_fp8_kvcache", is_fp8_kvcache, True)):
        if bool(value) != wanted:
            raise ValueError(f"{name} is {value!r}; with indices it takes {wanted}")
    if num_splits is not None:
        raise ValueError(f"num_splits is {num_splits!r}; it takes None")
    _check_rank("q", q, checks.FLOATS, ("b", "s_q", "h", "d_qk"))
    _check_rank("k_cache", k_cache, BYTES, ("pages", "page_size", 1, "bytes"))
    _check_widths(q, "head_dim_v", head_dim_v)

    extra = None
    if extra_k_cache is not None and extra_indices_in_kvcache is not None:
        _check_rank("extra_k_cache", extra_k_cache, BYTES, ("pages", "page_size", 1, "bytes"))
        extra = KVPool(extra_k_cache, extra_indices_in_kvcache, extra_topk_length)
    elif any(x is not None for x in (extra_k_cache, extra_indices_in_kvcache, extra_topk_length)):
        missing = "extra_k_cache" if extra_k_cache is None else "extra_indices_in_kvcache"
        raise ValueError(f"{missing} is None; a second pool takes both extra_k_cache and extra_indices_in_kvcache")
    result, lse = sparse_mla(
        q, KVPool(k_cache, indices, topk_length), extra, scale=softmax_scale, sink=attn_sink, out=out, return_lse=True
    )
    return result, _their_lse(lse).mT


def install() -> None:
    """Make `import flash_mla` give these functions in this process. Call it before importing the engine.

    If the real package is installed, its other functions keep working, and so does its dense decode.
    """
    from attn_sparse_mla_v4.compat import _beside_flash_mla

    _beside_flash_mla.install(__name__)
