"""DeepGEMM's indexer functions, with its arguments. `install()` makes `import deep_gemm` give them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attn_core.plugin import checks, stand_ins
from attn_sparse_mla_v4._ops.checker import run
from attn_sparse_mla_v4._ops.index_logits.args import LogitsArgs, checked_operands
from attn_sparse_mla_v4._ops.index_logits.keys import IndexKeys
from attn_sparse_mla_v4._stand_ins import DEEP_GEMM

__all__ = [
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_paged_mqa_logits_metadata",
    "install",
]

_ROW_BYTES = 1024  # rows of logits start at multiples of this


install = DEEP_GEMM.install


def _queries(q: Tensor | tuple[Tensor, Tensor | None], weights: Tensor) -> tuple[Tensor, Tensor | None]:
    values, scales = (q, None) if isinstance(q, Tensor) else _pair("q", q)
    is_mxfp8 = scales is not None and getattr(values, "dtype", None) == torch.float8_e4m3fn
    if is_mxfp8 or getattr(weights, "dtype", None) == torch.bfloat16:
        raise stand_ins.UnimplementedError(
            "q is MXFP8 or weights is bfloat16; they take e4m3 without scales or MXFP4, and float32"
        )
    return values, scales


def _pair(name: str, value: tuple[Tensor, Tensor | None]) -> tuple[Tensor, Tensor | None]:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise TypeError(f"{name} has type {type(value).__name__}; it takes a pair of values and scales")
    return value[0], value[1]


def _logits(
    q: tuple[Tensor, Tensor | None],
    keys: IndexKeys,
    weights: Tensor,
    starts: Tensor | None,
    ends: Tensor,
    width: int | None,
    is_relative: bool,
    is_clean: bool,
    dtype: torch.dtype,
) -> Tensor:
    if dtype not in (torch.float32, torch.bfloat16):
        raise ValueError(f"logits_dtype is {checks.short_name(dtype)}; it takes float32 or bfloat16")
    call = checked_operands(q[0], keys, weights, q[1], starts, ends)
    rows, width, step = len(call.weights), call.keys if width is None else width, _ROW_BYTES // dtype.itemsize
    padded = call.weights.new_empty(rows, -(-width // step) * step)
    if is_clean:
        padded.fill_(-torch.inf)
    run(LogitsArgs(call, padded[:, :width], is_relative), None, rows * width * call.keys)
    return padded.to(dtype)[:, :width]


@stand_ins.beside(stand_ins.or_theirs)
def fp8_fp4_mqa_logits(
    q: Tensor | tuple[Tensor, Tensor | None],
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool | int | None = None,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype = torch.float32,
    *,
    schedule_meta: Tensor | None = None,
) -> Tensor:
    """`fp8_mqa_logits`, where q is (e4m3, None) or (MXFP4 codes, packed scales).

    From DeepGEMM 2.9.4 on, the sixth argument is `max_seqlen_k`, and a plan may follow. So an int there is taken as
    that, and a bool as `clean_logits`. Our kernels need no plan.
    """
    _pair("kv", kv)
    is_relative = checks.is_int(clean_logits)
    if is_relative:
        if checks.is_int(max_seqlen_k) and max_seqlen_k:
            raise TypeError(f"clean_logits is {clean_logits}; beside a max_seqlen_k it takes True or False")
        clean_logits, max_seqlen_k = None, clean_logits  # type: ignore[assignment]
    checks.check_count("max_seqlen_k", max_seqlen_k, 0)
    is_relative = is_relative or max_seqlen_k > 0
    if is_relative and clean_logits:
        raise ValueError(f"clean_logits is {clean_logits}; with a max_seqlen_k of {max_seqlen_k} it takes False")
    return _logits(
        _queries(q, weights),
        IndexKeys(*kv),
        weights,
        cu_seq_len_k_start,
        cu_seq_len_k_end,
        max_seqlen_k if is_relative else None,
        is_relative,
        not is_relative and clean_logits is not False,
        logits_dtype,
    )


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
    ends = cu_seq_len_k_start, cu_seq_len_k_end
    return fp8_fp4_mqa_logits((q, None), kv, weights, *ends, bool(clean_logits), max_seqlen_k)


def _their_plan(ours: Callable[..., Tensor], theirs: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """DeepGEMM's other kernels read the plan, so it is theirs wherever they can make one."""

    def plan(*args: Any, **kwargs: Any) -> Tensor:
        try:
            return theirs(*args, **kwargs)
        except RuntimeError:
            return ours(*args, **kwargs)

    return plan


@stand_ins.beside(_their_plan)
def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """Zeros of the shape that engines keep a buffer for. Our kernels need no plan."""
    checks.check_tensor("context_lens", context_lens, (torch.int32,), None)
    checks.check_count("num_sms", num_sms, 1)
    return context_lens.new_zeros(num_sms + 1, 2)


@stand_ins.beside(stand_ins.or_theirs)
def fp8_fp4_paged_mqa_logits(
    q: Tensor | tuple[Tensor, Tensor | None],
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor,
    max_context_len: int,
    clean_logits: bool | Tensor | torch.dtype | None = False,
    logits_dtype: torch.dtype = torch.float32,
    indices: Tensor | None = None,
) -> Tensor:
    """`fp8_paged_mqa_logits`, where q is (e4m3, None) or (MXFP4 codes, packed scales).

    Later releases of DeepGEMM have `logits_dtype` or `indices` as the eighth argument, which its type tells apart.
    `indices` only says which queries could share their loads.
    """
    if isinstance(clean_logits, torch.dtype):
        logits_dtype = clean_logits
    values, _ = q = _queries(q, weights)
    checks.check_tensor("q", values, (torch.float8_e4m3fn, torch.int8, torch.uint8), None)
    if values.ndim != 4:
        raise ValueError(f"q has shape {tuple(values.shape)}; it takes [batch, next_n, heads, dim]")
    batch, tokens, heads, _ = values.shape
    checks.check_tensor("weights", weights, (torch.float32,), values.device)
    checks.check_shape("weights", weights, (batch * tokens, heads), "one for each query and head")
    checks.check_tensor("context_lens", context_lens, (torch.int32,), values.device)
    if tuple(context_lens.shape) not in ((batch, tokens), (batch,)):
        raise ValueError(
            f"context_lens has shape {tuple(context_lens.shape)}; it takes {(batch, tokens)} or {(batch,)}"
        )
    checks.check_count("max_context_len", max_context_len, 0)
    if context_lens.ndim == 1:
        earlier = torch.arange(1 - tokens, 1, dtype=torch.int32, device=values.device)
        context_lens = (context_lens[:, None] + earlier).clamp(min=0)
    return _logits(
        q,
        IndexKeys.from_cache(kv_cache, block_table),
        weights.unflatten(0, (batch, tokens)),
        None,
        context_lens,
        max_context_len,
        False,
        clean_logits is True,
        logits_dtype,
    )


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
        (q, None), kv_cache, weights, context_lens, block_table, schedule_meta, max_context_len, bool(clean_logits)
    )
