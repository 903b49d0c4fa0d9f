"""A mask of transformers that is only padding, causality and a window, kept as lengths and flags."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from attn_core import masks

Window = tuple[int, int]
"""As `attention` takes it."""


class LazyMask(Tensor):
    """To a model it is the bool tensor [B, 1, Sq, Sk], whose cells are made only if something uses them."""

    bounds: Tensor
    """Of `masks.Intervals`: each sequence's keys that are not padding."""
    window: Window
    is_padded: bool
    prepared: masks.Prepared
    cells: Tensor | None

    def __new__(cls, bounds: Tensor, shape: tuple[int, ...], window: Window, is_padded: bool) -> "LazyMask":
        mask = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.bool, device=bounds.device)
        mask.bounds, mask.window, mask.is_padded, mask.cells = bounds, window, is_padded, None
        mask.prepared = masks.Prepared(masks.Intervals(bounds))
        return mask

    def dense(self) -> Tensor:
        """It is kept, since the model may write to it."""
        if self.cells is None:
            (_, _, queries, keys), (left, right) = self.shape, self.window
            cells = masks.dense(masks.Intervals(self.bounds), queries, keys)
            cells = cells if left < 0 else cells.triu(keys - queries - left)
            self.cells = cells if right < 0 else cells.tril(keys - queries + right)
        return self.cells

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(LazyMask, LazyMask.dense, (args, kwargs or {}))
        return op(*args, **kwargs)

    # These two let it enter a layer that is compiled by itself.
    def __tensor_flatten__(self) -> tuple[list[str], tuple[Window, bool]]:
        return ["bounds"] if self.cells is None else ["bounds", "cells"], (self.window, self.is_padded)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], flags: tuple[Window, bool], shape: Any, _: Any) -> "LazyMask":
        mask = LazyMask(inner["bounds"], shape, *flags)
        mask.cells = inner.get("cells")
        return mask

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyMask(shape={tuple(self.shape)}, window={self.window})"


def options_of(lazy: LazyMask) -> dict[str, Any]:
    """For `attention`. All layers share one plan."""
    mask = masks.Intervals(lazy.bounds) if torch.compiler.is_compiling() else lazy.prepared
    left, right = lazy.window
    return {"mask": mask if lazy.is_padded else None, "causal": right == 0, "window": (left, right or -1)}


def _is_same(first: Any, second: Any) -> bool:
    """transformers makes its mask functions anew for each call, as closures."""
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(_is_same, first, second))
    if not hasattr(first, "__closure__") or not hasattr(second, "__closure__"):
        return isinstance(first, int) and isinstance(second, int) and first == second
    contents = (tuple(cell.cell_contents for cell in each.__closure__ or ()) for each in (first, second))
    return first.__code__ is second.__code__ and _is_same(*contents)


def _window_of(function: Callable[..., Any], size: int | None) -> Window | None:
    from transformers import masking_utils as known

    windows = {known.causal_mask_function: (-1, 0), known.bidirectional_mask_function: (-1, -1)}
    if size:
        windows[known.sliding_window_causal_mask_function(size)] = (size - 1, 0)
        windows[known.sliding_window_bidirectional_mask_function(size)] = (size, size)
    return next((window for each, window in windows.items() if _is_same(function, each)), None)


def lazy_mask(description: dict[str, Any]) -> LazyMask | None:
    """Takes the arguments of a mask function. None if the mask is more than lengths and flags can say."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return None
    batch, queries, keys, device = (description[name] for name in ("batch_size", "q_length", "kv_length", "device"))
    first_query, first_key = description.get("q_offset", 0), description.get("kv_offset", 0)
    window, padding = (
        _window_of(description["mask_function"], description.get("local_size")),
        description.get("attention_mask"),
    )
    # A static cache has its offset on the device, and keys after the last query.
    if window is None or isinstance(first_query, Tensor) or not queries or not keys:
        return None
    if window != (-1, -1) and first_query + queries != first_key + keys:
        return None

    bounds, is_padded = torch.full((batch, 3), 0, dtype=torch.int32, device=device), False
    bounds[:, 2] = keys
    if padding is not None:
        is_real = padding[:, first_key : first_key + keys].bool()
        if is_real.shape != (batch, keys) or (is_real.is_cuda and torch.cuda.is_current_stream_capturing()):
            return None
        bounds[:, 1] = (is_real.cumsum(1) == 0).sum(1)
        bounds[:, 2] = bounds[:, 1] + is_real.sum(1)
        has_gaps = (is_real & (torch.arange(keys, device=is_real.device) >= bounds[:, 2:])).any()
        has_gaps, is_padded = torch.stack([has_gaps, ~is_real.all()]).tolist()
        if has_gaps:
            return None
    with torch.inference_mode(False):  # so that the plan is kept
        bounds = bounds[:, None, :, None].expand(-1, -1, -1, queries).clone()
    return LazyMask(bounds, (batch, 1, queries, keys), window, is_padded)
