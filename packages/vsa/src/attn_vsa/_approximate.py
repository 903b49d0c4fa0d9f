"""`approximate_attention`: its arguments and their checks."""

import operator
from collections.abc import Sequence
from typing import Literal, overload

import torch
from torch import Tensor

from attn_core.plugin import checks, resolve
from attn_vsa._attention import checked_activations, checked_grid
from attn_vsa._ops.approximate.args import ApproximateArgs, Approximation

_DEFAULT_ERROR = 0.05


def checked_budget(max_error: float | None, density: float | None) -> tuple[float | None, float | None]:
    if max_error is not None and density is not None:
        raise ValueError(f"max_error is {max_error!r} and density is {density!r}; give at most one of them")
    if density is not None:
        if not checks.is_real(density) or not 0 < density <= 1:
            raise ValueError(f"density is {density!r}; it takes a number in (0, 1]")
        return None, float(density)
    if max_error is not None and not (checks.is_real(max_error) and 0 < max_error < 1):
        raise ValueError(f"max_error is {max_error!r}; it takes a relative error in (0, 1), such as 0.05")
    return _DEFAULT_ERROR if max_error is None else float(max_error), None


def _check_text(name: str, room: int, lengths: Tensor | None, q: Tensor) -> None:
    if not checks.is_int(room) or room < 0:
        raise ValueError(f"{name} is {room!r}; it takes a number of tokens from 0. {name}_lengths takes each sample's")
    if lengths is not None:
        checks.check_tensor(f"{name}_lengths", lengths, checks.INTEGERS, q.device)
        checks.check_shape(f"{name}_lengths", lengths, (q.shape[0],), "a length for each sample")
        if checks.reads_contents(lengths):
            checks.check_range(f"{name}_lengths", lengths, 0, room)


def _check_state(state: Approximation, q: Tensor, k: Tensor, tokens: int) -> None:
    checks.check_type("state", state, Approximation)
    for name, x, (shape, dtype) in zip(state._fields, state, Approximation.shapes(q, k, tokens), strict=True):
        checks.check_tensor(f"state.{name}", x, (dtype,), q.device)
        checks.check_shape(f"state.{name}", x, shape, "that of a call with these shapes")


@overload
def approximate_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    max_error: float | None = ...,
    density: float | None = ...,
    grid: Sequence[int] | None = ...,
    prefix: int = ...,
    suffix: int = ...,
    prefix_lengths: Tensor | None = ...,
    suffix_lengths: Tensor | None = ...,
    scale: float | None = ...,
    state: Approximation | None = ...,
    return_state: Literal[False] = ...,
    backend: str | None = ...,
) -> Tensor: ...
@overload
def approximate_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    max_error: float | None = ...,
    density: float | None = ...,
    grid: Sequence[int] | None = ...,
    prefix: int = ...,
    suffix: int = ...,
    prefix_lengths: Tensor | None = ...,
    suffix_lengths: Tensor | None = ...,
    scale: float | None = ...,
    state: Approximation | None = ...,
    return_state: Literal[True],
    backend: str | None = ...,
) -> tuple[Tensor, Approximation]: ...
def approximate_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    max_error: float | None = None,
    density: float | None = None,
    grid: Sequence[int] | None = None,
    prefix: int = 0,
    suffix: int = 0,
    prefix_lengths: Tensor | None = None,
    suffix_lengths: Tensor | None = None,
    scale: float | None = None,
    state: Approximation | None = None,
    return_state: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Approximation]:
    """Self-attention within an error budget, for inference with a model that was trained densely.

    Tokens are grouped into blocks of 64. The pairs of blocks that matter most are computed exactly, and every other
    key block joins the same softmax as one pooled term. On a GPU, the exact pairs' scores are INT8.

    Args:
        q: [B, L, H, D]: any prefix, the video, and any suffix.
        k: [B, L, Hkv, D], where Hkv divides H.
        v: the same shape as k.
        max_error: the relative L2 error that each head may have. A head that cannot keep to it runs dense. It is 0.05
            unless `density` is given.
        density: instead, the share of the video's pairs of blocks to compute exactly, as a mean over each sample's
            heads. 1 is dense attention.
        grid: the video's (frames, height, width) in tokens, which lie in raster order. Without it, tokens count as
            neighbours if they follow each other.
        prefix: how many tokens, such as text or audio, come before the video. They see and are seen by every token.
        suffix: how many such tokens come after it.
        prefix_lengths: int [B]: how many leading tokens of each sample's prefix are seen. The other keys and values
            may hold anything, NaN included.
        suffix_lengths: the same for the suffix.
        scale: multiplies the scores; by default D ** -0.5.
        state: from an earlier call on similar tensors, such as this layer's at the last denoising step. It saves the
            time of grouping. With `max_error`, the error is measured again, and the densities follow it.
        return_state: also return an `Approximation`, which has each head's density and estimated error.
        backend: the implementation to use; by default the best that accepts the call.

    Returns:
        [B, L, H, D] in q's order and dtype.
    """
    q, k, v, _ = checked_activations(q, k, v, None)
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} requires gradients; approximate_attention has none, so call it under no_grad()")
    max_error, density = checked_budget(max_error, density)
    _check_text("prefix", prefix, prefix_lengths, q)
    _check_text("suffix", suffix, suffix_lengths, q)
    if prefix + suffix > q.shape[1]:
        raise ValueError(f"prefix is {prefix} and suffix is {suffix}; together they take at most L, {q.shape[1]}")
    checks.check_flag("return_state", return_state)
    if state is not None:
        _check_state(state, q, k, q.shape[1] - prefix - suffix)
    args = ApproximateArgs(
        q,
        k,
        v,
        max_error,
        density,
        None if grid is None else checked_grid(grid, q.shape[1], prefix + suffix),
        int(prefix),
        int(suffix),
        prefix_lengths,
        suffix_lengths,
        checks.checked_scale(scale, operator.index(q.shape[3])),
        None if state is None else state.order,
        None if state is None else state.curves,
        return_state,
    )
    out, *chosen = resolve(args, backend)(args)
    return (out, Approximation(*chosen)) if return_state else out
