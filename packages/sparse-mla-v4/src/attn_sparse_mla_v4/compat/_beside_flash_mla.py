"""Puts our sparse functions in FlashMLA's place, without taking away its dense decode."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from attn_core._stand_in import override, real_module

_LIBRARY, _INTERFACE = "flash_mla", "flash_mla.flash_mla_interface"


def _by_mode(sparse: Callable[..., Any], dense: Callable[..., Any]) -> Callable[..., Any]:
    position = list(inspect.signature(sparse).parameters).index("indices")

    @functools.wraps(sparse)
    def either(*args: Any, **kwargs: Any) -> Any:
        indices = args[position] if len(args) > position else kwargs.get("indices")
        return (dense if indices is None else sparse)(*args, **kwargs)

    return either


def install(module: str) -> None:
    ours, theirs = sys.modules[module], real_module(_LIBRARY)
    if theirs is None or theirs is ours:
        sys.modules[_LIBRARY] = sys.modules[_INTERFACE] = ours
        vars(ours)["flash_mla_interface"] = ours
        return
    # Their metadata stays, since their dense decode needs it and ours ignores it.
    decode = _by_mode(ours.flash_mla_with_kvcache, theirs.flash_mla_with_kvcache)
    for target in filter(None, (theirs, sys.modules.get(_INTERFACE))):
        override(target, "flash_mla_sparse_fwd", ours.flash_mla_sparse_fwd)
        override(target, "flash_mla_with_kvcache", decode)
