"""A checked call of `index_logits`, in the form that its backends take."""

import operator
from typing import NamedTuple

import torch
from torch import Tensor

from attn_core._ops import checks
from attn_core._ops.sparse_mla.arguments import check_rows_are_aligned, check_shape
from attn_core.plugin import Op, resolve
from attn_sparse_mla_v4.stages.arguments import check_beside, check_matrix, checked_bounds
from attn_sparse_mla_v4.stages.logits.keys import IndexKeys, keys_of_request
from attn_sparse_mla_v4.stages.registration import Launcher

OP = Op(
    name="index_logits",
    dims={"index_heads": 64, "index_dim": 128},
    features=("mxfp4", "paged", "page_not_multiple_of_64"),
    reference="attn_sparse_mla_v4.stages.logits.reference:forward",
    cases="attn_sparse_mla_v4.stages.logits.cases:SCENARIOS",
    differentiable=False,
    auxiliary=True,
)

_FP8, _NIBBLES = (torch.float8_e4m3fn,), (torch.uint8, torch.int8)
_MXFP4_BYTES = 64  # one word has the scales of 128 channels


class LogitsCall(NamedTuple):
    q: Tensor
    """[requests, tokens, H, bytes]. Without a block table there is one request."""
    q_scales: Tensor | None
    """[queries, H], for MXFP4."""
    codes: Tensor
    """[pages, P, bytes]. Without a block table there is one page."""
    scales: Tensor
    block_table: Tensor | None
    weights: Tensor
    """[queries, H]."""
    row_starts: Tensor | None
    row_ends: Tensor | None

    @property
    def keys(self) -> int:
        return keys_of_request(self.codes, self.block_table)

    def resolve(self, backend: str | None) -> Launcher:
        (heads, size), is_fp4, is_paged = self.q.shape[2:], self.q_scales is not None, self.block_table is not None
        dims = (("index_heads", operator.index(heads)), ("index_dim", operator.index(size) * (2 if is_fp4 else 1)))
        features = OP.features_used(is_fp4, is_paged, is_paged and bool(self.codes.shape[1] % 64 != 0))
        return resolve(OP.name, (self.weights,), dims, features, backend)

    def run(self, forward: Launcher, out: Tensor, *, relative: bool, max_sms: int) -> None:
        if out.numel() and self.keys:
            forward(*self, out, relative, max_sms)

    def part(self, requests: slice, tokens: slice) -> tuple["LogitsCall", slice]:
        """The call for some whole requests, or some tokens of one; and which of the queries those are."""
        q, first = self.q[requests, tokens], requests.start * self.q.shape[1] + tokens.start
        flat = slice(first, first + q.shape[0] * q.shape[1])
        q_scales, starts, ends = (x if x is None else x[flat] for x in (self.q_scales, self.row_starts, self.row_ends))
        table = None if self.block_table is None else self.block_table[requests]
        return LogitsCall(q, q_scales, self.codes, self.scales, table, self.weights[flat], starts, ends), flat


def _checked_keys(keys: IndexKeys, q: Tensor, is_fp4: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    if not isinstance(keys, IndexKeys):
        raise TypeError(f"keys has type {type(keys).__name__}; it takes an attn_sparse_mla_v4.IndexKeys")
    codes, scales, table = keys.codes, keys.scales, keys.block_table
    checks.check_tensor("keys.codes", codes, _NIBBLES if is_fp4 else _FP8, q.device)
    check_beside("keys.scales", scales, torch.int32 if is_fp4 else torch.float32, "q", q)
    if codes.ndim != (2 if table is None else 3) or codes.shape[-1] != q.shape[-1]:
        rows = "N" if table is None else "pages, P"
        raise ValueError(f"keys.codes has shape {tuple(codes.shape)}; it takes [{rows}, {q.shape[-1]}]")
    check_rows_are_aligned("keys.codes", codes)
    check_shape("keys.scales", scales, tuple(codes.shape[:-1]), "one for each key")
    codes, scales = codes.detach(), scales.detach() if scales.stride(-1) == 1 else scales.detach().contiguous()
    if table is None:
        check_matrix("keys.codes", codes)
        return codes[None], scales[None], None

    check_beside("keys.block_table", table, torch.int32, "q", q)
    check_matrix("keys.block_table", table)
    if table.shape[0] != q.shape[0] or table.shape[1] * codes.shape[1] >= 2**31:
        raise ValueError(
            f"keys.block_table has shape {tuple(table.shape)}; it takes {q.shape[0]} rows, of fewer than 2**31 keys"
        )
    if table.numel() and not codes.shape[0]:
        raise ValueError(f"keys.codes has shape {tuple(codes.shape)}; a block table needs at least one page")
    return codes, scales, table


def checked_call(
    q: Tensor, keys: IndexKeys, weights: Tensor, q_scales: Tensor | None, row_starts: Tensor | None,
    row_ends: Tensor | None,
) -> LogitsCall:  # fmt: skip
    checks.check_tensor("q", q, _FP8 if q_scales is None else _NIBBLES, None)
    if q.ndim not in (3, 4) or not q.shape[-1] or q.shape[-1] % 16 or not q.shape[-2]:
        raise ValueError(f"q has shape {tuple(q.shape)}; it takes [T, H, D] or [B, S, H, D], D a multiple of 16")
    if q_scales is not None:
        check_shape("q", q, (*q.shape[:-1], _MXFP4_BYTES), "128 MXFP4 codes for each head")
        check_beside("q_scales", q_scales, torch.int32, "q", q)
        check_shape("q_scales", q_scales, tuple(q.shape[:-1]), "one word for each head")
    codes, scales, table = _checked_keys(keys, q, q_scales is not None)
    check_beside("weights", weights, torch.float32, "q", q)
    check_shape("weights", weights, tuple(q.shape[:-1]), "one for each head")

    starts, ends = checked_bounds(row_starts, row_ends, tuple(q.shape[:-2]), keys_of_request(codes, table), "q", q)

    by_request = q.flatten(0, -3)[None] if table is None else q if q.ndim == 4 else q[:, None]
    return LogitsCall(
        by_request.detach().contiguous(), None if q_scales is None else q_scales.flatten(0, -2).contiguous(),
        codes, scales, table, weights.detach().flatten(0, -2).contiguous(), starts, ends,
    )  # fmt: skip
