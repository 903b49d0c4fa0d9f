"""What the plugins' Triton kernels share. Core itself never imports this."""

from collections.abc import Callable, Collection
from typing import Any, TypeAlias

import triton
import triton.language as tl

# Inside a kernel every run-time value is a tl.tensor. These say which kind.
Ptr: TypeAlias = tl.tensor
Int: TypeAlias = tl.tensor
Float: TypeAlias = tl.tensor


def kernel(unspecialised: Collection[str]) -> Callable[[Callable[..., None]], Any]:
    """`triton.jit`, where the arguments with these names do not select another compiled kernel when they change."""

    def decorate(function: Callable[..., None]) -> Any:
        names = function.__code__.co_varnames[: function.__code__.co_argcount]
        fixed = [name for name in names if name in unspecialised]
        return triton.jit(function, do_not_specialize=fixed, do_not_specialize_on_alignment=fixed)

    return decorate
