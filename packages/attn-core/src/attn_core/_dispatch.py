"""The per-call path from an op to its implementation: pins, the cache, and `explain`."""

import contextlib
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import torch

from attn_core import _device, _resolution, _settings
from attn_core._declarations import Call
from attn_core._details import Details
from attn_core._registry import registry
from attn_core._resolution import Explanation

P = ParamSpec("P")
T = TypeVar("T")

_MOST_PLANS = 1024


class _Scope(threading.local):
    """Per thread, not a ContextVar, because torch.compile can read this and guard on it."""

    def __init__(self) -> None:
        self.pinned: str | None = None
        self.explaining = False
        self.rehearsing = False


class _Explained(BaseException):
    """Unwinds the call that `explain` makes, just before an implementation would run."""

    def __init__(self, explanation: Explanation) -> None:
        self.explanation = explanation


class _Rehearsed(BaseException):
    """Likewise for `rehearse`. Its argument is the backend's name."""


_scope = _Scope()
_chosen: dict[tuple[object, ...], str] = {}
_names: dict[str, str] = {}
_pins: dict[tuple[object, ...], str] = {}
_plans: dict[tuple[object, ...], Any] = {}
_loaded = types.ModuleType(f"{__name__}.loaded")  # a module, whose attributes torch.compile reads afresh


def _choose(*description: Any) -> str:
    """The attribute of `_loaded` that serves the call."""
    key = (description, _settings.fingerprint())
    if key in _chosen:
        return _chosen[key]

    op, device, dtype, dims, features, needs_grad, details, backend, scope_pin, explaining = description
    call = Call(op, _device.query(device), dtype, dims, features, needs_grad, Details(*details) if details else None)
    pins = {"backend": backend, "use_backend": scope_pin, "ATTN_BACKEND": _settings.pinned_backend()}
    source = next((source for source, name in pins.items() if name is not None), "backend")
    pinned = pins[source]
    if pinned is not None and source != "backend" and registry().op(op).auxiliary:
        pinned = pinned if any(each.op == op for each in registry().named(pinned, source)) else None
    explanation = _resolution.explain_call(call, pinned, source, thorough=explaining)
    if explaining:
        raise _Explained(explanation)
    implementation = _resolution.choose(explanation)
    attribute = f"backend_{id(implementation)}"
    _names[attribute] = implementation.name
    setattr(_loaded, attribute, _resolution.load(implementation, call.device))
    _chosen[key] = attribute
    return attribute


# What torch.compiler.assume_constant_result does, without its import of Dynamo and so of Triton:
# torch.compile runs the function once while tracing, and keeps the result.
_choose._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _lasting_pin(call: tuple[object, ...], pinned: str | None) -> str | None:
    """Checkpointing repeats a call during the backward, outside its `use_backend`. It must draw the same numbers."""
    if torch._C._current_graph_task_id() != -1:
        return pinned or _pins.get(call)
    if pinned is None:
        _pins.pop(call, None)
    else:
        _pins[call] = pinned
    return pinned


def resolve(
    op: str,
    tensors: tuple[torch.Tensor, ...],
    dims: tuple[tuple[str, int], ...],
    features: tuple[str, ...],
    backend: str | None,
    details: tuple[object, ...] = (),
) -> Callable[..., Any]:
    """The function that serves a call. `tensors` are its differentiable inputs; the first gives device and dtype."""
    if backend is not None and not isinstance(backend, str):
        raise TypeError(f"backend is {backend!r}; it takes a backend's name or None")
    first, scope = tensors[0], _scope
    needs_grad = False
    if torch.is_grad_enabled():
        for tensor in tensors:
            needs_grad = needs_grad or tensor.requires_grad
    pinned = scope.pinned
    if "dropout" in features and not torch.compiler.is_compiling():
        pinned = _lasting_pin((first.device, first.dtype, details[:8]), pinned)
    attribute = _choose(
        op, first.device, first.dtype, dims, features, needs_grad, details, backend, pinned, scope.explaining
    )
    if scope.rehearsing:
        raise _Rehearsed(_names[attribute])
    forward: Callable[..., Any] = getattr(_loaded, attribute)
    return forward


def planned(plan: Callable[..., T], tensors: tuple[torch.Tensor | None, ...], options: tuple[object, ...]) -> T:
    """`plan(*tensors, *options)`, which checks a call and resolves it, remembered for calls that look the same.

    It may depend on the tensors' metadata, the options, the pins and the settings, and must not keep a tensor.
    """
    if torch.compiler.is_compiling():
        return plan(*tensors, *options)
    key: tuple[object, ...] | None
    try:
        looks = [x if x is None else (x.shape, x.stride(), x.dtype, x.device, x.requires_grad) for x in tensors]
        state = (torch.is_grad_enabled(), _scope.pinned, _scope.explaining, _settings.fingerprint())
        key = (plan, state, options, *map(type, options), *looks)
        result = _plans.get(key)
    except (AttributeError, TypeError, RuntimeError):  # bad input, which `plan` will name, or symbolic sizes
        key = result = None
    if result is None:
        result = plan(*tensors, *options)
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        if key is not None:
            _plans[key] = result
    return result


def forget_choices() -> None:
    """For when what is installed or tuned has changed."""
    _chosen.clear()
    _plans.clear()
    vars(registry()).pop("versions", None)


@contextlib.contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """Pin a backend for this thread's calls. `backend=` overrides it, and it overrides ATTN_BACKEND.

    A call that the pinned backend cannot serve raises UnsupportedError. None lifts an enclosing `use_backend`.
    """
    if name is not None:
        registry().named(name)
    previous, _scope.pinned = _scope.pinned, name
    try:
        yield
    finally:
        _scope.pinned = previous


def explain(function: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> Explanation:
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


def rehearse(function: Callable[[], object], *, is_final: bool) -> str | None:
    """The backend that the function's call to `attention` gets, through the cache and with no launch.

    It raises what the call would. If `is_final`, that call follows, so an enclosing `explain` can stop here.
    """
    previous = _scope.explaining, _scope.rehearsing
    _scope.explaining, _scope.rehearsing = _scope.explaining and is_final, True
    try:
        function()
    except _Rehearsed as stopped:
        return str(stopped.args[0])
    finally:
        _scope.explaining, _scope.rehearsing = previous
    return None
