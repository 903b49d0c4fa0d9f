"""Adds and removes submodules of a model whose weights accelerate or diffusers offloads or casts between calls."""

from typing import Any

import torch
from torch import Tensor, nn


def _sequential_hook(module: nn.Module) -> Any:
    """accelerate's, which leaves the module's own weights on the meta device between calls."""
    hook = getattr(module, "_hf_hook", None)
    return hook if getattr(hook, "offload", False) else None


def _diffusers_hook(module: nn.Module, name: str) -> Any:
    registry = vars(module).get("_diffusers_hook")
    return registry and registry.get_hook(name)


def _group_hook(module: nn.Module) -> Any:
    return _diffusers_hook(module, "group_offloading")


def compute_dtype(linear: Any) -> torch.dtype:
    """With layerwise casting, it is not that of the stored weight. An adapter may wrap the layer."""
    hooks = (_diffusers_hook(each, "layerwise_casting") for each in linear.modules())
    dtype: torch.dtype = next((hook.compute_dtype for hook in hooks if hook), linear.weight.dtype)
    return dtype


def _group_config(model: nn.Module) -> Any:
    return next((hook.config for hook in map(_group_hook, model.modules()) if hook), None)


def is_on_disk(model: nn.Module) -> bool:
    """Its groups' files are then fixed."""
    return bool((config := _group_config(model)) and config.offload_to_disk_path)


def stored(module: nn.Module, name: str) -> Tensor:
    """A parameter, from wherever sequential offloading keeps it."""
    value, hook = getattr(module, name), _sequential_hook(module)
    return hook.weights_map[name] if hook and value.is_meta else value


def offload_like(module: nn.Module, sibling: nn.Module) -> None:
    if hook := _sequential_hook(sibling):
        from accelerate.hooks import AlignDevicesHook, add_hook_to_module

        add_hook_to_module(module, AlignDevicesHook(hook.execution_device, offload=True))


def weights_of(linear: nn.Module, parent: nn.Module) -> dict[str, Tensor]:
    hook = _group_hook(linear) or _group_hook(parent)
    group = hook.group if hook and hook.config.offload_to_disk_path else None
    if group is None:
        return {name: stored(linear, name).detach() for name in ("weight", "bias")}
    group.onload_()
    if group.stream is not None:
        group.stream.synchronize()
    weights = {name: value.detach().to("cpu", copy=True) for name, value in linear.named_parameters(recurse=False)}
    group.offload_()
    return weights


def regroup(model: nn.Module) -> None:
    """Lets group offloading see the model's present submodules, as diffusers does after loading a LoRA."""
    from diffusers.hooks.group_offloading import _maybe_remove_and_reapply_group_offloading

    config = _group_config(model)
    if config and not (config.offload_to_disk_path and config.num_blocks_per_group):  # those files count tensors
        _maybe_remove_and_reapply_group_offloading(model)
