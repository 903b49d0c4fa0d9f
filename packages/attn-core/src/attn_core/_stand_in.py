"""Makes a `compat` package importable under the name of the library that it replaces."""

import importlib
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from attn_core._errors import warn_once

_originals: dict[tuple[str, str], Any] = {}


def override(module: ModuleType, name: str, ours: object) -> None:
    _originals.setdefault((module.__name__, name), getattr(module, name, None))
    setattr(module, name, ours)


def original(module: str, name: str) -> Any:
    """A library's own function, whatever stands in its place. ImportError if there is none."""
    found = importlib.import_module(module)
    function = _originals.get((module, name), getattr(found, name, None))
    if found.__name__ != module or function is None:
        raise ImportError(f"{module} has no {name} of its own")
    return function


def real_module(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except Exception as error:
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == name
        if not is_absent:
            warn_once(f"{name} fails to import ({type(error).__name__}: {error}), so only our part of it is available.")
        return None


def install(library: str, package: str, submodules: Sequence[str]) -> None:
    """Where the library has a module, the names in our module's `__all__` replace its own; the rest keep working.

    `submodules` are relative to both, parents first.
    """
    has_library = (real := real_module(library)) is not None and real is not sys.modules[package]
    # The top level comes last: importing a submodule would hide a function of the same name there.
    for suffix in [*(f".{name}" for name in submodules), ""]:
        ours = importlib.import_module(package + suffix)
        if theirs := real_module(library + suffix) if has_library else None:
            for name in set(ours.__all__) - {"install"}:
                override(theirs, name, getattr(ours, name))
            continue
        sys.modules[library + suffix] = ours
        if has_library:
            parent, _, child = (library + suffix).rpartition(".")
            setattr(sys.modules[parent], child, ours)
