"""DeepGEMM's indexer functions, with its arguments. `install()` makes `import deep_gemm` give them."""

import torch
from torch import Tensor

from attn_core import _stand_in
from attn_core._errors import short_name
from attn_core._ops import checks
from attn_core._ops.sparse_mla.arguments import check_count
from attn_sparse_mla_v4.stages.logits.call import checked_call
from attn_sparse_mla_v4.stages.logits.keys import IndexKeys

__all__ = [
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_paged_mqa_logits_metadata",
    "install",
]

_ROW_BYTES = 1024  # rows of logits start at multiples of this


def install() -> None:
    """For this process. If DeepGEMM is installed, its other functions keep working."""
    _stand_in.install("deep_gemm", __name__, ())


def _pair(name: str, value: tuple[Tensor, Tensor | None]) -> tuple[Tensor, Tensor | None]:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise TypeError(f"{name} has type {type(value).__name__}; it takes a pair of values and scales")
    return value[0], value[1]


def _logits(
    q: tuple[Tensor, Tensor | None], keys: IndexKeys, weights: Tensor, starts: Tensor | None, ends: Tensor,
    width: int | None, is_relative: bool, is_clean: bool, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    if dtype not in (torch.float32, torch.bfloat16):
        raise ValueError(f"logits_dtype is {short_name(dtype)}; it takes float32 or bfloat16")
    call = checked_call(q[0], keys, weights, q[1], starts, ends)
    rows, width, step = len(call.weights), call.keys if width is None else width, _ROW_BYTES // dtype.itemsize
    padded = call.weights.new_empty(rows, -(-width // step) * step)
    if is_clean:
        padded.fill_(-torch.inf)
    call.run(call.resolve(None), padded[:, :width], relative=is_relative, max_sms=0)
    return padded.to(dtype)[:, :width]


def fp8_fp4_mqa_logits(
    q: tuple[Tensor, Tensor | None],
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """`fp8_mqa_logits`, where q is (e4m3, None) or (MXFP4 codes, packed scales)."""
    _pair("kv", kv)
    check_count("max_seqlen_k", max_seqlen_k, 0)
    if max_seqlen_k and clean_logits:
        raise ValueError(f"clean_logits is {clean_logits}; with a max_seqlen_k of {max_seqlen_k} it takes False")
    return _logits(
        _pair("q", q), IndexKeys(*kv), weights, cu_seq_len_k_start, cu_seq_len_k_end, max_seqlen_k or None,
        max_seqlen_k > 0, clean_logits, logits_dtype,
    )  # fmt: skip


def fp8_mqa_logits(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Tensor:
    """fp32 [T, N]; with `max_seqlen_k`, so many columns, counted from each query's start."""
    return fp8_fp4_mqa_logits((q, None), kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, clean_logits, max_seqlen_k)


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """Zeros of the shape that engines keep a buffer for. Our kernels need no plan."""
    checks.check_tensor("context_lens", context_lens, (torch.int32,), None)
    check_count("num_sms", num_sms, 1)
    return context_lens.new_zeros(num_sms + 1, 2)


def fp8_fp4_paged_mqa_logits(
    q: tuple[Tensor, Tensor | None],
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor,
    max_context_len: int,
    clean_logits: bool = False,
    logits_dtype: torch.dtype = torch.float32,
    indices: Tensor | None = None,
) -> Tensor:
    """`fp8_paged_mqa_logits`, where q is (e4m3, None) or (MXFP4 codes, packed scales)."""
    values, _ = _pair("q", q)
    checks.check_tensor("q", values, (torch.float8_e4m3fn, torch.int8, torch.uint8), None)
    if values.ndim != 4:
        raise ValueError(f"q has shape {tuple(values.shape)}; it takes [batch, next_n, heads, dim]")
    batch, tokens, heads, _ = values.shape
    checks.check_tensor("weights", weights, (torch.float32,), values.device)
    if tuple(weights.shape) != (batch * tokens, heads):
        raise ValueError(f"weights has shape {tuple(weights.shape)}; it takes {(batch * tokens, heads)}")
    checks.check_tensor("context_lens", context_lens, (torch.int32,), values.device)
    if tuple(context_lens.shape) not in ((batch, tokens), (batch,)):
        raise ValueError(
            f"context_lens has shape {tuple(context_lens.shape)}; it takes {(batch, tokens)} or {(batch,)}"
        )
    check_count("max_context_len", max_context_len, 0)
    if context_lens.ndim == 1:
        context_lens = context_lens[:, None] + torch.arange(1 - tokens, 1, dtype=torch.int32, device=values.device)
    return _logits(
        q, IndexKeys.from_cache(kv_cache, block_table), weights.unflatten(0, (batch, tokens)), None,
        context_lens.clamp(min=0), max_context_len, False, clean_logits, logits_dtype,
    )  # fmt: skip


def fp8_paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Tensor | None = None,
) -> Tensor:
    """fp32 [batch x next_n, max_context_len]. `context_lens` is each query's, or that of each request's last."""
    return fp8_fp4_paged_mqa_logits(
        (q, None), kv_cache, weights, context_lens, block_table, schedule_meta, max_context_len, clean_logits
    )
