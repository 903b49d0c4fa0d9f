"""Discovery: the ops and implementations of core and of every installed plugin."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.metadata import EntryPoint, entry_points

from attn_core._dispatch import core_ops, errors
from attn_core._dispatch.declarations import API_VERSION, REFERENCE, Command, Implementation, Op, Plugin
from attn_core._dispatch.libraries import Library, Versions, versions_of

GROUP = "attn_kernels.plugins"


@dataclass(frozen=True)
class Installed:
    """An entry point, with either its plugin or the reason that it was skipped."""

    name: str
    distribution: str
    plugin: Plugin | None = None
    problem: str | None = None


@dataclass
class Registry:
    ops: dict[str, Op] = field(default_factory=dict)
    implementations: list[Implementation] = field(default_factory=list)
    installed: list[Installed] = field(default_factory=list)

    @property
    def plugins(self) -> list[Plugin]:
        return [entry.plugin for entry in self.installed if entry.plugin]

    @property
    def libraries(self) -> list[Library]:
        return list({each.library.name: each.library for each in self.implementations if each.library}.values())

    @property
    def packages_with_images(self) -> list[str]:
        return sorted({each.images for each in self.implementations if each.images})

    @functools.cached_property
    def versions(self) -> Versions:
        return versions_of(self.libraries)

    def op(self, name: str) -> Op:
        if name not in self.ops:
            raise ValueError(f"op is {name!r}; it takes {errors.one_of(self.ops)}")
        return self.ops[name]

    def ranked(self, op: str) -> list[Implementation]:
        """The op's implementations, the most preferred first."""
        found = (each for each in self.implementations if each.op == op)
        return sorted(found, key=lambda each: (each.name == REFERENCE, -each.priority, each.name))

    def named(self, backend: object, source: str = "backend") -> list[Implementation]:
        """One backend's implementations, one for each op that it serves."""
        found = [each for each in self.implementations if each.name == backend]
        if not found:
            known = sorted({each.name for each in self.implementations})
            skipped = "".join(f"\n  plugin {each.name} {each.problem}" for each in self.installed if each.problem)
            raise errors.UnsupportedError(
                f"{source} is {backend!r}; the installed backends are {errors.one_of(known)}{skipped}"
            )
        return found

    def add(self, plugin: Plugin) -> None:
        """Add all of the plugin or, if any of it is at fault, nothing."""
        members = [(plugin.ops, Op), (plugin.implementations, Implementation)]
        for values, kind in [*members, ([*plugin.demos, *plugin.benchmarks, *plugin.commands], Command)]:
            if strangers := [value for value in values if not isinstance(value, kind)]:
                raise TypeError(f"lists {strangers[0]!r} where it takes {kind.__name__} objects")
        if plugin.ranking is not None and not callable(plugin.ranking):
            raise TypeError(f"has {plugin.ranking!r} as its ranking, where it takes a function")
        added = [*(op.reference_implementation() for op in plugin.ops), *plugin.implementations]
        ops = self.ops | {op.name: op for op in plugin.ops}
        taken = {(each.op, each.name) for each in self.implementations}
        for each in added:
            if each.op not in ops:
                raise ValueError(f"{each.name} has the op {each.op!r}; it takes {errors.one_of(ops)}")
            ops[each.op].check_words(each.name, each.supports.dims, [*each.supports.features, *each.compiled_features])
            if (each.op, each.name) in taken:
                raise ValueError(f"declares {each.name} for {each.op}, which exists already")
            taken.add((each.op, each.name))
        self.ops = ops
        self.implementations += added


def _install(registry: Registry, entry: EntryPoint) -> Installed:
    distribution = f"{entry.dist.name} {entry.dist.version}" if entry.dist else "unknown distribution"
    skipped = functools.partial(Installed, entry.name, distribution, None)
    try:
        plugin = entry.load()
    except (Exception, SystemExit) as error:
        return skipped(f"fails to import: {type(error).__name__}: {error}")
    if not isinstance(plugin, Plugin):
        return skipped(
            f"points at an object of type {type(plugin).__name__}; its entry point must be an attn_core.plugin.Plugin"
        )
    if plugin.api_version != API_VERSION:
        return skipped(f"targets core API version {plugin.api_version!r}; this attn-core has {API_VERSION}")
    try:
        registry.add(plugin)
    except (TypeError, ValueError) as error:
        return skipped(f"is malformed: {error}")
    return Installed(entry.name, distribution, plugin)


def discover(entries: Iterable[EntryPoint]) -> Registry:
    registry = Registry()
    registry.add(core_ops.CORE)
    # A plugin may serve another's op, so one that names an unknown op is tried again for as long as that helps.
    results: dict[EntryPoint, Installed] = {}
    waiting = sorted(entries, key=lambda entry: (entry.name, entry.value))
    while waiting:
        results |= {entry: _install(registry, entry) for entry in waiting}
        skipped = [entry for entry in waiting if "has the op" in (results[entry].problem or "")]
        waiting = skipped if len(skipped) < len(waiting) else []
    registry.installed = list(results.values())
    for each in registry.installed:
        if each.problem:
            errors.warn_once(f"Skipped the plugin {each.name} ({each.distribution}), which {each.problem}")
    return registry


@functools.cache
def registry() -> Registry:
    return discover(entry_points(group=GROUP))
