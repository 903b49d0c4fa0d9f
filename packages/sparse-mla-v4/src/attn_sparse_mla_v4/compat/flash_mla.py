"""The sparse functions of FlashMLA, with its own conventions. See docs/integrations/flashmla.md."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from attn_core import KVPool, sparse_mla
from attn_core.plugin import caches, checks, stand_ins
from attn_sparse_mla_v4._stand_ins import FLASH_MLA

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_decoding_metadata",
    "get_mla_metadata",
    "install",
]

# By the bytes of a row and the name that SGLang's build gives the format. Its legacy kernels split V4.1's pages.
_LAYOUTS = {
    (656, "V32"): "v3.2",
    (584, "V4"): "v4",
    (528, "V41"): "v4.1",
    (288, "V41_FP4"): "v4.1-fp4",
    (528, "V32_NO_ROPE"): "v3.2-no-rope",
}


@dataclass
class FlashMLASchedMeta:
    """Our kernels need no plan, so these fields keep their defaults, and one object serves any call."""

    have_initialized: bool = False
    config: object = None
    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    """As in FlashMLA, no argument has an effect."""
    return FlashMLASchedMeta(), None


def get_mla_decoding_metadata(
    seqlens_k: Tensor,
    num_q_tokens_per_head_k: int,
    h_k: int,
    h_q: int | None = None,
    is_fp8_kvcache: bool = False,
    topk: int | None = None,
    use_legacy: bool = False,
) -> tuple[Tensor, Tensor]:
    """Zeros in place of the plan that SGLang keeps in buffers of its own."""
    return seqlens_k.new_zeros(1, 8), seqlens_k.new_zeros(len(seqlens_k) + 1)


def _refuse(**arguments: object) -> None:
    for name, value in arguments.items():
        if isinstance(value, Tensor) or value:
            given = "a tensor" if isinstance(value, Tensor) else repr(value)
            raise stand_ins.UnimplementedError(
                f"{name} is {given}, which attn-sparse-mla-v4 does not implement; leave it out"
            )


def _layout(name: str, cache: Tensor, q: Tensor, kv_format: str | None, use_legacy: bool | None) -> str:
    _check_rank(name, cache, caches.BYTES, ("pages", "page_size", 1, "bytes"))
    size = cache.shape[3]
    layout = next((each for key, each in _LAYOUTS.items() if key == (size, kv_format or key[1])), None)
    if layout is None or caches.LAYOUTS[layout].channels != q.shape[3]:
        forms = (f"{key[0]}, {caches.LAYOUTS[each].channels} and {key[1]!r}" for key, each in _LAYOUTS.items())
        raise stand_ins.UnimplementedError(
            f"{name} has rows of {size} bytes, q has {q.shape[3]} channels, and kv_format is {kv_format!r}; "
            f"they take {'; or '.join(forms)}"
        )
    if not layout.startswith("v4.1"):
        return layout
    if use_legacy is None:
        raise stand_ins.UnimplementedError(
            f"use_legacy is None, and {name}'s rows of {size} bytes can have several layouts; it takes False for V4.1 "
            "token by token, or True where a page's scales follow its data"
        )
    return f"{layout}-split" if use_legacy else layout


def _check_rank(name: str, x: Tensor, dtypes: tuple[torch.dtype, ...], axes: tuple[object, ...]) -> None:
    checks.check_tensor(name, x, dtypes, None)
    if x.ndim != len(axes) or any(axis == 1 and size != 1 for axis, size in zip(axes, x.shape, strict=True)):
        raise ValueError(f"{name} has shape {tuple(x.shape)}; it takes [{', '.join(map(str, axes))}]")


def _check_widths(q: Tensor, name: str, value_dim: int) -> None:
    if q.shape[-1] not in (512, 576):
        raise ValueError(f"q has shape {tuple(q.shape)}; its last axis takes 512 or 576")
    if value_dim != caches.VALUE_DIM:
        raise ValueError(f"{name} is {value_dim!r}; it takes {caches.VALUE_DIM}")


def _their_lse(lse: Tensor) -> Tensor:
    """A row that sees nothing has +inf there."""
    return lse.nan_to_num_(nan=torch.nan, posinf=torch.inf, neginf=torch.inf)


@stand_ins.beside(stand_ins.or_theirs)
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
    *,
    indexer_topk: int = 0,
    use_legacy: bool = False,
    return_log2_lse: bool | None = None,
) -> tuple[Tensor | None, ...]:
    """Prefill. Returns out [s_q, h, 512], and max_logits and lse [s_q, h], in natural log and without the sink.

    An `indexer_topk` above 0 adds the lse over so many of each query's first indices. With `return_log2_lse`, True
    gives all but out in base 2, and False gives None for them. `use_legacy` chooses between two sets of FlashMLA's
    kernels that compute the same.
    """
    checks.check_count("indexer_topk", indexer_topk, 0)
    _check_rank("q", q, checks.FLOATS, ("s_q", "h", "d_qk"))
    _check_rank("kv", kv, (q.dtype,), ("s_kv", 1, "d_qk"))
    _check_rank("indices", indices, (torch.int32,), ("s_q", 1, "topk"))
    _check_widths(q, "d_v", d_v)
    attend = partial(sparse_mla, q, KVPool(kv, indices[:, 0], topk_length), scale=sm_scale, sink=attn_sink, out=out)
    if return_log2_lse is False:
        return attend(), *[None] * (3 if indexer_topk else 2)
    result, lse, max_logits = attend(return_lse=True, return_max_logits=True)
    statistics = [max_logits, _their_lse(lse)]
    if indexer_topk:
        first = KVPool(
            kv, indices[:, 0, :indexer_topk], None if topk_length is None else topk_length.clamp(max=indexer_topk)
        )
        statistics.append(_their_lse(sparse_mla(q, first, scale=sm_scale, return_lse=True)[1]))
    return result, *(x.mul_(math.log2(math.e)) if return_log2_lse else x for x in statistics)


@stand_ins.beside(stand_ins.or_theirs)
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
    is_fp8_kvcache: bool | None = None,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
    enable_batch_invariant: bool = False,
    *,
    use_legacy: bool | None = None,
    kv_format: str | None = None,
    descale_q: None = None,
    descale_k: None = None,
    heads_per_group: int = 0,
    return_lse: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Sparse decode over quantised caches. Returns out [b, s_q, h, 512] and lse [b, h, s_q].

    `return_lse` is our own. False gives None for the lse, which saves a launch.
    """
    if indices is None:
        raise stand_ins.UnimplementedError(
            "indices is None, which selects FlashMLA's dense decode; that is outside attn-sparse-mla-v4, "
            "which takes int32 [b, s_q, topk]"
        )
    _refuse(descale_q=descale_q, descale_k=descale_k, heads_per_group=heads_per_group)
    if isinstance(out, bool):  # upstream has no `out`, so that is the next argument
        out, enable_batch_invariant = None, out
    for name, value, wanted in (("causal", causal, False), ("is_fp8_kvcache", is_fp8_kvcache, True)):
        if value is not None and bool(value) != wanted:
            raise ValueError(f"{name} is {value!r}; with indices it takes {wanted}")
    if num_splits is not None:
        raise ValueError(f"num_splits is {num_splits!r}; it takes None")
    _check_rank("q", q, checks.FLOATS, ("b", "s_q", "h", "d_qk"))
    _check_widths(q, "head_dim_v", head_dim_v)
    layout = _layout("k_cache", k_cache, q, kv_format, use_legacy)

    extra = None
    if extra_k_cache is not None and extra_indices_in_kvcache is not None:
        is_alike = getattr(extra_k_cache, "shape", ())[3:] == k_cache.shape[3:]
        extra_layout = _layout("extra_k_cache", extra_k_cache, q, kv_format if is_alike else None, use_legacy)
        extra = KVPool(extra_k_cache, extra_indices_in_kvcache, extra_topk_length, extra_layout)
    elif any(x is not None for x in (extra_k_cache, extra_indices_in_kvcache, extra_topk_length)):
        missing = "extra_k_cache" if extra_k_cache is None else "extra_indices_in_kvcache"
        raise ValueError(f"{missing} is None; a second pool takes both extra_k_cache and extra_indices_in_kvcache")
    results = sparse_mla(
        q,
        KVPool(k_cache, indices, topk_length, layout),
        extra,
        scale=softmax_scale,
        sink=attn_sink,
        out=out,
        return_lse=return_lse,
        batch_invariant=bool(enable_batch_invariant),
    )
    return (results[0], _their_lse(results[1]).mT) if return_lse else (results, None)


install = FLASH_MLA.install
