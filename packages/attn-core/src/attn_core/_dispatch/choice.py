"""The per-call path from an op to its implementation: pins, the cache, and `explain`."""

import contextlib
import operator
import threading
import types
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple, ParamSpec, Protocol, TypeVar

import torch

from attn_core._dispatch import declarations, devices, discovery, resolution, settings
from attn_core._dispatch.details import Details

P = ParamSpec("P")
T = TypeVar("T")

_MOST_PLANS, _TensorGuards = 1024, torch._C._dynamo.guards.TensorGuards


class Description(NamedTuple):
    """What the choice of a backend may know of a call. Its words are those that the `Op` declares."""

    op: str
    inputs: tuple[torch.Tensor, ...]
    """The first gives the device and the dtype. If any requires gradients, a differentiable op needs them."""
    dims: Mapping[str, int] = {}
    features: Mapping[str, object] = {}
    """By name, a value that is true if the call uses the feature."""
    details: tuple[object, ...] = ()


class Args(Protocol):
    """An op's record: a NamedTuple of checked arguments, which every implementation of the op takes."""

    def describe(self) -> Description: ...


class _Scope(threading.local):
    """Per thread, not a ContextVar, because torch.compile can read this and guard on it."""

    def __init__(self) -> None:
        self.pinned: str | None = None
        self.explaining = False


class _Explained(BaseException):
    """Unwinds the call that `explain` makes, just before an implementation would run."""

    def __init__(self, explanation: resolution.Explanation) -> None:
        self.explanation = explanation


_scope = _Scope()
_chosen: dict[tuple[object, ...], str] = {}
_names: dict[str, str] = {}
_pins: dict[tuple[object, ...], str] = {}
_plans: dict[tuple[object, ...], Any] = {}
_forgotten = 0  # the calls of `forget_choices` so far
_loaded = types.ModuleType(f"{__name__}.loaded")  # a module, whose attributes torch.compile reads afresh


def _constant(function: Callable[P, T]) -> Callable[P, T]:
    """torch.compiler.assume_constant_result, without its import of Dynamo and so of Triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@_constant
def _choose(*description: Any) -> str:
    """The attribute of `_loaded` that serves the call."""
    key = (description, settings.fingerprint())
    if key in _chosen:
        return _chosen[key]

    name, device, dtype, dims, used, needs_grad, details, backend, scope_pin, explaining = description
    op = discovery.registry().op(name)
    op.check_words("the call", dict(dims), used)
    features, details = tuple(each for each in op.features if each in used), Details(*details) if details else None
    call = declarations.Call(
        name, devices.query(device), dtype, dims, features, needs_grad and op.differentiable, details
    )
    pins = {"backend": backend, "use_backend": scope_pin, "ATTN_BACKEND": settings.pinned_backend()}
    source = next((source for source, name in pins.items() if name is not None), "backend")
    pinned = pins[source]
    if pinned is not None and source != "backend" and op.auxiliary:
        pinned = pinned if any(each.op == name for each in discovery.registry().named(pinned, source)) else None
    explanation = resolution.explain_call(call, pinned, source, thorough=explaining)
    if explaining:
        raise _Explained(explanation)
    implementation = resolution.choose(explanation)
    attribute = _chosen[key] = f"backend_{id(implementation)}"
    setattr(_loaded, attribute, resolution.load(implementation, call.device))
    _names[attribute] = implementation.name
    return attribute


@_constant
def _name_of(attribute: str) -> str:
    return _names[attribute]


@_constant
def implements(backend: str, op: str) -> bool:
    """Whether an installed backend declares the op."""
    return any(each.op == op for each in discovery.registry().named(backend))


def _lasting_pin(call: tuple[object, ...], pinned: str | None) -> str | None:
    """Checkpointing repeats a call during the backward, outside its `use_backend`. It must draw the same numbers."""
    if torch._C._current_graph_task_id() != -1:
        return pinned or _pins.get(call)
    if pinned is None:
        _pins.pop(call, None)
    else:
        _pins[call] = pinned
    return pinned


def _chosen_for(args: Args, backend: str | None, explaining: bool) -> str:
    if backend is not None and not isinstance(backend, str):
        raise TypeError(f"backend is {backend!r}; it takes a backend's name or None")
    op, inputs, sizes, flags, details = args.describe()
    first, pinned = inputs[0], _scope.pinned
    dims = tuple([(name, operator.index(size)) for name, size in sizes.items()])
    used = tuple([name for name, is_used in flags.items() if is_used])
    needs_grad = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    if "dropout" in used and not torch.compiler.is_compiling():
        pinned = _lasting_pin((first.device, first.dtype, details[:8]), pinned)
    return _choose(op, first.device, first.dtype, dims, used, needs_grad, details, backend, pinned, explaining)


def resolve(args: Args, backend: str | None = None) -> Callable[..., Any]:
    """The implementation that serves the record, and takes it. Inside `explain`, this ends the call."""
    return getattr(_loaded, _chosen_for(args, backend, _scope.explaining))


def backend_for(args: Args, backend: str | None = None) -> str:
    """The name of the backend that `resolve` would give. An enclosing `explain` goes on."""
    return _name_of(_chosen_for(args, backend, False))


def choice_key() -> Hashable:
    """Changes whenever a call that looks the same might get another backend: with pins, settings and tuning."""
    deterministic = torch._C._get_deterministic_algorithms()
    return _forgotten, deterministic, _scope.pinned, _scope.explaining, settings.fingerprint()


def planned(plan: Callable[..., T], tensors: tuple[torch.Tensor | None, ...], options: tuple[object, ...]) -> T:
    """`plan(*tensors, *options)`, which checks a call and resolves it, remembered for calls that look the same.

    It may depend on the tensors' metadata, the options, the pins and the settings, and must not keep a tensor.
    """
    if torch.compiler.is_compiling():
        return plan(*tensors, *options)
    try:
        given = [x for x in tensors if x is not None]
        state = (torch.is_grad_enabled(), choice_key())
        # The key only keeps common calls apart. The guards compare all metadata, and do so in C++.
        key = (plan, state, options, *map(type, (*options, *tensors)), given[0].shape, given[1].shape)
        guards, result = _plans.get(key, (None, None))
    except (AttributeError, IndexError, TypeError, RuntimeError):  # bad input, which `plan` will name, or symbols
        return plan(*tensors, *options)
    if guards is None or not guards.check(*given):
        result = plan(*tensors, *options)
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        if all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in given):
            _plans[key] = _TensorGuards(*given, dynamic_dims_sizes=None, dynamic_dims_strides=None), result
    return result


def forget_choices() -> None:
    """For when what is installed or tuned has changed."""
    global _forgotten
    _forgotten += 1
    _chosen.clear()
    _plans.clear()
    vars(discovery.registry()).pop("versions", None)


@contextlib.contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """Pin a backend for this thread's calls. `backend=` overrides it, and it overrides ATTN_BACKEND.

    A call that the pinned backend cannot serve raises UnsupportedError. None lifts an enclosing `use_backend`.
    """
    if name is not None:
        discovery.registry().named(name)
    previous, _scope.pinned = _scope.pinned, name
    try:
        yield
    finally:
        _scope.pinned = previous


def explain(function: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> resolution.Explanation:
    """Say which backend `function(*args, **kwargs)` would use, and why not the others.

    The function runs up to its first attention op, whose kernel is not launched. Print the result, or read
    its `selected` (a name or None) and `candidates` (each with `name`, `supported` and `reasons`).
    """
    if not callable(function):
        raise TypeError(f"function is {function!r}; it takes a function, such as attn_core.block_sparse_attention")
    previous, _scope.explaining = _scope.explaining, True
    try:
        function(*args, **kwargs)
    except _Explained as stopped:
        return stopped.explanation
    finally:
        _scope.explaining = previous
    raise ValueError(f"function is {function!r}, which called no attention op; it takes one that does")
