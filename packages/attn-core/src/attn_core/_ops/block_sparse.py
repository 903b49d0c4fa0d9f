"""The `block_sparse_attention` op."""

import operator
from typing import Literal, NamedTuple, overload

import torch
from torch import Tensor

from attn_core._custom_ops import Backward, Forward
from attn_core._dispatch import planned, resolve
from attn_core._errors import one_of
from attn_core._ops import block_sparse_reference, checks
from attn_core._ops.contract import Op

OP = Op(
    name="block_sparse_attention",
    dims={"head_dim": 128, "block_size": 64},
    features=("gqa", "lse", "deterministic"),
    reference="attn_core._ops.block_sparse_reference:forward",
    cases="attn_core._conformance.block_sparse_cases:SCENARIOS",
)

BLOCK_SIZES = (64, 128, 256)
_INTEGERS = (torch.int32, torch.int64)


def checked_block_size(block_size: int) -> int:
    if not checks.is_int(block_size) or block_size not in BLOCK_SIZES:
        raise ValueError(f"block_size is {block_size!r}; it takes {one_of(BLOCK_SIZES)}")
    return operator.index(block_size)


def _check_lists(
    q: Tensor, k: Tensor, indices: Tensor, counts: Tensor | None, block_lengths: Tensor | None, block_size: int
) -> None:
    (batch, queries, heads, _), device = q.shape, q.device
    rows = (batch, heads, (queries + block_size - 1) // block_size)
    checks.check_tensor("indices", indices, _INTEGERS, device)
    if indices.shape[:-1] != rows:
        raise ValueError(
            f"indices has shape {tuple(indices.shape)}; it takes [batch, heads, query blocks, M] = "
            f"[{rows[0]}, {rows[1]}, {rows[2]}, M] for {queries} queries in blocks of {block_size}"
        )
    if counts is not None:
        checks.check_tensor("counts", counts, _INTEGERS, device)
        if counts.shape != rows:
            raise ValueError(f"counts has shape {tuple(counts.shape)}; it takes [batch, heads, query blocks] = {rows}")
    if block_lengths is not None:
        checks.check_tensor("block_lengths", block_lengths, _INTEGERS, device)
        key_blocks = (k.shape[1] + block_size - 1) // block_size
        if block_lengths.shape != (key_blocks,):
            raise ValueError(
                f"block_lengths has shape {tuple(block_lengths.shape)}; it takes ({key_blocks},), "
                f"one length for each block of {block_size} keys"
            )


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


def as_int32(values: Tensor) -> Tensor:
    """With a contiguous last axis. A value beyond 32 bits stays out of range instead of wrapping."""
    if values.dtype != torch.int32:
        values = values.clamp(-1, 2**31 - 1).int()
    return values if values.stride(-1) == 1 else values.contiguous()


def resolve_forward(
    q: Tensor, k: Tensor, v: Tensor, block_size: int, return_lse: bool, deterministic: bool, backend: str | None
) -> Forward:
    """The implementation for tensors that have been checked."""
    checks.check_flag("return_lse", return_lse)
    checks.check_flag("deterministic", deterministic)
    dims = (("head_dim", operator.index(q.shape[3])), ("block_size", block_size))
    features = OP.features_used(q.shape[2] != k.shape[2], return_lse, deterministic)
    return resolve(OP.name, (q, k, v), dims, features, backend)


class _Plan(NamedTuple):
    forward: Forward
    block_size: int
    scale: float
    checks_contents: bool
    converts_lists: bool


def _plan(
    q: Tensor, k: Tensor, v: Tensor, indices: Tensor, counts: Tensor | None, block_lengths: Tensor | None,
    block_size: int, scale: float | None, return_lse: bool, deterministic: bool, backend: str | None,
) -> _Plan:  # fmt: skip
    checks.check_qkv(q, k, v)
    head_dim, block_size = operator.index(q.shape[3]), checked_block_size(block_size)
    _check_lists(q, k, indices, counts, block_lengths, block_size)
    scale = checks.checked_scale(scale, head_dim)
    forward = resolve_forward(q, k, v, block_size, return_lse, deterministic, backend)
    lists = [x for x in (indices, counts, block_lengths) if x is not None]
    return _Plan(
        block_sparse_reference.forward if indices.numel() == 0 or k.numel() == 0 else forward,
        block_size,
        scale,
        checks_contents=checks.checks_contents(),
        converts_lists=any(x.dtype != torch.int32 or x.stride(-1) != 1 for x in lists),
    )


def bound_backward(
    q: Tensor, k: Tensor, v: Tensor, indices: Tensor, counts: Tensor, block_lengths: Tensor,
    block_size: int, backend: str | None,
) -> Backward | None:  # fmt: skip
    """The call's gradients as a function of `(grad_out, out, lse)`, if its backend registered a backward op."""
    plan = _plan(q, k, v, indices, counts, block_lengths, block_size, None, True, False, backend)
    if plan.checks_contents:
        _check_contents(k, indices, counts, block_lengths, block_size)
    arguments = (q, k, v, *map(as_int32, (indices, counts, block_lengths)), block_size, plan.scale)
    backward = getattr(plan.forward, "backward", None)
    return None if backward is None else lambda *results: backward(*results, *arguments)


@overload
def block_sparse_attention(
    q: Tensor, k: Tensor, v: Tensor, indices: Tensor, counts: Tensor | None = ..., *, block_size: int = ...,
    block_lengths: Tensor | None = ..., scale: float | None = ..., return_lse: Literal[False] = ...,
    deterministic: bool = ..., backend: str | None = ...
) -> Tensor: ...  # fmt: skip
@overload
def block_sparse_attention(
    q: Tensor, k: Tensor, v: Tensor, indices: Tensor, counts: Tensor | None = ..., *, block_size: int = ...,
    block_lengths: Tensor | None = ..., scale: float | None = ..., return_lse: Literal[True],
    deterministic: bool = ..., backend: str | None = ...
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def block_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    counts: Tensor | None = None,
    *,
    block_size: int = 64,
    block_lengths: Tensor | None = None,
    scale: float | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention in which each block of queries sees only the key blocks that it lists, under one softmax.

    Args:
        q: [B, Sq, H, D], cut into Nq = ceil(Sq / block_size) blocks.
        k: [B, Sk, Hkv, D], cut into Nk blocks. Hkv divides H; query head h reads head h // (H / Hkv).
        v: the same shape as k.
        indices: int32 or int64 [B, H, Nq, M], each query block's key blocks in any order. An entry outside
            0 to Nk - 1, such as -1, is ignored. A block listed twice counts twice.
        counts: [B, H, Nq], how many entries of each list are used; by default all M.
        block_size: 64, 128 or 256.
        block_lengths: [Nk], how many leading keys of each block are valid, from 0; by default all.
            The other keys and values may hold anything, NaN included, and their gradient is 0.
        scale: multiplies the scores; by default D ** -0.5.
        return_lse: also return the natural log of each softmax's denominator, fp32 [B, Sq, H], without gradient.
        deterministic: use only a backend whose results and gradients have the same bits in every run.
        backend: the implementation to use; by default the best that accepts the call.

    Returns:
        [B, Sq, H, D] in q's dtype. A query that sees nothing gives 0, with an lse of -inf.
    """
    q, k, v = checks.autocast_qkv(q, k, v)
    options = (block_size, scale, return_lse, deterministic, backend)
    plan = planned(_plan, (q, k, v, indices, counts, block_lengths), options)
    if plan.checks_contents:
        _check_contents(k, indices, counts, block_lengths, plan.block_size)
    if plan.converts_lists:
        indices = as_int32(indices)
        counts, block_lengths = (None if x is None else as_int32(x) for x in (counts, block_lengths))
    out, lse = plan.forward(q, k, v, indices, counts, block_lengths, plan.block_size, plan.scale, return_lse)
    return (out, lse) if return_lse else out
