"""Other projects' packages that backends call, and which versions of them are installed or assumed."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from attn_core._dispatch.errors import one_of

Versions = Mapping[str, Version]
"""By a library's name. An absent one is left out."""

_UNREADABLE = Version("0")
STAND_IN_INSTALLER = "attn-kernels stand-in"


@dataclass(frozen=True, kw_only=True)
class Library:
    """Nobody has to install it, so its absence is no fault."""

    name: str
    """Of its distribution."""
    versions: str = ""
    """Those that the backend takes, such as ">=2.1,<3"."""
    also: Sequence[str] = ()
    """Other distributions of the same code."""
    bundled: Callable[[], str] | None = None
    """For a part of PyTorch, which is always there: gives its version."""

    def __post_init__(self) -> None:
        SpecifierSet(self.versions)

    def installed(self) -> Version | None:
        """Read from metadata. An import proves nothing, as distributions can share a folder."""
        for name in (self.name, *self.also):
            try:
                if self.bundled:
                    return Version(self.bundled())
                if (found := metadata.distribution(name)).read_text("INSTALLER") != STAND_IN_INSTALLER:
                    return Version(found.version or "")
            except metadata.PackageNotFoundError:
                continue
            except InvalidVersion:
                return _UNREADABLE
        return None

    def refusal(self, versions: Versions) -> str | None:
        if self.name not in versions:
            return f"{self.name} is absent (not installed)"
        if not SpecifierSet(self.versions).contains(versions[self.name], prereleases=True):
            return f"{self.name} version {versions[self.name]} is out of range; takes {self.versions}"
        return None


def versions_of(libraries: Sequence[Library], given: Iterable[str] | None = None) -> Versions:
    """Those that are installed. Or else PyTorch and exactly what is given, as "name==version" or lists of those."""
    if given is None:
        return {each.name: found for each in libraries if (found := each.installed()) is not None}
    names = {canonicalize_name(name): each.name for each in libraries for name in (each.name, *each.also)}
    versions: dict[str, Version] = {}
    for item in (item.strip() for text in given for item in text.split(",")):
        if item.lower() in ("", "none"):
            continue
        name, _, version = (part.strip() for part in item.partition("=="))
        try:
            parsed = Version(version)
        except InvalidVersion:
            raise ValueError(f"assume is {item!r}; it takes NAME==VERSION, such as flash-attn==2.8.3") from None
        if (known := names.get(canonicalize_name(name))) is None:
            accepted = one_of(sorted(set(names.values()))) if names else "none, as no installed backend calls a library"
            raise ValueError(f"assume is {item!r}; the names that it takes are {accepted}")
        if versions.setdefault(known, parsed) != parsed:
            raise ValueError(f"assume has {known} as {versions[known]} and as {parsed}; it takes one version of each")
    return {**versions_of([each for each in libraries if each.bundled]), **versions}
