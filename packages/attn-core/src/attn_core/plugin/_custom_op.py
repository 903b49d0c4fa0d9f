"""The one way to register a launcher with `torch.library`, for autograd, torch.compile and CUDA graphs."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeAlias, TypeVar, cast

import torch
from torch import Tensor

from attn_core.plugin._signature import Mark, Signature, flattened
from attn_core.plugin.checks import check_addresses

F = TypeVar("F", bound=Callable[..., Any])

Rows: TypeAlias = Annotated[Tensor, Mark.ALIGNED]
"""A field that must start on a 16-byte boundary."""
Out: TypeAlias = Annotated[Tensor, Mark.WRITTEN]
"""A field that is written, and so must share no addresses with another."""
OutRows: TypeAlias = Annotated[Tensor, Mark.WRITTEN, Mark.ALIGNED]
"""A field that is both."""
ResultFlag: TypeAlias = Annotated[bool, Mark.RESULT_FLAG]
"""A field that asks for a result, such as the lse. It is set whenever a call is traced or recorded for autograd."""

_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter, type(None), int, float, bool, str, tuple, list))


def _needs_dispatcher(values: Sequence[Any]) -> bool:
    """Whether anything traces or transforms the call. If not, skipping the dispatcher saves most host time."""
    return bool(
        torch.compiler.is_compiling()
        or not _PLAIN_TYPES.issuperset(map(type, values))
        or values[0].is_meta
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def _guarded(launcher: Callable[..., Any], signature: Signature, any_address: bool) -> Callable[..., Any]:
    """The launcher after the checks that need real tensors, on its first tensor's device, and outside autocast."""
    names = [each.name for each in signature.fields]
    written, at_16 = ({names[i] for i in signature.places(mark)} for mark in (Mark.WRITTEN, Mark.ALIGNED))

    def run(values: Sequence[Any], arguments: Sequence[Any]) -> Any:
        if written or at_16:
            check_addresses({names[i]: values[i] for i in signature.tensors}, () if any_address else at_16, written)
        first = values[0]
        if torch._C._is_any_autocast_enabled() or (first.is_cuda and first.get_device() != torch._C._cuda_getDevice()):
            with torch.cuda.device_of(first), torch._C._DisableAutocast():
                return launcher(*arguments)
        return launcher(*arguments)

    return run


def _register(
    name: str, signature: Signature, run: Callable[..., Any], fake: Callable[..., Any], tags: Sequence[torch.Tag] = ()
) -> Any:
    # Not torch.library.custom_op: calling one of those imports Dynamo, and with it Triton.
    torch.library.define(
        name, signature.schema(), tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides, *tags)
    )
    torch.library.impl(name, "default", lambda *values: run(values, signature.unflattened(values)))
    torch.library.register_fake(
        name, lambda *values: fake(*signature.unflattened(values)) if signature.results else None
    )
    namespace, short = name.split("::")
    return getattr(getattr(torch.ops, namespace), short).default


def _refuse_second_derivatives(*_: object) -> None:
    raise RuntimeError("the backward is not differentiable: attention has first derivatives only")


def _differentiable(
    name: str, signature: Signature, run: Callable[..., Any], backward: Callable[..., Any], saves: Callable[..., Any]
) -> tuple[Any, int, Callable[..., Any]]:
    """Gives the op its gradient. Returns the same for eager calls, the number of inputs with one, and the backward."""
    of_backward, places = Signature(backward), signature.tensors
    others = [place for place in range(len(signature.fields)) if place not in places]
    launch = _guarded(backward, of_backward, any_address=True)
    op = _register(f"{name}_backward", of_backward, launch, lambda args, *_: args.empty_gradients())
    torch.library.register_autograd(f"{name}_backward", _refuse_second_derivatives)

    def save(ctx: Any, values: Sequence[Any], arguments: Sequence[Any], output: Any) -> None:
        output = output if isinstance(output, tuple) else (output,)
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[values[place] for place in places], *saves(*arguments, *output))
        ctx.others = [values[place] for place in others]

    def differentiate(ctx: Any, grad_out: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        by_place = dict(zip([*others, *places], [*ctx.others, *saved], strict=False))
        values = [by_place[place] for place in range(len(by_place))]
        grads = () if grad_out is None else gradients(*signature.unflattened(values), grad_out, *saved[len(places) :])
        return tuple([None if x is None else grad for x, grad in itertools.zip_longest(values, grads)])

    def gradients(*arguments: Any) -> tuple[Tensor, ...]:
        values = flattened(arguments)
        return op(*values) if torch.is_grad_enabled() or _needs_dispatcher(values) else launch(values, arguments)

    class Recorded(torch.autograd.Function):
        """It takes the inputs with gradients, and then all values. PyTorch spends time on each argument."""

        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
            values, arguments = inputs[-1], signature.unflattened(inputs[-1])
            save(ctx, values, arguments, output := run(values, arguments))
            return output

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
            return *differentiate(ctx, *grads)[: of_backward.results], None

    torch.library.register_autograd(
        name,
        differentiate,
        setup_context=lambda ctx, inputs, output: save(ctx, inputs, signature.unflattened(inputs), output),
    )
    # The base class's `apply` skips what only functorch needs, and such calls do not come here.
    return super(torch.autograd.Function, Recorded).apply, of_backward.results, gradients


def custom_op(
    name: str,
    *,
    backward: Callable[..., Any] | None = None,
    saves: Callable[..., Sequence[Tensor]] = lambda _args, *results: results,
    fake: Callable[..., Any] = lambda args: args.empty_results(),
    any_address: bool = False,
    tags: Sequence[torch.Tag] = (),
) -> Callable[[F], F]:
    """Registers the decorated launcher as the op `namespace::name`. The result is called as the launcher would be.

    The launcher takes a record, or several positional arguments. Its annotations give the schema, and its first
    tensor the device. A call that nothing traces goes straight to it.

    Args:
        name: As "namespace::name".
        backward: Takes the record, the gradient of the first result, and what is saved. It returns the gradients of
            the record's first fields, shaped as its `empty_gradients()`. It becomes the result's `backward`.
        saves: Takes the record and the results, and gives the tensors for `backward`. By default all results.
        fake: Allocates the results, if there are any. By default the record's `empty_results()`.
        any_address: The launcher needs no alignment, whatever the fields' marks say.
        tags: For `torch.library`.
    """

    def decorate(launcher: F) -> F:
        signature = Signature(launcher)
        run, flags = _guarded(launcher, signature, any_address), signature.places(Mark.RESULT_FLAG)
        op = _register(name, signature, run, fake, tags)
        recorded, inputs, gradients = (
            _differentiable(name, signature, run, backward, saves) if backward else (None, len(signature.fields), None)
        )
        is_flat = signature.is_flat_record

        def call(*arguments: Any) -> Any:
            values = arguments[0] if is_flat else flattened(arguments)
            is_traced = _needs_dispatcher(values)
            if not is_traced and not (torch.is_grad_enabled() and torch._C._any_requires_grad(*values[:inputs])):
                return run(values, arguments)
            values = list(values)
            for place in flags:
                values[place] = True
            if recorded is None:
                values = [x.detach() if isinstance(x, Tensor) and x.requires_grad else x for x in values]
            if is_traced:
                return op(*values)
            return recorded(*values[:inputs], values) if recorded else run(values, signature.unflattened(values))

        call.backward, call.__doc__ = gradients, launcher.__doc__  # type: ignore[attr-defined]
        return cast(F, call)

    return decorate


def aligned(x: Tensor, fits: Callable[[Tensor], bool] | None = None) -> Tensor:
    """For a launcher: x itself if its rows start on 16-byte boundaries and it `fits` the kernel, else a copy."""
    *outer, last = x.stride()
    if last == 1 and not (x.data_ptr() | math.gcd(*outer) * x.itemsize) % 16 and (fits is None or fits(x)):
        return x
    return x.new_empty(x.shape).copy_(x)


class _Undifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, what: str, result: Tensor, *inputs: Tensor) -> Tensor:
        ctx.what, ctx.shapes = what, [(x.shape, x.dtype) for x in inputs]
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refusal = _refusal(grad, ctx.what)
        return None, None, *(refusal.to(dtype).expand(shape) for shape, dtype in ctx.shapes)


# An op, so that a compiled graph raises when its backward runs, and not when that is traced.
@custom_op("attn_core::refuse_backward", fake=lambda grad, _: grad.new_empty(()))
def _refusal(grad: Tensor, what: str) -> Tensor:
    raise RuntimeError(f"{what} has no backward; detach its result, or call it under torch.no_grad()")


def without_backward(what: str, result: Tensor, *inputs: Tensor) -> Tensor:
    """`result`, which depends on `inputs`. A backward through it raises, where it would lose their gradients."""
    if not torch.is_grad_enabled() or not (learnable := [x for x in inputs if x.requires_grad]):
        return result
    return _Undifferentiable.apply(what, result.detach(), *learnable)
