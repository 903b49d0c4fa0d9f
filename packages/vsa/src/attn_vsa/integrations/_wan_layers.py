"""Finds a transformer of the Wan family within its wrappers, and names its blocks."""

from collections.abc import Collection
from typing import Any

from torch import nn

from attn_core.plugin import checks
from attn_vsa.integrations._run import layer_numbers


def unwrapped(transformer: Any) -> Any:
    from diffusers import WanAnimateTransformer3DModel, WanTransformer3DModel, WanVACETransformer3DModel

    kinds = WanTransformer3DModel, WanVACETransformer3DModel, WanAnimateTransformer3DModel
    modules = transformer.modules() if isinstance(transformer, nn.Module) else ()
    if len(found := [each for each in modules if isinstance(each, kinds)]) != 1:
        raise TypeError(
            f"transformer has type {type(transformer).__name__}; it takes diffusers' "
            f"{checks.one_of([each.__name__ for each in kinds])}, such as a Wan pipeline's `transformer`"
        )
    return found[0]


def blocks(model: Any) -> dict[str, Any]:
    """By their names in a checkpoint, from within any wrappers."""
    return {
        f"{name}.{number}": next(each for each in block.modules() if "attn1" in each._modules)
        for name in ("blocks", "vace_blocks")
        for number, block in enumerate(getattr(model, name, ()))
    }


def dense_blocks(model: Any, layers: int | Collection[int]) -> set[str]:
    dense, controlled = layer_numbers(layers, len(model.blocks)), sorted(model.config.get("vace_layers", ()))
    return {f"blocks.{n}" for n in dense} | {f"vace_blocks.{at}" for at, n in enumerate(controlled) if n in dense}
