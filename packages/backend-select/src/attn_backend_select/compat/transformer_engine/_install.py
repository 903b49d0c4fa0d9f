"""Corrects three rules of an installed TransformerEngine, by asking it narrower questions."""

import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch

from attn_backend_select.compat.transformer_engine import _rules
from attn_backend_select.compat.transformer_engine._choice import preferred
from attn_core import _device, _stand_in

_PACKAGE = "transformer_engine.pytorch.attention.dot_product_attention"
_WIDEST_UNLISTED = 192  # up to here, TransformerEngine does not consult its list of GPUs


@contextlib.contextmanager
def _without(*switches: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in switches}
    os.environ.update(dict.fromkeys(switches, "0"))
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _corrected(theirs: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(theirs)
    def get_attention_backend(attention_params: Any) -> Any:
        params, answer = attention_params, theirs(attention_params)
        is_wide = _WIDEST_UNLISTED < max(params.head_dim_qk, params.head_dim_v) <= 256
        has_flash, version = answer[5][0], answer[1]
        if not (is_wide or params.attention_dropout) or (has_flash and version.major != 2):
            return answer
        place = getattr(params, "device", None) or _device.default_device()
        device = _device.query(torch.empty(0, device=place).device)

        if is_wide and not has_flash:  # would all its other rules let FlashAttention-2 serve?
            with _without("NVTE_FLASH_ATTN_V3", "NVTE_FLASH_ATTN_V4"):
                narrow = theirs(dataclasses.replace(params, head_dim_qk=_WIDEST_UNLISTED, head_dim_v=_WIDEST_UNLISTED))
            version = narrow[1] if narrow[5][0] and narrow[1].major == 2 else None
        elif not has_flash:
            return answer
        is_valid = version is not None and not any(_rules.flash_2_head_dims(params, device, version))
        if is_valid == bool(has_flash) and not (is_valid and _rules.fused_dropout_is_slow(params, device)):
            return answer
        with _without("NVTE_FLASH_ATTN"):
            _, _, _, fused, _, (_, has_fused, has_unfused) = theirs(params)
        return preferred(params, device, version if is_valid else None, fused if has_fused else None, bool(has_unfused))

    get_attention_backend.is_corrected = True  # type: ignore[attr-defined]
    return get_attention_backend


def install() -> None:
    """For this process. If TransformerEngine is absent, its module `utils` becomes importable as this one."""
    ours, utils = sys.modules[__name__.rpartition(".")[0]], f"{_PACKAGE}.utils"
    if _stand_in.real_module("transformer_engine") is None:
        parts = utils.split(".")
        for end in range(1, len(parts) + 1):
            name = ".".join(parts[:end])
            sys.modules[name] = ours if name == utils else ModuleType(name)
            if end > 1:
                setattr(sys.modules[name.rpartition(".")[0]], parts[end - 1], sys.modules[name])
        return
    if (theirs := _stand_in.real_module(utils)) is None or theirs is ours:
        return
    if not getattr(theirs.get_attention_backend, "is_corrected", False):
        _stand_in.override(theirs, "get_attention_backend", _corrected(theirs.get_attention_backend))
    # It remembers its last answer.
    remembered = getattr(sys.modules.get(f"{_PACKAGE}.dot_product_attention"), "_attention_backends", {})
    remembered["backend_selection_requires_update"] = True
