"""How a diffusers model reaches `approximate_attention`: its processors run as they are, and their SDPA is intercepted.

All that differs between layers, steps and resolutions happens inside two custom ops, which find their object through a
tensor. So compiled blocks share one graph for their dense calls, and one for their sparse ones.
"""

import copy
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from attn_core.plugin import checks, custom_op

_objects: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_NOT_IN_A_GRAPH = (torch.Tag.cudagraph_unsafe,)


def handle_of(owner: object) -> Tensor:
    _objects[number := next(_numbers)] = owner
    with torch.inference_mode(False):
        return torch.tensor([number], device="cpu")


@custom_op("attn_vsa::begin_pass", fake=lambda handle, *_: handle.new_empty(1), tags=_NOT_IN_A_GRAPH)
def begin_pass(
    handle: Tensor, timestep: Tensor, tokens: int, grid: Sequence[int], places: Tensor | None, has_own_pattern: bool
) -> Tensor:
    """The layers take the result, so that a compiler runs them after it."""
    _objects[int(handle)].begin_pass(timestep, tokens, grid, places, has_own_pattern)
    return handle.clone()


def _fake_attention(q: Tensor, _k: Tensor, v: Tensor, *_: object) -> Tensor:
    return q.new_empty(*q.shape[:3], v.shape[3])


@custom_op("attn_vsa::layer_attention", fake=_fake_attention, tags=_NOT_IN_A_GRAPH)
def _layer_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float | None,
    is_causal: bool,
    layer: Tensor,
    model: Tensor,
) -> Tensor:
    """On [B, L, H, D]."""
    out = _objects[int(model)].attend(int(layer), (q, k, v), mask, scale, is_causal)
    if out is None:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        options: Any = {"is_causal": is_causal, "scale": scale, "enable_gqa": q.shape[1] != k.shape[1]}
        out = scaled_dot_product_attention(q, k, v, mask, **options).transpose(1, 2)
    return out.contiguous()


class _Interception(TorchFunctionMode):
    def __init__(self, layer: Tensor, model: Tensor) -> None:
        super().__init__()
        self._layer, self._model = layer, model

    def __torch_function__(self, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.unflatten:  # Dynamo cannot trace the method from here
            function = torch.unflatten
        return (self._attend if function is scaled_dot_product_attention else function)(*args, **(kwargs or {}))

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,  # the shapes say so
    ) -> Tensor:
        if dropout_p or (torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value))):
            raise ValueError(
                "the model is training, or records gradients; approximate attention is for inference, so call it "
                "under torch.no_grad(), or call disable_approximate_attention first"
            )
        q, k, v = (checks.autocast(x).transpose(1, 2) for x in (query, key, value))
        mask = None if attn_mask is None else checks.autocast(attn_mask)
        return _layer_attention(q, k, v, mask, scale, is_causal, self._layer, self._model).transpose(1, 2)


def _with_whole_sequences(parallel: Any) -> Any:
    """diffusers' configuration, changed to trade heads for tokens among all ranks. A ring sees only parts of a row."""
    context = getattr(parallel, "context_parallel_config", None)
    if context is None or context.ring_degree == 1:
        return parallel
    parallel, context = copy.copy(parallel), copy.copy(context)
    context.ring_degree, context.ulysses_degree = 1, context._flattened_mesh.size()
    context._ulysses_mesh, context.ulysses_anything = context._flattened_mesh, True
    parallel.context_parallel_config = context
    return parallel


class LayerForward:
    """Takes the place of a self-attention's forward. `model` has `is_sparse` and `handle` for the present pass."""

    def __init__(self, module: Any, model: Any, number: int) -> None:
        self._module, self._model, self._had_its_own = module, model, "forward" in vars(module)
        self._forward = module.forward
        with torch.inference_mode(False):
            self._number = torch.tensor([number], device="cpu")
        module.forward = self._call  # Dynamo would compile a callable object for each layer, but not a method

    def remove(self) -> None:
        """If another library has wrapped it since, it stays, and only passes calls on."""
        if vars(self._module).get("forward") == self._call:
            del self._module.forward
            if self._had_its_own:
                self._module.forward = self._forward

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        if not self._model.is_sparse:
            return self._forward(*args, **kwargs)

        # Of diffusers' backends, only the native one calls SDPA.
        processor = self._module.processor
        backend, parallel = getattr(processor, "_attention_backend", ...), getattr(processor, "_parallel_config", None)
        whole = _with_whole_sequences(parallel)
        try:
            if backend is not ...:
                processor._attention_backend = "native"
            if whole is not parallel:
                processor._parallel_config = whole
            with _Interception(self._number, self._model.handle):
                return self._forward(*args, **kwargs)
        finally:
            if backend is not ...:
                processor._attention_backend = backend
            if whole is not parallel:
                processor._parallel_config = parallel
