"""Corrects three rules of an installed TransformerEngine, by asking it narrower questions."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

from attn_backend_select.compat.transformer_engine import _params, _rules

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


def corrected(_ours: object, theirs: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(theirs)
    def get_attention_backend(attention_params: Any) -> Any:
        params, answer = attention_params, theirs(attention_params)
        is_wide = _WIDEST_UNLISTED < max(params.head_dim_qk, params.head_dim_v) <= 256
        has_flash, version = answer[5][0], answer[1]
        if not (is_wide or params.attention_dropout) or (has_flash and version.major != 2):
            return answer
        device = _params.device_of(params)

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
        flash, fused = version if is_valid else None, fused if has_fused else None
        return _rules.preferred(params, device, flash, fused, bool(has_unfused))

    return get_attention_backend
