"""The public function."""

import math
import operator

import torch
from torch import Tensor

from attn_core._ops import checks
from attn_core._ops.sparse_mla.arguments import check_count, check_rows_are_aligned, check_shape, check_writable
from attn_core.plugin import Op, resolve
from attn_sparse_mla_v4.stages.arguments import check_beside, check_matrix, checked_bounds
from attn_sparse_mla_v4.stages.logits.keys import IndexKeys

OP = Op(
    name="index_logits",
    dims={"index_heads": 64, "index_dim": 128},
    features=("paged", "page_not_multiple_of_64"),
    reference="attn_sparse_mla_v4.stages.logits.reference:forward",
    cases="attn_sparse_mla_v4.stages.logits.cases:SCENARIOS",
    differentiable=False,
)


def _checked_keys(keys: IndexKeys, q: Tensor) -> tuple[Tensor, Tensor, Tensor | None, int]:
    """Codes and scales in pages, the table, and the number of keys that a request has."""
    if not isinstance(keys, IndexKeys):
        raise TypeError(f"keys has type {type(keys).__name__}; it takes an attn_sparse_mla_v4.IndexKeys")
    codes, scales, table = keys.codes, keys.scales, keys.block_table
    check_beside("keys.codes", codes, torch.float8_e4m3fn, "q", q)
    check_beside("keys.scales", scales, torch.float32, "q", q)
    if codes.ndim != (2 if table is None else 3) or codes.shape[-1] != q.shape[-1]:
        rows = "N" if table is None else "pages, P"
        raise ValueError(f"keys.codes has shape {tuple(codes.shape)}; it takes [{rows}, {q.shape[-1]}]")
    check_rows_are_aligned("keys.codes", codes)
    check_shape("keys.scales", scales, tuple(codes.shape[:-1]), "one for each key")
    scales = scales if scales.stride(-1) == 1 else scales.contiguous()
    if table is None:
        check_matrix("keys.codes", codes)
        return codes[None], scales[None], None, codes.shape[0]

    check_beside("keys.block_table", table, torch.int32, "q", q)
    check_matrix("keys.block_table", table)
    if table.shape[0] != q.shape[0] or table.shape[1] * codes.shape[1] >= 2**31:
        raise ValueError(
            f"keys.block_table has shape {tuple(table.shape)}; it takes {q.shape[0]} rows, of fewer than 2**31 keys"
        )
    return codes, scales, table, table.shape[1] * codes.shape[1]


def index_logits(
    q: Tensor,
    keys: IndexKeys,
    weights: Tensor,
    *,
    row_starts: Tensor | None = None,
    row_ends: Tensor | None = None,
    relative: bool = False,
    out: Tensor | None = None,
    max_sms: int | None = None,
    backend: str | None = None,
) -> Tensor:
    """For query t and key j: `scales[j] * sum over h of weights[t, h] * max(0, q[t, h] . codes[j])`. No gradients.

    Args:
        q: e4m3 [T, H, D] or [B, S, H, D]. With a block table, each index of the first axis is a request.
        keys: The keys.
        weights: fp32, with q's shape but for its last axis. Any scale of q belongs in them.
        row_starts: int32, one for each query. With `row_ends`, the keys that it sees; clamped to those there are.
        row_ends: Likewise.
        relative: Key j lands in column `j - row_starts[t]`, not j.
        out: fp32 [queries, any width]. Only the logits of visible keys that fit are written.
        max_sms: At most so many SMs do the work.
        backend: Pins a backend by name.

    Returns:
        `out`, or fp32 [queries, keys of a request] with -inf in all other places.
    """
    checks.check_tensor("q", q, (torch.float8_e4m3fn,), None)
    if q.ndim not in (3, 4) or not q.shape[-1] or q.shape[-1] % 16 or not q.shape[-2]:
        raise ValueError(f"q has shape {tuple(q.shape)}; it takes [T, H, D] or [B, S, H, D], D a multiple of 16")
    codes, scales, table, count = _checked_keys(keys, q)
    check_beside("weights", weights, torch.float32, "q", q)
    check_shape("weights", weights, tuple(q.shape[:-1]), "one for each head")
    lead, (heads, dim) = tuple(q.shape[:-2]), q.shape[-2:]
    bounds, queries = checked_bounds(row_starts, row_ends, lead, count, "q", q), math.prod(lead)
    checks.check_flag("relative", relative)
    if max_sms is not None:
        check_count("max_sms", max_sms, 1)
    if out is None:
        out = weights.new_full((queries, count), -torch.inf)
    else:
        check_beside("out", out, torch.float32, "q", q)
        check_matrix("out", out)
        check_shape("out", out, (queries, out.shape[1]), "a row for each query")
        check_writable("out", out)

    dims = (("index_heads", operator.index(heads)), ("index_dim", operator.index(dim)))
    features = OP.features_used(table is not None, table is not None and bool(codes.shape[1] % 64 != 0))
    forward = resolve(OP.name, (weights.detach(),), dims, features, backend)
    if out.numel() and count:
        if not codes.numel():
            raise ValueError(f"keys.codes has shape {tuple(codes.shape)}; a block table needs at least one page")
        q = q.detach().reshape(1 if table is None else lead[0], -1, heads, dim).contiguous()
        weights = weights.detach().reshape(queries, heads).contiguous()
        forward(q, codes.detach(), scales.detach(), table, weights, *bounds, out, relative, int(max_sms or 0))
    return out
