"""The memory that the libraries' kernels can load from: aligned rows, at offsets that fit into 32 bits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attn_core.plugin import aligned, custom_op

MOST_ELEMENTS = 2**31 - 2**24  # with room for the libraries' own padding
UNSEEN = 1e30  # an lse that makes every weight 0
Results = tuple[Tensor, Tensor | None]


@custom_op("attn_backend_select::copy", fake=lambda x: x.new_empty(x.shape))
def _copy(x: Tensor) -> Tensor:
    """An op, since the compiler would drop an ordinary copy that changes only the address."""
    return x.clone(memory_format=torch.contiguous_format)


class _Copied(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _copy(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def fits(x: Tensor) -> bool:
    """Whether its rows are distinct, and lie close enough together."""
    span = (size * stride - stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return all(stride != 0 for stride in x.stride()) and (x.is_contiguous() or sum(span) < MOST_ELEMENTS)


def _traced_input(x: Tensor) -> Tensor:
    steps = (x.storage_offset(), *x.stride()[:-1])
    is_usable = x.stride(-1) == 1 and all(step * x.itemsize % 16 == 0 for step in steps) and fits(x)
    return x.view_as(x) if is_usable else _Copied.apply(x)


# Dynamo cannot read an offset, but the stage after it, which expands this op, can.
torch.library.define("attn_backend_select::input", "(Tensor(a) x) -> Tensor(a)")
torch.library.impl("attn_backend_select::input", "CompositeImplicitAutograd", _traced_input)


class _AlignedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor) -> Tensor:
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        # A traced backward does not know the address that its gradient will have.
        return _copy(grad) if torch.compiler.is_compiling() else aligned(grad.contiguous())


def in_pieces(kernel: Callable[..., Results], q: Tensor, k: Tensor, v: Tensor, extra: Tensor | None = None) -> Results:
    """`kernel(q, k, v, extra)` on aligned tensors, for few enough sequences and heads at a time.

    q, k, v and the output are [B, S, H, D], and the lse is [B, H, S]. `extra` is [B or 1, H or 1, ...].
    """
    # Backward kernels pad the channels, and may give each query head its own dk and dv. A call without gradients is
    # cut alike, so that dropout draws the same numbers when it is repeated with them.
    (batch, queries, heads, width), kv_heads = q.shape, k.shape[2]
    size = batch * heads * max(queries, k.shape[1]) * ((max(width, v.shape[3]) + 63) // 64 * 64)
    if size < MOST_ELEMENTS:
        is_traced = torch.compiler.is_compiling() or type(q) is not Tensor
        out, lse = kernel(
            *(torch.ops.attn_backend_select.input(x) if is_traced else aligned(x, fits) for x in (q, k, v)), extra
        )
        return _AlignedGradient.apply(out) if out.requires_grad else out, lse
    if batch == heads == 1:
        raise ValueError(
            f"one head has {size} elements; other libraries' kernels take fewer than {MOST_ELEMENTS}, so split the call"
        )

    def halves(x: Tensor | None, axis: int, cut: int) -> tuple[Any, ...]:
        return (x, x) if x is None or x.shape[axis] == 1 else x.tensor_split([cut], axis)

    if batch > 1:
        parts = [halves(x, 0, batch // 2) for x in (q, k, v, extra)]
    else:
        cut = kv_heads // 2 * (heads // kv_heads) or heads // 2
        parts = [halves(q, 2, cut), halves(k, 2, kv_heads // 2), halves(v, 2, kv_heads // 2), halves(extra, 1, cut)]
    outs, lses = zip(*(in_pieces(kernel, *half) for half in zip(*parts, strict=True)), strict=True)
    return torch.cat(outs, 0 if batch > 1 else 2), None if lses[0] is None else torch.cat(lses, 0 if batch > 1 else 1)
