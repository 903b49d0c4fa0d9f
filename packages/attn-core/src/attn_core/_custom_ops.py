"""Registers attention kernels with `torch.library`, for autograd, torch.compile and CUDA graphs.

A forward takes `(q, k, v, *rest, with_lse)` and returns a contiguous `out` and `lse`; without `with_lse` the
second is ignored. A backward takes `(grad_out, out, lse, q, k, v, *rest)` and returns contiguous gradients
of q, k and v.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Forward = Callable[..., tuple[Tensor, Tensor]]
Backward = Callable[..., tuple[Tensor, Tensor, Tensor]]


def empty_results(q: Tensor, _k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    batch, length, heads, _dim = q.shape
    return q.new_empty(batch, length, heads, v.shape[3]), q.new_empty(batch, length, heads, dtype=torch.float32)


def empty_gradients(
    _grad: Tensor, _out: Tensor, _lse: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: object
) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def on_own_device(kernel: Callable[..., Any], *args: Any) -> Any:
    if not args[0].is_cuda or args[0].get_device() == torch._C._cuda_getDevice():
        return kernel(*args)
    with torch.cuda.device(args[0].device):
        return kernel(*args)


def define_op(
    name: str, kernel: Callable[..., Any], fake: Callable[..., Any], schema: str | None = None, *tags: torch.Tag
) -> Any:
    """Registers a kernel that runs on its first argument's device.

    Without a schema, its annotations give one, in which it writes to none of its arguments.
    """
    # Not torch.library.custom_op: calling one of those imports Dynamo, and with it Triton.
    schema = schema or torch.library.infer_schema(kernel, mutates_args=())
    torch.library.define(name, schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    torch.library.impl(name, "default", functools.partial(on_own_device, kernel))
    torch.library.register_fake(name, fake)
    namespace, short = name.split("::")
    return getattr(getattr(torch.ops, namespace), short).default


def refuse_gradients(name: str) -> None:
    def refuse(_ctx: Any, *_grads: Tensor) -> None:
        raise RuntimeError(f"{name} is not differentiable: attention has first derivatives only")

    torch.library.register_autograd(name, refuse)


def backward_op(name: str) -> Callable[[Backward], Backward]:
    """Registers the decorated backward as the custom op `namespace::name`. It needs type annotations."""

    def decorate(kernel: Backward) -> Backward:
        op: Backward = define_op(name, kernel, empty_gradients)
        refuse_gradients(name)
        return op

    return decorate


def needs_dispatcher(args: tuple[Any, ...]) -> bool:
    """Whether anything traces or transforms the call. If not, skipping the dispatcher saves most host time."""
    q, k, v = args[:3]
    return bool(
        torch.compiler.is_compiling()
        or not (type(q) is type(k) is type(v) is Tensor)
        or q.is_meta
        or torch.overrides.has_torch_function(args)
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def forward_op(name: str, *, backward: Backward) -> Callable[[Forward], Forward]:
    """Registers the decorated forward as the custom op `namespace::name`. Call the result with positional arguments."""

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(*output, *(value if isinstance(value, Tensor) else None for value in inputs))
        ctx.scalars = [None if isinstance(value, Tensor) else value for value in inputs]

    def differentiate(ctx: Any, grad_out: Tensor, _grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        out, lse, *tensors = ctx.saved_tensors
        inputs = [scalar if tensor is None else tensor for tensor, scalar in zip(tensors, ctx.scalars, strict=True)]
        return *backward(grad_out, out, lse, *inputs[:-1]), *[None] * (len(inputs) - 3)

    def decorate(kernel: Forward) -> Forward:
        op = define_op(name, kernel, empty_results)
        torch.library.register_autograd(name, differentiate, setup_context=save)

        class Attention(torch.autograd.Function):
            @staticmethod
            def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
                output = on_own_device(kernel, *args)
                save(ctx, args, output)
                return output

            backward = staticmethod(differentiate)

        def call(*args: Any) -> tuple[Tensor, Tensor]:
            if needs_dispatcher(args):
                return op(*args[:-1], True)
            if torch.is_grad_enabled() and (args[0].requires_grad or args[1].requires_grad or args[2].requires_grad):
                return Attention.apply(*args[:-1], True)
            return on_own_device(kernel, *args)

        call.backward = backward  # type: ignore[attr-defined]  # for callers that bring their own out and lse
        return call

    return decorate


class _Undifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, what: str, result: Tensor, *inputs: Tensor) -> Tensor:
        ctx.what, ctx.shapes = what, [(x.shape, x.dtype) for x in inputs]
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refusal = _refusal(grad, ctx.what)
        return None, None, *(refusal.to(dtype).expand(shape) for shape, dtype in ctx.shapes)


def _refuse(grad: Tensor, what: str) -> Tensor:
    raise RuntimeError(f"{what} has no backward; detach its result, or call it under torch.no_grad()")


# An op, so that a compiled graph raises when its backward runs, and not when that is traced.
_refusal = define_op("attn_core::refuse_backward", _refuse, lambda grad, _: grad.new_empty(()))


def without_backward(what: str, result: Tensor, *inputs: Tensor) -> Tensor:
    """`result`, which depends on `inputs`. A backward through it raises, where it would lose their gradients."""
    if not torch.is_grad_enabled() or not (learnable := [x for x in inputs if x.requires_grad]):
        return result
    return _Undifferentiable.apply(what, result.detach(), *learnable)
