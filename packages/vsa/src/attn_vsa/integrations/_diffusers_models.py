"""What is particular to each of diffusers' transformers: its self-attentions, its grid, and where its text lies."""

import inspect
import math
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn


class Family(NamedTuple):
    attention: str
    """A pattern for the names of the self-attention modules."""
    axes: tuple[int, ...] = (2, 3, 4)
    """The latent's frames, height and width. It has none if it comes as a row of tokens."""
    text: Literal["first", "last"] | None = None
    coordinates: str | None = None
    """The argument that gives each token's place in the grid."""
    own_pattern: str | None = None
    """An argument with which the model reorders its tokens, and is sparse in a way of its own."""


_WAN, _JOINT = Family(r"(vace_)?blocks\..*\.attn1"), r"(single_)?transformer_blocks\..*\.attn"
_ATTN1 = r"transformer_blocks\..*\.attn1"
_HUNYUAN, _LTX = Family(_JOINT, text="last"), Family(_ATTN1, (), coordinates="video_coords")
_FAMILIES = {
    "ChronoEditTransformer3DModel": _WAN,
    "CogVideoXTransformer3DModel": Family(_ATTN1, (1, 3, 4), "first"),
    "CosmosTransformer3DModel": Family(_ATTN1),
    "FluxTransformer2DModel": Family(_JOINT, (), "first", "img_ids"),
    "HunyuanVideo15Transformer3DModel": _HUNYUAN,
    "HunyuanVideoTransformer3DModel": _HUNYUAN,
    "Kandinsky5Transformer3DModel": Family(r"visual_.*\.self_attention", (1, 2, 3), own_pattern="sparse_params"),
    "LTX2VideoTransformer3DModel": _LTX,
    "LTXVideoTransformer3DModel": _LTX,
    "MochiTransformer3DModel": Family(_ATTN1, text="last"),
    "SkyReelsV2Transformer3DModel": _WAN,
    "WanAnimateTransformer3DModel": _WAN,
    "WanTransformer3DModel": _WAN,
    "WanVACETransformer3DModel": _WAN,
}
# In diffusers, `attn1` is a block's self-attention. That it has no text is checked when the model runs.
UNKNOWN = Family(r".*\.attn1")


def family_of(model: Any) -> Family:
    if known := next((_FAMILIES[each.__name__] for each in type(model).__mro__ if each.__name__ in _FAMILIES), None):
        return known
    modules, arguments = layers_of(model, UNKNOWN), inspect.signature(type(model).forward).parameters
    is_joint = any(getattr(module, "add_q_proj", None) is not None for _, module in modules)
    if is_joint or not modules or not {"hidden_states", "timestep"} <= set(arguments):
        raise TypeError(
            f"{type(model).__name__} is not known to have self-attention over its latent alone; it takes such a model, "
            f"or {', '.join(_FAMILIES)}. For another, call approximate_attention from its attention processor"
        )
    return UNKNOWN


def layers_of(model: Any, family: Family) -> list[tuple[int, nn.Module]]:
    """Each self-attention with its layer's number. A control block of VACE has that of the layer that it feeds."""
    found = {name: module for name, module in model.named_modules() if re.fullmatch(family.attention, name)}
    main = [module for name, module in found.items() if not name.startswith("vace_")]
    control = [module for name, module in found.items() if name.startswith("vace_")]
    return [*enumerate(main), *zip(sorted(model.config.get("vace_layers", ())), control, strict=False)]


def _patch(config: Mapping[str, Any]) -> list[int]:
    patch = config.get("patch_size") or 1
    return [config.get("patch_size_t") or 1, patch, patch] if isinstance(patch, int) else [1, *patch][-3:]


def latent_of(model: Any, family: Family, arguments: Mapping[str, Any]) -> tuple[int, list[int], Tensor | None]:
    """The number of the latent's tokens; their grid if it is given; and otherwise any [tokens, 3] coordinates."""
    latent, patch = arguments["hidden_states"], _patch(model.config)
    if latent.ndim > 3:
        sides = [latent.shape[axis] for axis in family.axes] if family is not UNKNOWN else [1, *latent.shape[2:]][-3:]
        grid = [side // edge for side, edge in zip(sides, patch, strict=True)]
        return math.prod(grid), [] if family is UNKNOWN else grid, None
    if (places := arguments.get(family.coordinates or "")) is None:
        sides = [arguments.get(name) for name in ("num_frames", "height", "width")]
        is_given = family is not UNKNOWN and None not in sides
        return latent.shape[1], [side // edge for side, edge in zip(sides, patch, strict=True) if is_given], None
    if family.coordinates == "video_coords":  # [B, 3, tokens], perhaps with each token's start and end
        places = places[0].reshape(3, latent.shape[1], -1)[..., 0].T
    return latent.shape[1], [], places.reshape(-1, 3)[: latent.shape[1]]


def grid_of(places: Tensor) -> list[int]:
    """The grid that these tokens fill in raster order, if they do. It waits for the device."""
    axes = [axis.unique() for axis in places.float().cpu().T]
    is_raster = math.prod(map(len, axes)) == len(places) and torch.equal(
        torch.cartesian_prod(*axes), places.float().cpu()
    )
    return [len(axis) for axis in axes] if is_raster else []
