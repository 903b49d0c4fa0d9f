"""The ComfyUI node "Approximate Attention". See docs/integrations/comfyui.md."""

import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attn_core.plugin import checks
from attn_vsa.integrations._run import MIN_TOKENS, Layout, Run, Settings

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS", "ApproximateAttention"]

_OVERRIDE, _KEY = "optimized_attention_override", "attn_kernels"
_UNDERSTOOD = {"transformer_options", "_inside_attn_wrapper", "scale", "enable_gqa"}
_MOST_TEXT = 1 / 8  # of the latent. More tokens beside it are other pictures, which are approximated too.


class _Override:
    """What ComfyUI's attention wrapper calls. It numbers the layers by their order within a pass."""

    def __init__(self, settings: Settings, dense_layers: int, earlier: Callable[..., Tensor] | None) -> None:
        self.run, self._dense_layers = Run(settings), dense_layers
        self.earlier: Callable[..., Tensor] | None = earlier.earlier if isinstance(earlier, _Override) else earlier
        self._grid: tuple[int, ...] | None = None
        self._sigma: Tensor | None = None
        self._layer, self._is_dense_step = 0, False

    def __deepcopy__(self, _: object) -> "_Override":
        """ComfyUI copies a model's options, but not the wrappers that must reach this object."""
        return self

    def around_sampling(self, sample: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.run.restart()
        result = sample(*args, **kwargs)
        logging.getLogger(__name__).info("Approximate Attention\n%s", self.run.report())
        return result

    def around_model(self, apply_model: Any, latent: Tensor, *args: Any, **kwargs: Any) -> Any:
        patch = getattr(apply_model.class_obj.diffusion_model, "patch_size", 1)
        edges = [1, patch, patch] if isinstance(patch, int) else [1, 1, *patch][-3:]
        sides = [1, 1, *latent.shape[2:]][-3:] if isinstance(latent, Tensor) else []
        self._grid = tuple(-(-side // edge) for side, edge in zip(sides, edges, strict=False)) or None
        return apply_model(latent, *args, **kwargs)

    def _follow_step(self, options: dict[str, Any]) -> None:
        """ComfyUI makes a new tensor of sigmas for each pass."""
        sigma, schedule = options.get("sigmas"), options.get("sample_sigmas")
        if sigma is not None and schedule is not None and sigma is not self._sigma:
            step, steps = int((schedule[1:] >= sigma.max().to(schedule) * 0.9999).sum()), len(schedule) - 1
            self.run.begin_pass(step, steps)
            self._sigma, self._layer, self._is_dense_step = sigma, 0, self.run.settings.is_dense_step(step, steps)

    def _layout(self, tokens: int) -> Layout:
        """Which end has the text differs between models and between ComfyUI's versions, so both ends are exact."""
        latent = math.prod(self._grid or (0,))
        if tokens == latent:
            return Layout(self._grid)
        return Layout(None, *[tokens - latent if 0 < tokens - latent <= latent * _MOST_TEXT else 0] * 2)

    def _attend(self, qkv: list[Tensor], mask: Tensor | None, is_plain: bool, kwargs: dict[str, Any]) -> Tensor | None:
        (q, k, v), layer = qkv, self._layer
        self._layer += 1
        reasons = {
            "dense_steps": self._is_dense_step,
            "dense_layers": layer < self._dense_layers,
            "gradients": torch.is_grad_enabled() and any(x.requires_grad for x in qkv),
            "an option of this call": not is_plain or not _UNDERSTOOD.issuperset(kwargs),
        }
        if reason := next((name for name, holds in reasons.items() if holds), None):
            self.run.note_dense(layer, reason)
            return None
        mask = mask[:, None] if mask is not None and mask.ndim == 3 else mask
        return self.run.attend(layer, (q, k, v), mask, kwargs.get("scale"), self._layout(q.shape[1]))

    def __call__(
        self,
        function: Callable[..., Tensor],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: int,
        mask: Tensor | None = None,
        attn_precision: torch.dtype | None = None,
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        **kwargs: Any,
    ) -> Tensor:
        out, tokens = None, q.shape[-2]
        least = max(self.run.settings.min_tokens, math.prod(self._grid or (0,)) // 2)
        if tokens >= least and k.shape[-2] == tokens and k.shape == v.shape:
            self._follow_step(kwargs.get("transformer_options") or {})
            qkv = [x.transpose(1, 2) if skip_reshape else x.unflatten(2, (-1, q.shape[2] // heads)) for x in (q, k, v)]
            qkv = [x if x.stride(3) == 1 else x.contiguous() for x in qkv]
            out = self._attend(qkv, mask, attn_precision in (None, q.dtype) and q.dtype == k.dtype == v.dtype, kwargs)
        if out is not None:
            return out.transpose(1, 2) if skip_output_reshape else out.flatten(2)
        shapes = {"skip_reshape": skip_reshape, "skip_output_reshape": skip_output_reshape}
        dense = function if self.earlier is None else partial(self.earlier, function)
        return dense(q, k, v, heads, mask=mask, attn_precision=attn_precision, **shapes, **kwargs)


class ApproximateAttention:
    """Patches a model so that its long self-attentions use `approximate_attention`."""

    CATEGORY, FUNCTION, RETURN_TYPES = "model_patches", "patch", ("MODEL",)
    DESCRIPTION = "Sparse attention for a model that was trained densely, within an error that you state."

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        def number(default: float, low: float, high: float, tooltip: str) -> tuple[str, dict[str, Any]]:
            kind, step = ("INT", 1) if isinstance(default, int) else ("FLOAT", 0.005)
            return kind, {"default": default, "min": low, "max": high, "step": step, "tooltip": tooltip}

        inputs = {
            "model": ("MODEL",),
            "max_error": number(0.05, 0.005, 0.5, "The relative error that each head may have."),
            "density": number(0.0, 0, 1, "If above 0, the share of blocks to compute, in place of max_error."),
            "dense_steps": number(0.2, 0, 1, "The share of a sampler's first steps that stay dense."),
            "dense_layers": number(1, 0, 1000, "So many first layers stay dense."),
            "min_tokens": number(MIN_TOKENS, 0, 2**24, "Shorter sequences stay dense."),
            "regroup_steps": number(1, 1, 1000, "A layer keeps its grouping of the tokens for so many steps."),
        }
        return {"required": inputs}

    def patch(
        self,
        model: Any,
        max_error: float = 0.05,
        density: float = 0,
        dense_steps: float = 0.2,
        dense_layers: int = 1,
        min_tokens: int = MIN_TOKENS,
        regroup_steps: int = 1,
    ) -> tuple[Any]:
        """Returns a patched clone of the model."""
        checks.check_count("dense_layers", dense_layers, 0)
        settings = Settings(
            None if density else max_error, density or None, float(dense_steps), min_tokens, regroup_steps
        )
        patched = model.clone()
        options = patched.model_options.setdefault("transformer_options", {})
        override = options[_OVERRIDE] = _Override(settings, dense_layers, options.get(_OVERRIDE))
        for kind, wrapper in (("outer_sample", override.around_sampling), ("apply_model", override.around_model)):
            patched.remove_wrappers_with_key(kind, _KEY)
            patched.add_wrapper_with_key(kind, _KEY, wrapper)
        return (patched,)


NODE_CLASS_MAPPINGS = {"ApproximateAttention": ApproximateAttention}
NODE_DISPLAY_NAME_MAPPINGS = {"ApproximateAttention": "Approximate Attention (attn-kernels)"}
