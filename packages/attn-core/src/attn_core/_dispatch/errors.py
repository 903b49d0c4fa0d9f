"""The exception and warning types, and the wording that their messages share."""

import re
import warnings
from collections.abc import Iterable

_warned: set[str] = set()


class UnsupportedError(ValueError):
    """The call is well formed, but the backend asked for is unknown or cannot serve it."""

    __module__ = "attn_core"


class UnimplementedError(ValueError):
    """A drop-in got a call that the library which it stands in for may take, but which it does not implement."""


class BackendWarning(UserWarning):
    """Something installed is broken, or a slower backend serves than could."""

    __module__ = "attn_core"


def warn_once(message: str) -> None:
    if message not in _warned:
        warnings.warn(message, BackendWarning, stacklevel=2)
        _warned.add(message)


def short_name(value: object) -> str:
    return str(value).removeprefix("torch.")


def one_of(values: Iterable[object]) -> str:
    """Join values as in "64, 128 or 256"."""
    *others, last = [short_name(value) for value in values] or ["nothing"]
    return f"{', '.join(others)} or {last}" if others else last


def is_out_of_memory(message: str) -> bool:
    """Whether an exception's name and text say so. That tells of the machine's load, and nothing of a backend."""
    return re.search(r"out of memory|MemoryError|ALLOC(ATION)?_FAILED|can.t allocate memory", message) is not None
