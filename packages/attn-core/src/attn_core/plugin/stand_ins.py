"""Puts our functions in another library's place, as that library is imported. This module does not import torch."""

import contextlib
import functools
import importlib
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from attn_core._dispatch.errors import UnimplementedError, one_of, warn_once
from attn_core._dispatch.libraries import STAND_IN_INSTALLER

__all__ = ["Module", "StandIn", "UnimplementedError", "beside", "or_theirs", "original"]

F = TypeVar("F", bound=Callable[..., Any])

GROUP, ENGINES_GROUP, SWITCH = "attn_kernels.stand_ins", "attn_kernels.engines", "ATTN_REPLACE"

_installed: list["StandIn"] = []
_behind: dict[int, Any] = {}
"""By the id of each object that we have put in a library: its own, or None."""


@dataclass(frozen=True)
class Module:
    """What one of the library's modules gets. If the library lacks the module, it is made."""

    name: str
    source: str | None = None
    """Our module. It supplies the names of its `__all__`, other than `install`."""
    replaces: Collection[str] | None = None
    """Those of the names that also replace the library's own; by default all."""
    lacks: Collection[str] = ()
    """Names that callers import, and that we do not implement. Without the library, using one raises."""
    copy: str | None = None
    """Where another project bundles this module. It is treated alike."""
    hides_copy: bool = False
    """That project would take a made module for its own copy, so such a module gives the copy's names first."""


@dataclass(frozen=True, kw_only=True)
class StandIn:
    """What an entry point in the group `attn_kernels.stand_ins` refers to. Reading it imports none of our functions."""

    name: str
    """Of the entry point, and so in ATTN_REPLACE."""
    modules: Sequence[Module]
    distribution: tuple[str, str] | None = None
    """The name and version that `importlib.metadata` gives if the library is absent."""

    def install(self) -> None:
        """Makes importing the library give our functions, in this process and in those that it starts.

        Call it before importing the model or engine. If the library is installed, its other functions keep working.
        """
        if self.name not in switched_on():
            os.environ[SWITCH] = ",".join([*switched_on(), self.name])
        if self in _installed:
            return
        if not _installed:
            sys.meta_path.insert(0, _Finder())
        _installed.append(self)
        for module in self.modules:
            for name in {module.name, module.copy or module.name} & sys.modules.keys():
                _fill(sys.modules[name], self, module)


def beside(combine: Callable[[Any, Any], Any]) -> Callable[[F], F]:
    """Where the library has a function of the decorated one's name, `combine(ours, theirs)` takes its place."""

    def decorate(function: F) -> F:
        function.combine = combine  # type: ignore[attr-defined]
        return function

    return decorate


def or_theirs(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    """For `beside`: the library keeps the calls that we do not implement."""

    @functools.wraps(ours)
    def either(*args: Any, **kwargs: Any) -> Any:
        try:
            return ours(*args, **kwargs)
        except UnimplementedError:
            return theirs(*args, **kwargs)

    return either


def original(module: str, name: str) -> Any:
    """A library's own function, whatever stands in its place. ImportError if there is none."""
    function = _own(importlib.import_module(module), name)
    if function is None:
        raise ImportError(f"{module} has no {name} of its own")
    return function


def _own(module: ModuleType, name: str) -> Any:
    found = vars(module).get(name) if _is_made(module) else getattr(module, name, None)
    return None if isinstance(found, ModuleType) else _behind.get(id(found), found)


def _is_made(module: ModuleType) -> bool:
    """Whether it has no working code of its own, which also holds of a namespace package."""
    return not vars(module).get("__file__") or "__stands_in__" in vars(module)


class _Lacking:
    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, *_: object, **__: object) -> None:
        raise UnimplementedError(f"attn-kernels' stand-in does not implement {self._name}; install the library for it")

    def __getattr__(self, name: str) -> "_Lacking":
        if name.startswith("_"):
            raise AttributeError(name)
        return _Lacking(f"{self._name}.{name}")


def _on_demand(target: ModuleType, module: Module, name: str) -> Any:
    """The `__getattr__` of a made module."""
    for place in (module.copy, module.source) if module.hides_copy and not name.startswith("__") else ():
        with contextlib.suppress(ImportError, AttributeError):
            return vars(target).setdefault(name, getattr(importlib.import_module(str(place)), name))
    raise AttributeError(f"attn-kernels' stand-in for {module.name} has no {name!r}; install the library for it")


def _fill(target: ModuleType, stand_in: StandIn, module: Module) -> None:
    is_made = _is_made(target)
    if is_made:
        vars(target)["__getattr__"] = functools.partial(_on_demand, target, module)
        if stand_in.distribution and module.source and "." not in module.name:
            vars(target).setdefault("__version__", stand_in.distribution[1])
        for name in module.lacks:
            _behind[id(vars(target).setdefault(name, _Lacking(f"{module.name}.{name}")))] = None
    if module.source is None or (module.hides_copy if is_made else module.replaces == ()):
        return
    source = importlib.import_module(module.source)
    names = module.replaces if module.replaces is not None and not is_made else set(source.__all__) - {"install"}
    for name in names:
        # Importing a submodule later would hide a function of the same name.
        if any(each.name == f"{target.__name__}.{name}" for each in stand_in.modules):
            importlib.import_module(f"{target.__name__}.{name}")
        ours, theirs = getattr(source, name), _own(target, name)
        if theirs is not None and hasattr(ours, "combine"):
            ours = ours.combine(ours, theirs)
        if theirs is not None or id(ours) not in _behind:
            _behind[id(ours)] = theirs
        setattr(target, name, ours)


class _Loader:
    """Runs the library's own module, if there is one, and then fills it."""

    def __init__(self, theirs: Any) -> None:
        self._theirs = theirs

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_theirs"), name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._theirs.create_module(spec) if self._theirs else None

    def exec_module(self, target: ModuleType) -> None:
        declared = _declared(target.__name__)
        try:
            if self._theirs:
                self._theirs.exec_module(target)
        except Exception as error:
            if all(module.name != target.__name__ for _, module in declared):
                raise
            library = target.__name__.partition(".")[0]
            warn_once(f"{library} fails to import ({type(error).__name__}: {error}), so only our part of it works.")
            vars(target)["__stands_in__"] = True
        for stand_in, module in declared:
            _fill(target, stand_in, module)


def _declared(name: str) -> list[tuple[StandIn, Module]]:
    return [(each, module) for each in _installed for module in each.modules if name in (module.name, module.copy)]


class _Distribution(metadata.Distribution):
    def __init__(self, name: str, version: str, package: str) -> None:
        self._files = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
            "top_level.txt": package,
            "INSTALLER": STAND_IN_INSTALLER,
        }

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parent / path


class _Finder(metadata.DistributionFinder):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not (declared := _declared(name)):
            return None
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec is None and any(module.name == name for _, module in declared):
            spec = ModuleSpec(name, None, origin=STAND_IN_INSTALLER, is_package=True)
        if spec is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec

    def find_distributions(self, context: Any = None) -> Iterator[metadata.Distribution]:
        # A tool that names its folders, as pip does, asks what is on the disk.
        if context is not None and context.path is not sys.path:
            return
        wanted = _word(context.name) if context is not None and context.name else None
        for each in _installed:
            if each.distribution and wanted in (None, _word(each.distribution[0])):
                on_disk = metadata.distributions(name=each.distribution[0], path=list(sys.path))
                if next(iter(on_disk), None) is None:
                    yield _Distribution(*each.distribution, each.modules[0].name)


def _word(name: str) -> str:
    return re.sub(r"[-.]", "_", name.lower())


def switched_on() -> list[str]:
    return [_word(name) for name in re.findall(r"""[^\s,;"']+""", os.environ.get(SWITCH, ""))]


def switch_problems() -> list[str]:
    known = sorted(name for group in (GROUP, ENGINES_GROUP) for name in metadata.entry_points(group=group).names)
    return [
        f"{SWITCH} has {name!r}, so nothing is replaced for it; the installed plugins take {one_of(known)}"
        for name in switched_on()
        if name not in known
    ]


def follow_switch() -> None:
    """It runs as Python starts, where an exception would be printed and then ignored."""
    for problem in switch_problems():
        warn_once(problem)
    for entry in metadata.entry_points(group=GROUP):
        if entry.name in switched_on():
            pkgutil.resolve_name(entry.value).install()
