"""Plugins for serving engines, which an engine loads through its own entry points. This does not import torch."""

import inspect
import logging
import pkgutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from attn_core._dispatch.errors import one_of
from attn_core._dispatch.libraries import Library
from attn_core.plugin import stand_ins

__all__ = ["Engine"]


@dataclass(frozen=True, kw_only=True, eq=False)
class Engine:
    """What an entry point of the group `attn_kernels.engines` names. One of the engine's own group names its `load`."""

    name: str
    """Of the engine's distribution and of the entry point, and so in ATTN_REPLACE."""
    tried: Collection[str]
    """The versions that it was tested with. Any other is used if it has the hooks."""
    hooks: Mapping[str, str]
    """By "module:attribute": its parameters or fields, in order. After "..." come only some that it must have."""
    register: str
    """As "module:function": puts our code in place."""
    replaces: str
    """For the log. The engines set up logging after loading their plugins, so this is logged when a model is built."""

    @property
    def log(self) -> logging.Logger:
        """A child of the engine's, so that it is shown like the engine's own messages."""
        return logging.getLogger(f"{self.name}.attn_kernels")

    def version(self) -> str | None:
        found = Library(name=self.name).installed()
        return None if found is None else found.public

    def refusal(self) -> str | None:
        """Why the installed engine cannot be served. With a version that was not tried, this imports parts of it."""
        version = self.version()
        if version in self.tried:
            return None
        problem = next(filter(None, (_mismatch(*hook) for hook in self.hooks.items())), None)
        return problem and f"in {self.name} {version}, {problem}; install {self.name} {one_of(self.tried)}"

    def load(self) -> None:
        """Does nothing unless the switch names the engine, and the engine is installed."""
        if self.name not in stand_ins.switched_on() or self.version() is None:
            return
        if refusal := self.refusal():
            self.log.warning("attn-kernels replaces nothing: %s.", refusal)
            return
        pkgutil.resolve_name(self.register)()


def _mismatch(target: str, wanted: str) -> str | None:
    try:
        found = list(inspect.signature(pkgutil.resolve_name(target)).parameters)
    except Exception as error:  # importing an engine can fail in any way
        return f"{target} cannot be loaded ({type(error).__name__}: {error})"
    names = wanted.removeprefix("...").split()
    if set(names) <= set(found) if wanted.startswith("...") else names == found:
        return None
    return f"{target} takes ({', '.join(found)}), where we need ({', '.join(wanted.split())})"
