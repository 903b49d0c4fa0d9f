"""What an implementation of `block_sparse_attention` receives."""

import operator
from typing import NamedTuple

import torch
from torch import Tensor

from attn_core._dispatch.details import sizes_of
from attn_core.plugin import Description, ResultFlag, checks


def _check_lists(
    q: Tensor, k: Tensor, indices: Tensor, counts: Tensor | None, block_lengths: Tensor | None, block_size: int
) -> None:
    (batch, queries, heads, _), device = q.shape, q.device
    rows = (batch, heads, (queries + block_size - 1) // block_size)
    checks.check_tensor("indices", indices, checks.INTEGERS, device)
    if indices.shape[:-1] != rows:
        raise ValueError(
            f"indices has shape {tuple(indices.shape)}; it takes [batch, heads, query blocks, M] = "
            f"[{rows[0]}, {rows[1]}, {rows[2]}, M] for {queries} queries in blocks of {block_size}"
        )
    if counts is not None:
        checks.check_tensor("counts", counts, checks.INTEGERS, device)
        checks.check_shape("counts", counts, rows, "[batch, heads, query blocks]")
    if block_lengths is not None:
        checks.check_tensor("block_lengths", block_lengths, checks.INTEGERS, device)
        key_blocks = (k.shape[1] + block_size - 1) // block_size
        checks.check_shape("block_lengths", block_lengths, (key_blocks,), f"a length for each {block_size} keys")


def _check_contents(
    k: Tensor, indices: Tensor, counts: Tensor | None, block_lengths: Tensor | None, block_size: int
) -> None:
    if not checks.can_read(indices):
        return
    last_block = (k.shape[1] - 1) // block_size
    if counts is None:
        checks.check_range("indices", indices, -1, last_block)
    else:
        checks.check_range("counts", counts, 0, indices.shape[3])
        used = torch.arange(indices.shape[3], device=indices.device) < counts[..., None]
        checks.check_range("indices", indices, 0, last_block, used)
    if block_lengths is not None:
        checks.check_range("block_lengths", block_lengths, 0, block_size)


class BlockSparseArgs(NamedTuple):
    """A checked call of `block_sparse_attention`. Later releases may add fields, so read them by name.

    An implementation returns `(out, lse)`, of which the second is ignored unless `with_lse`.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    indices: Tensor
    """This and the next two are int32, with a contiguous last axis. Their contents are unchecked."""
    counts: Tensor | None
    block_lengths: Tensor | None
    block_size: int
    scale: float
    with_lse: ResultFlag = False
    deterministic: bool = False
    int8: bool = False

    @staticmethod
    def checked(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        indices: Tensor,
        counts: Tensor | None,
        block_lengths: Tensor | None,
        block_size: int,
        scale: float | None = None,
        return_lse: bool = False,
        deterministic: bool = False,
        int8: bool = False,
    ) -> "BlockSparseArgs":
        """From the arguments of `block_sparse_attention`, and with its errors."""
        checks.check_qkv(q, k, v)
        block_size = checks.checked_block_size(block_size)
        _check_lists(q, k, indices, counts, block_lengths, block_size)
        scale = checks.checked_scale(scale, operator.index(q.shape[3]))
        checks.check_flag("return_lse", return_lse)
        checks.check_flag("deterministic", deterministic)
        if checks.checks_contents():
            _check_contents(k, indices, counts, block_lengths, block_size)
        counts, lengths = (None if x is None else checks.as_int32(x) for x in (counts, block_lengths))
        args = BlockSparseArgs(
            q, k, v, checks.as_int32(indices), counts, lengths, block_size, scale, return_lse, deterministic, int8
        )
        args.check_int8()
        return args

    def check_int8(self) -> None:
        checks.check_flag("int8", self.int8)
        if self.int8 and self._is_recorded():
            raise ValueError("int8 is True, and gradients are needed; it has none, so call it under torch.no_grad()")

    def _is_recorded(self) -> bool:
        return torch.is_grad_enabled() and (self.q.requires_grad or self.k.requires_grad or self.v.requires_grad)

    def describe(self) -> Description:
        dims = {"head_dim": self.q.shape[3], "block_size": self.block_size}
        features = {
            "gqa": self.q.shape[2] != self.k.shape[2],
            "lse": self.with_lse,
            "int8": self.int8,
            "deterministic": self.deterministic
            or (torch.are_deterministic_algorithms_enabled() and self._is_recorded()),
        }
        (batch, queries, heads, width), listed = self.q.shape, self.indices.shape[-1] * self.block_size
        details = (*sizes_of(batch, heads, self.k.shape[2], queries, listed), operator.index(width))
        return Description("block_sparse_attention", (self.q, self.k, self.v), dims, features, details)

    def empty_results(self) -> tuple[Tensor, Tensor]:
        return self.q.new_empty(self.q.shape), self.q.new_empty(self.q.shape[:3], dtype=torch.float32)

    def empty_gradients(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.q.new_empty(self.q.shape), self.k.new_empty(self.k.shape), self.v.new_empty(self.v.shape)
