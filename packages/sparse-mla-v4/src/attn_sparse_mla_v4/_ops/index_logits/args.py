"""A checked call of `index_logits`, in the form that its backends take."""

from typing import NamedTuple

import torch
from torch import Tensor

from attn_core.plugin import Description, Out, Rows, checks
from attn_sparse_mla_v4._ops.checker import check_beside, check_matrix, checked_bounds
from attn_sparse_mla_v4._ops.index_logits.keys import IndexKeys, keys_of_request

_FP8, _NIBBLES = (torch.float8_e4m3fn,), (torch.uint8, torch.int8)
_MXFP4_BYTES = 64  # one word has the scales of 128 channels


class Operands(NamedTuple):
    q: Rows
    """[requests, tokens, H, bytes]. Without a block table there is one request."""
    q_scales: Tensor | None
    """[queries, H], for MXFP4."""
    codes: Rows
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

    def describe(self) -> Description:
        (heads, size), is_fp4, is_paged = self.q.shape[2:], self.q_scales is not None, self.block_table is not None
        features = {
            "mxfp4": is_fp4,
            "paged": is_paged,
            "page_not_multiple_of_64": is_paged and self.codes.shape[1] % 64 != 0,
        }
        return Description(
            "index_logits", (self.weights,), {"index_heads": heads, "index_dim": size * (1 + is_fp4)}, features
        )

    def part(self, requests: slice, tokens: slice) -> tuple["Operands", slice]:
        """The call for some whole requests, or some tokens of one; and which of the queries those are."""
        q, first = self.q[requests, tokens], requests.start * self.q.shape[1] + tokens.start
        flat = slice(first, first + q.shape[0] * q.shape[1])
        q_scales, starts, ends = (x if x is None else x[flat] for x in (self.q_scales, self.row_starts, self.row_ends))
        table = None if self.block_table is None else self.block_table[requests]
        return Operands(q, q_scales, self.codes, self.scales, table, self.weights[flat], starts, ends), flat


class LogitsArgs(NamedTuple):
    """What an implementation receives. It writes to `out`."""

    operands: Operands
    out: Out
    relative: bool = False
    max_sms: int = 0

    def describe(self) -> Description:
        return self.operands.describe()


def _checked_keys(keys: IndexKeys, q: Tensor, is_fp4: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    checks.check_type("keys", keys, IndexKeys)
    codes, scales, table = keys.codes, keys.scales, keys.block_table
    checks.check_tensor("keys.codes", codes, _NIBBLES if is_fp4 else _FP8, q.device)
    check_beside("keys.scales", scales, torch.int32 if is_fp4 else torch.float32, "q", q)
    if codes.ndim != (2 if table is None else 3) or codes.shape[-1] != q.shape[-1]:
        rows = "N" if table is None else "pages, P"
        raise ValueError(f"keys.codes has shape {tuple(codes.shape)}; it takes [{rows}, {q.shape[-1]}]")
    checks.check_rows_are_aligned("keys.codes", codes)
    checks.check_shape("keys.scales", scales, tuple(codes.shape[:-1]), "one for each key")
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


def checked_operands(
    q: Tensor,
    keys: IndexKeys,
    weights: Tensor,
    q_scales: Tensor | None,
    row_starts: Tensor | None,
    row_ends: Tensor | None,
) -> Operands:
    checks.check_tensor("q", q, _FP8 if q_scales is None else _NIBBLES, None)
    if q.ndim not in (3, 4) or not q.shape[-1] or q.shape[-1] % 16 or not q.shape[-2]:
        raise ValueError(f"q has shape {tuple(q.shape)}; it takes [T, H, D] or [B, S, H, D], D a multiple of 16")
    if q_scales is not None:
        checks.check_shape("q", q, (*q.shape[:-1], _MXFP4_BYTES), "128 MXFP4 codes for each head")
        check_beside("q_scales", q_scales, torch.int32, "q", q)
        checks.check_shape("q_scales", q_scales, tuple(q.shape[:-1]), "one word for each head")
    codes, scales, table = _checked_keys(keys, q, q_scales is not None)
    check_beside("weights", weights, torch.float32, "q", q)
    checks.check_shape("weights", weights, tuple(q.shape[:-1]), "one for each head")

    starts, ends = checked_bounds(row_starts, row_ends, tuple(q.shape[:-2]), keys_of_request(codes, table), "q", q)

    by_request = q.flatten(0, -3)[None] if table is None else q if q.ndim == 4 else q[:, None]
    return Operands(
        by_request.detach().contiguous(),
        None if q_scales is None else q_scales.flatten(0, -2).contiguous(),
        codes,
        scales,
        table,
        weights.detach().flatten(0, -2).contiguous(),
        starts,
        ends,
    )
