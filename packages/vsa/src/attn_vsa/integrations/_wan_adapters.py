"""Makes trainable gates part of a model's PEFT adapters, as their `modules_to_save`.

PEFT freezes and leaves unsaved whatever an adapter does not name.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from attn_vsa.integrations._wan_gates import NAME


def _saves_gates(config: Any) -> bool:
    return NAME in (getattr(config, "modules_to_save", None) or ())


def with_gates(model: Any) -> list[str]:
    """The names of such adapters. Where diffusers reads no metadata, it takes their gates' keys for targets."""
    return [
        name
        for name, config in getattr(model, "peft_config", {}).items()
        if _saves_gates(config) or f"blocks.0.{NAME}.weight" in (getattr(config, "target_modules", None) or ())
    ]


def in_use(gate: Any) -> nn.Linear:
    """From within PEFT's wrappers."""
    if hasattr(gate, "modules_to_save"):
        names = [name for name in gate.active_adapters if name in gate.modules_to_save and not gate.disable_adapters]
        gate = gate.modules_to_save[names[0]] if names else gate.original_module
    return gate.get_base_layer() if hasattr(gate, "base_layer") else gate


def _naming_gates(config: Any) -> Any:
    if not hasattr(config, "modules_to_save") or _saves_gates(config):
        return config
    config = copy.copy(config)  # the caller may give it to another model
    config.modules_to_save = [*(config.modules_to_save or ()), NAME]
    return config


def _add_adapter(model: Any, then: Callable[[], None], adapter_config: Any, adapter_name: str = "default") -> None:
    type(model).add_adapter(model, _naming_gates(adapter_config), adapter_name)
    then()


def include_gates(model: Any, gate: Any, after_adding: Callable[[], None]) -> None:
    """In the adapter that is being trained, and in those that `add_adapter` adds later. `gate` is any of them."""
    model.add_adapter = functools.partial(_add_adapter, model, after_adding)
    layer = next((each for each in model.modules() if hasattr(each, "base_layer")), None)
    names = layer.active_adapters if layer else []
    if len(names) == 1 and not model.peft_config[names[0]].inference_mode and not hasattr(gate, "base_layer"):
        from peft.utils import _set_trainable

        model.peft_config[names[0]] = _naming_gates(model.peft_config[names[0]])
        _set_trainable(model, names[0], [NAME], inference_mode=False)


def exclude_gates(model: Any) -> None:
    vars(model).pop("add_adapter", None)
    for config in filter(_saves_gates, getattr(model, "peft_config", {}).values()):
        config.modules_to_save = [each for each in config.modules_to_save if each != NAME] or None
