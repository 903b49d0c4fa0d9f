"""From index queries and keys to the selection, a few queries at a time."""

from collections.abc import Iterator
from typing import Any

import torch

from attn_core.plugin import caches, checks, resolve
from attn_sparse_mla_v4._codecs import FP8_FLOOR
from attn_sparse_mla_v4._ops.checker import checked_indices, run
from attn_sparse_mla_v4._ops.gemm.stages import linear_in_fp32
from attn_sparse_mla_v4._ops.index_logits.args import LogitsArgs, checked_operands
from attn_sparse_mla_v4._ops.index_logits.keys import IndexKeys
from attn_sparse_mla_v4._ops.slicing import slices
from attn_sparse_mla_v4._ops.topk.api import learned_topk
from attn_sparse_mla_v4._ops.topk.args import TopkArgs

MAX_WORKSPACE = 2**28


def _rows_at_once(queries: int, keys: int, max_workspace: int) -> int:
    checks.check_count("max_workspace", max_workspace, 0, bits=63)
    if queries and 4 * keys > max_workspace:
        raise ValueError(f"max_workspace is {max_workspace}; it takes at least {4 * keys}, the logits of one query")
    return min(queries, max_workspace // (4 * keys)) if keys else queries


def selection_workspace(queries: int, keys: int, *, max_workspace: int = MAX_WORKSPACE) -> int:
    """The bytes that `select_entries` allocates for logits, where a request has room for `keys` keys."""
    checks.check_count("queries", queries, 0)
    checks.check_count("keys", keys, 0)
    return _rows_at_once(queries, keys, max_workspace) * keys * 4


def _parts(requests: int, tokens: int, rows: int) -> Iterator[tuple[slice, slice]]:
    """Whole requests if one fits, or else runs of one request's tokens."""
    step = max(1, rows // tokens)
    for request in range(0, requests, step):
        for token in range(0, tokens, rows):
            yield slice(request, request + step), slice(token, token + rows)


def select_entries(
    q: torch.Tensor,
    keys: IndexKeys,
    weights: torch.Tensor,
    k: int,
    *,
    q_scales: torch.Tensor | None = None,
    row_starts: torch.Tensor | None = None,
    row_ends: torch.Tensor | None = None,
    max_keys: int | None = None,
    ordered: bool = True,
    out: torch.Tensor | None = None,
    max_workspace: int = MAX_WORKSPACE,
    backend: str | None = None,
) -> torch.Tensor:
    """`learned_topk` of `index_logits`, whose arguments it takes, with at most `max_workspace` bytes of logits.

    With `max_keys`, a query sees at most so many keys from its start, and its logits need no more room than that.

    Returns:
        int32 [queries, k]: rising if `ordered`, relative to each query's start, and padded with -1.
    """
    call = checked_operands(q, keys, weights, q_scales, row_starts, row_ends)
    requests, tokens = call.q.shape[:2]
    checks.check_flag("ordered", ordered)
    out = checked_indices(out, requests * tokens, k, "q", q)
    if max_keys is not None:
        checks.check_count("max_keys", max_keys, 0)
    width = call.keys if max_keys is None else min(call.keys, max_keys)
    rows = _rows_at_once(requests * tokens, width, max_workspace)
    if not torch.compiler.is_compiling() and type(q) is torch.Tensor and not q.is_meta:
        checks.check_addresses({**call._asdict(), "out": out}, (), ("out",))
    forward = resolve(call, backend)
    if not out.numel():
        return out
    workspace, starts, ends = weights.new_empty(rows, width), call.row_starts, call.row_ends
    is_relative = width < call.keys
    if is_relative and starts is not None:
        ends = (call.keys if ends is None else ends.clamp(0, call.keys)) - starts.clamp(0, call.keys)
        starts = None
    for some_requests, some_tokens in _parts(requests, tokens, rows):
        part, flat = call.part(some_requests, some_tokens)
        logits = workspace[: flat.stop - flat.start]
        if width:
            forward(LogitsArgs(part, logits, is_relative))
        first, last = (x if x is None else x[flat] for x in (starts, ends))
        run(TopkArgs(logits, first, last, None, None, out[flat], 0, ordered), backend, k)
    return out


def select_unquantised(
    q: torch.Tensor,
    keys: torch.Tensor,
    weights: torch.Tensor,
    k: int,
    *,
    row_starts: torch.Tensor | None = None,
    row_ends: torch.Tensor,
    out: torch.Tensor,
) -> None:
    """The same in PyTorch, for floats: q is [T, H, D], the keys [N, D] and the weights fp32 [T, H]."""
    step = max(1, MAX_WORKSPACE // (4 * q.shape[1] * len(keys)))
    for part in slices(len(q), step):
        products = linear_in_fp32(q[part].flatten(0, 1), keys).relu_().unflatten(0, (-1, q.shape[1]))
        logits, starts = (weights[part, None] @ products)[:, 0], None if row_starts is None else row_starts[part]
        learned_topk(logits, k, row_starts=starts, row_ends=row_ends[part], out=out[part])


@torch.no_grad()
def select_from_floats(
    q: torch.Tensor, keys: torch.Tensor, weights: torch.Tensor, in_fp8: bool, *, out: torch.Tensor, **bounds: Any
) -> None:
    """`select_unquantised`, or our kernels on FP8 copies. It fills `out`, whose width is k."""
    with torch.autocast(q.device.type, enabled=False):
        if not out.numel() or not len(keys):
            out.fill_(-1)
        elif in_fp8:
            (q, of_q), (keys, of_keys) = (caches.to_fp8(x, x.shape[-1], FP8_FLOOR) for x in (q, keys))
            quantised = IndexKeys(keys, caches.scale_of(of_keys[..., 0]))
            select_entries(q, quantised, weights * caches.scale_of(of_q[..., 0]), out.shape[1], **bounds, out=out)
        else:
            select_unquantised(q, keys, weights, out.shape[1], **bounds, out=out)
