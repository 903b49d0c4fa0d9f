"""Hooks around SGLang's kernels. Each gets the engine's function first, and leaves to it what we do not serve."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from torch import Tensor

from attn_core import KVPool, sparse_mla
from attn_core.plugin import caches, stand_ins
from attn_sparse_mla_v4 import entry_slots, learned_topk
from attn_sparse_mla_v4._engines import SGLANG
from attn_sparse_mla_v4._ops.select_entries import MAX_WORKSPACE
from attn_sparse_mla_v4.compat import deep_gemm, flash_mla
from attn_sparse_mla_v4.integrations._serving import serves

Theirs = Callable[..., Any]

_KERNELS, _ATTENTION = "sglang.kernels.ops.attention", "sglang.srt.layers.attention"
_DSA = f"{_ATTENTION}.dsa_backend.DeepseekSparseAttnBackend"
# The engine's top-k is faster for one or two rows that are this long.
_FEW_ROWS, _LONG_ROW = 2, 2**16
# Each part of a prefill costs the indexer of V3.2 a dozen launches, which smaller parts would not hide.
_MOST_LOGITS_BYTES = 2**30
# The versions that we tried discard the statistics of the two attention calls below.
_MAY_READ_STATISTICS = SGLANG.version() not in SGLANG.tried


def _leave(why: str) -> None:
    raise stand_ins.UnimplementedError(why)


def _settings() -> Any:
    from sglang.srt.runtime_context import get_exec

    return get_exec()


def _is_deterministic() -> bool:
    return _settings().deterministic.enable_deterministic_inference


def _prefill(*args: Any, use_legacy: bool = True, **kwargs: Any) -> Any:
    in_base_2 = (use_legacy or None) if _MAY_READ_STATISTICS else False
    return flash_mla.flash_mla_sparse_fwd(*args, return_log2_lse=in_base_2, **kwargs)


def _decode(*args: Any, use_legacy: bool = True, **kwargs: Any) -> Any:
    """V4's call. That of V3.2 brings a plan as tensors, and comes here only if the ranks share its keys."""
    if args or kwargs.get("num_splits") is not None or not kwargs.get("is_fp8_kvcache"):
        _leave("another model's call")
    return flash_mla.flash_mla_with_kvcache(
        use_legacy=use_legacy, enable_batch_invariant=_is_deterministic(), return_lse=_MAY_READ_STATISTICS, **kwargs
    )


def _v4_heads(layer: Any, num_tokens: int) -> int:
    if (
        _settings().kernel.dsv4_prefill_backend not in ("auto", "flashmla_sparse")
        or "SGLANG_DSV4_Q8KV8_PREFILL" in os.environ
    ):
        _leave("the user has chosen a prefill kernel, which may need padded heads")
    return layer.n_local_heads


def _attend(backend: Any, q: Tensor, cache: Tensor, slots: Tensor, lengths: Tensor | None, **options: Any) -> Tensor:
    """V3.2's and GLM-5's call. The lengths only save time: the slots after them are -1."""
    if q.dtype != torch.bfloat16 or q.shape[-1] not in (512, 576) or len(slots) < len(q):
        _leave("not the attention of V3.2")
    if lengths is not None and (len(lengths) < len(q) or backend.dsa_index_kpool > 1):
        lengths = None
    layout = None if cache.dtype == q.dtype else "v3.2" if q.shape[-1] > caches.VALUE_DIM else "v3.2-no-rope"
    if layout is not None and cache.shape[-1] != caches.LAYOUTS[layout].row_bytes:
        _leave("a cache without scales")
    pages = cache.view(-1, 1, 1, cache.shape[-1])
    pool = KVPool(pages, slots[: len(q)], None if lengths is None else lengths[: len(q)], layout)
    return sparse_mla(q, pool, batch_invariant=_is_deterministic(), **options)


def _joined(q_nope: Tensor, q_rope: Tensor) -> Tensor:
    from sglang.srt.layers.attention import dsa_backend

    whole = dsa_backend._adjacent_absorbed_q(q_nope, q_rope)
    return dsa_backend.concat_mla_absorb_q_general(q_nope, q_rope) if whole is None else whole


def _dsa_q(backend: Any, q_nope: Tensor, q_rope: Tensor) -> Tensor:
    return _joined(q_nope, q_rope)


def _dsa_fp8(
    backend: Any,
    q_all: Tensor,
    kv_cache: Tensor,
    v_head_dim: int,
    sm_scale: float,
    layer: Any,
    metadata: Any,
    page_table_1: Tensor,
    forward_batch: Any,
    dcp_partial: bool = False,
) -> Tensor:
    if dcp_partial or v_head_dim != caches.VALUE_DIM:
        _leave("the ranks share the keys")
    q = q_all.view(-1, layer.tp_q_head_num, layer.head_dim)
    return _attend(backend, q, kv_cache, page_table_1, metadata.dsa_cache_seqlens_int32, scale=sm_scale)[:, None]


def _dsa_bf16(
    backend: Any,
    q_all: Tensor,
    kv_cache: Tensor,
    v_head_dim: int,
    page_table_1: Tensor,
    sm_scale: float,
    topk_length: Tensor | None = None,
    attn_sink: Tensor | None = None,
    allow_small_heads: bool = False,
) -> Tensor:
    if v_head_dim != caches.VALUE_DIM:
        _leave("not the attention of V3.2")
    lengths = topk_length if topk_length is not None and len(topk_length) == len(q_all) else None
    return _attend(backend, q_all, kv_cache, page_table_1, lengths, scale=sm_scale, sink=attn_sink)


def _dsa_bf16_decode(
    backend: Any,
    q_rope: Tensor,
    kv_cache: Tensor,
    v_head_dim: int,
    q_nope: Tensor,
    page_table: Tensor,
    cache_seqlens: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    sm_scale: float,
    logit_cap: float,
    page_size: int,
) -> Tensor:
    if (
        logit_cap
        or max_seqlen_q != 1
        or page_size != 1
        or v_head_dim != caches.VALUE_DIM
        or backend.dsa_index_kpool > 1
    ):
        _leave("not the attention of V3.2")
    q = _joined(q_nope, q_rope) if q_rope.shape[-1] else q_nope
    return _attend(backend, q, kv_cache, page_table, cache_seqlens, scale=sm_scale)


def _check_topk(scores: Tensor, out: Tensor) -> None:
    if out.shape[1] > 2048 or (len(scores) <= _FEW_ROWS and scores.shape[1] >= _LONG_ROW):
        _leave("the engine's top-k is faster")


def _topk(
    scores: Tensor,
    seq_lens: Tensor,
    page_tables: Tensor | None,
    out_page_indices: Tensor,
    page_size: int,
    out_raw_indices: Tensor | None = None,
    deterministic: bool = False,
) -> None:
    _check_topk(scores, out_page_indices)
    options: dict[str, Any] = {"row_ends": seq_lens.flatten(), "ordered": deterministic or _is_deterministic()}
    k = out_page_indices.shape[1]
    if page_tables is None:
        learned_topk(scores, k, out=out_page_indices, **options)
        if out_raw_indices is not None:
            out_raw_indices.copy_(out_page_indices)
    elif out_raw_indices is None:
        learned_topk(scores, k, block_table=page_tables, page_size=page_size, out=out_page_indices, **options)
    else:
        learned_topk(scores, k, out=out_raw_indices, **options)
        entry_slots(out_raw_indices, page_tables, page_size=page_size, out=out_page_indices)


def _planned_topk(
    scores: Tensor,
    seq_lens: Tensor,
    page_tables: Tensor | None,
    out_page_indices: Tensor,
    page_size: int,
    metadata: Tensor,
    out_raw_indices: Tensor | None = None,
    *,
    deterministic: bool = False,
    trigger_at_entry: bool = False,
) -> None:
    """The plan and the early start of the next kernel only tune the engine's kernel."""
    _topk(scores, seq_lens, page_tables, out_page_indices, page_size, out_raw_indices, deterministic)


def _packed_topk(
    scores: Tensor,
    seq_lens: Tensor,
    page_tables: Tensor,
    out_page_indices: Tensor,
    page_size: int,
    *,
    row_starts: Tensor,
    row_to_batch: Tensor | None = None,
    deterministic: bool = False,
) -> None:
    _check_topk(scores, out_page_indices)
    learned_topk(
        scores,
        out_page_indices.shape[1],
        row_starts=row_starts,
        row_ends=row_starts + seq_lens,
        ordered=deterministic or _is_deterministic(),
        block_table=page_tables,
        page_size=page_size,
        sequences=row_to_batch,
        out=out_page_indices,
    )


def _idle_plan(ours: Theirs, *args: Any, **kwargs: Any) -> Any:
    """FlashMLA and DeepGEMM cannot plan on 8.x. Elsewhere a call that we leave to them needs their plan."""
    if torch.cuda.get_device_capability() >= (9, 0):
        _leave("the library runs here")
    return ours(*args, **kwargs)


def _logits_budget(most: int, theirs: Theirs, *args: Any, **kwargs: Any) -> int | None:
    """The engine takes as many queries at once as fit this. None stands for a step that it cannot divide."""
    budget = theirs(*args, **kwargs)
    return min(budget, most) if budget is not None and serves(SGLANG) else budget


def _around(ours: Theirs, theirs: Theirs, *args: Any, **kwargs: Any) -> Any:
    if serves(SGLANG):
        try:
            return ours(*args, **kwargs)
        except stand_ins.UnimplementedError:
            pass
    return theirs(*args, **kwargs)


def register() -> None:
    replacements: dict[str, Theirs] = {
        f"{_KERNELS}.flash_mla_interface.flash_mla_sparse_fwd": _prefill,
        f"{_KERNELS}.flash_mla_interface.flash_mla_with_kvcache": _decode,
        "sglang.srt.models.deepseek_v4.MqaAttentionBase._kernel_num_heads": _v4_heads,
        f"{_DSA}._flashmla_kv_q": _dsa_q,
        f"{_DSA}._forward_flashmla_kv": _dsa_fp8,
        f"{_DSA}._forward_flashmla_sparse": _dsa_bf16,
        f"{_DSA}._forward_fa3": _dsa_bf16_decode,
        "flash_mla.get_mla_decoding_metadata": functools.partial(_idle_plan, flash_mla.get_mla_decoding_metadata),
        "deep_gemm.get_paged_mqa_logits_metadata": functools.partial(
            _idle_plan, deep_gemm.get_paged_mqa_logits_metadata
        ),
        "deep_gemm.fp8_mqa_logits": deep_gemm.fp8_mqa_logits,
        "deep_gemm.fp8_paged_mqa_logits": deep_gemm.fp8_paged_mqa_logits,
        f"{_KERNELS}.dsv4.topk.topk_transform_paged": _topk,
        f"{_KERNELS}.dsv4.topk.topk_transform_paged_v2": _planned_topk,
        f"{_KERNELS}.dsv4.topk.topk_transform_packed_v2": _packed_topk,
    }
    for target, ours in replacements.items():
        HookRegistry.register(target, functools.partial(_around, ours), HookType.AROUND)
    budgets = {
        f"{_ATTENTION}.mqa_logits_utils.mqa_logits_static_budget_bytes": _MOST_LOGITS_BYTES,
        f"{_ATTENTION}.dsv4.metadata.PagedIndexerMetadata._mqa_logits_budget": MAX_WORKSPACE,
    }
    for target, most in budgets.items():
        HookRegistry.register(target, functools.partial(_logits_budget, most), HookType.AROUND)
