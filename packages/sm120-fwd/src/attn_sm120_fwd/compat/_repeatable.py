"""The libraries' `deterministic=True`, which is PyTorch's deterministic mode for one call and its backward."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import attn_core


@contextlib.contextmanager
def _deterministic_mode() -> Iterator[None]:
    was_on, warned = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=False)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(was_on, warn_only=warned)


class _Repeatable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: dict[str, Any], names: tuple[str, ...], *learnable: Tensor) -> tuple[Tensor, Tensor]:
        leaves = [x.detach().requires_grad_() for x in learnable]
        arguments: dict[str, Any] = options | dict(zip(names, leaves, strict=True))
        with _deterministic_mode(), torch.enable_grad():
            out, lse = attn_core.attention(**arguments, return_lse=True)
        ctx.save_for_backward(out, *leaves)
        ctx.mark_non_differentiable(lse)
        return out.detach(), lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, _grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        out, *leaves = ctx.saved_tensors
        with _deterministic_mode():
            return None, None, *torch.autograd.grad(out, leaves, grad, retain_graph=True, allow_unused=True)


def attention(q: Tensor, k: Tensor, v: Tensor, *, deterministic: bool, return_lse: bool, **options: Any) -> Any:
    """`attn_core.attention`. Every forward repeats bit for bit, so only a call with gradients needs the mode."""
    options |= {"q": q, "k": k, "v": v}
    learnable = {name: x for name, x in options.items() if isinstance(x, Tensor) and x.requires_grad}
    if not (deterministic and learnable and torch.is_grad_enabled()):
        return attn_core.attention(**options, return_lse=True) if return_lse else attn_core.attention(**options)
    out, lse = _Repeatable.apply(options, tuple(learnable), *learnable.values())
    return (out, lse) if return_lse else out
