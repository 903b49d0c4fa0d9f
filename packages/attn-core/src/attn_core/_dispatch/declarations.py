"""Calls, and the data with which a plugin says which of them it serves."""

import enum
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from attn_core._dispatch.details import Details
from attn_core._dispatch.devices import Device, arch_name
from attn_core._dispatch.errors import one_of, short_name
from attn_core._dispatch.libraries import Library, Versions

API_VERSION, REFERENCE = 2, "reference"


@dataclass(frozen=True)
class Call:
    """All that the choice of a backend may depend on. Exact lengths, counts and masks are not part of it."""

    op: str
    device: Device
    dtype: torch.dtype
    dims: tuple[tuple[str, int], ...]
    features: tuple[str, ...] = ()
    needs_grad: bool = False
    details: Details | None = None
    """Only `attention` has them."""

    def __str__(self) -> str:
        parts = [short_name(self.dtype), *(f"{name}={size}" for name, size in self.dims), *self.features]
        return ", ".join([*parts, *["with gradients"] * self.needs_grad, f"on {self.device.arch}"])


@dataclass(frozen=True, kw_only=True)
class Support:
    """The calls that an implementation accepts. None, or a dim left out, means any."""

    devices: Collection[str] | None = None
    """Device types, such as "cuda" and "cpu"."""
    archs: Collection[str] | None = None
    """Exact architectures, such as "sm90"."""
    min_capability: tuple[int, int] | None = None
    dtypes: Collection[torch.dtype] | None = None
    dims: Mapping[str, Collection[int]] = field(default_factory=dict)
    """The accepted sizes of the op's dims, such as {"head_dim": (64, 128)}."""
    features: Collection[str] = ()
    """The op's optional features that are implemented. A call that uses another is declined."""
    backward: bool = False

    def __post_init__(self) -> None:
        lists = {"devices": self.devices, "archs": self.archs, "dtypes": self.dtypes, "features": self.features}
        for name, values in {**lists, **self.dims}.items():
            if values is not None and (isinstance(values, str) or not isinstance(values, Collection)):
                raise TypeError(f"Support's {name} is {values!r}; it takes a collection, such as ({values!r},)")
        if odd := [arch for arch in self.archs or () if not re.fullmatch(r"sm\d+|[a-z]+", arch)]:
            raise ValueError(f"Support's archs has {odd[0]!r}; it takes names such as 'sm90'")

    def device_refusals(self, device: Device) -> list[str]:
        if self.archs is not None and device.arch not in self.archs:
            return [f"device is {device.arch}; needs {one_of(sorted(self.archs))}"]
        if self.min_capability and (device.capability or (0, 0)) < self.min_capability:
            return [f"device is {device.arch}; needs {arch_name(self.min_capability)} or later"]
        if self.devices is not None and device.type not in self.devices:
            return [f"device is {device.arch}; needs {one_of(sorted(self.devices))}"]
        return []

    def refusals(self, call: Call) -> list[str]:
        """Every reason not to serve the call, each with the value it got and the values it takes."""
        reasons = self.device_refusals(call.device)
        if self.dtypes is not None and call.dtype not in self.dtypes:
            reasons.append(f"dtype is {short_name(call.dtype)}; takes {one_of(sorted(self.dtypes, key=str))}")
        for name, size in call.dims:
            if name in self.dims and size not in self.dims[name]:
                reasons.append(f"{name} is {size}; takes {one_of(sorted(self.dims[name]))}")
        reasons += [f"does not implement {name}" for name in call.features if name not in self.features]
        if call.needs_grad and not self.backward:
            reasons.append("gradients are needed; has no backward")
        return reasons


class Evidence(enum.Enum):
    """How an implementation has been tested for one architecture."""

    HARDWARE = "run on it"
    SAME_SOURCE = "same source run on Hopper"
    EMULATED = "emulated"
    COMPILED = "compiled only"
    NOT_RUN = "not run"
    """For a call into another library, whose own makers test its kernels."""


def _check_target(owner: str, target: object) -> None:
    if not isinstance(target, str) or not re.fullmatch(r"[\w.]+:[\w.]+", target):
        raise ValueError(f"{owner} is {target!r}; it takes a string such as 'package.module:function'")


@dataclass(frozen=True, kw_only=True, eq=False)
class Implementation:
    """One backend of one op. Reading this imports no kernel."""

    name: str
    op: str
    forward: str
    """As "module:function". It is imported when first chosen, and takes the op's record of arguments."""
    supports: Support
    priority: int = 0
    """Of those that accept a call, the highest serves. The reference always comes last."""
    requires: Collection[str] = ()
    """Top-level modules that must be installed."""
    compiles: bool = False
    """Compiles at run time, which ATTN_AOT_ONLY=1 forbids."""
    compiled_features: Collection[str] = ()
    """It compiles only for calls with one of these."""
    images: str | None = None
    """The package whose ahead-of-time images it runs."""
    build_switch: str | None = None
    """The environment variable with which its kernels can be left out of those images."""
    evidence: Mapping[str, Evidence] = field(default_factory=dict)
    """By architecture. If none of it is from a real GPU, `attn verify` must pass before it is chosen."""
    library: Library | None = None
    """The other project's package that it calls."""
    rules: Callable[[Call, Versions], Iterable[str]] | None = None
    """Gives the refusals that `supports` cannot state. It is pure, and asked only if the device and library suit."""
    confirm: str | None = None
    """As "module:function", which gives the installed library's own reasons to refuse a call on a real device."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[\w.-]+", self.name):
            raise ValueError(f"Implementation's name is {self.name!r}; it takes letters, digits, '.', '_' and '-'")
        _check_target(f"forward of {self.name}", self.forward)
        if self.confirm is not None:
            _check_target(f"confirm of {self.name}", self.confirm)
        for name, is_right, wanted in (
            ("library", isinstance(self.library, Library | None), "a Library or None"),
            ("rules", self.rules is None or callable(self.rules), "a function or None"),
            ("supports", isinstance(self.supports, Support), "a Support"),
            ("priority", isinstance(self.priority, int), "an int"),
            ("requires", not isinstance(self.requires, str), "a collection of module names"),
        ):
            if not is_right:
                raise TypeError(f"{name} of {self.name} is {getattr(self, name)!r}; it takes {wanted}")

    @property
    def needs_verification(self) -> bool:
        return bool(self.evidence) and set(self.evidence.values()) <= {Evidence.EMULATED, Evidence.COMPILED}


@dataclass(frozen=True, kw_only=True)
class Op:
    """What dispatch knows of an op. Reading this imports neither its public function nor its reference."""

    name: str
    reference: str
    """The implementation in plain PyTorch, as "module:function"."""
    dims: Mapping[str, int] = field(default_factory=dict)
    """The sizes that describe every call, each with a typical value."""
    occasional_dims: Collection[str] = ()
    """Sizes that describe only some calls."""
    features: tuple[str, ...] = ()
    cases: str | None = None
    """A mapping from names to conformance scenarios, as "module:attribute"."""
    differentiable: bool = True
    """Its implementations can have a backward of their own."""
    backward: str | None = None
    """Or else the op that gives its gradients, whichever backend has run the forward."""
    auxiliary: bool = False
    """A step around another op. `use_backend` and ATTN_BACKEND pin it only to a backend that implements it."""

    def __post_init__(self) -> None:
        _check_target(f"reference of {self.name}", self.reference)

    def reference_implementation(self) -> Implementation:
        supports = Support(features=self.features, backward=self.differentiable)
        return Implementation(name=REFERENCE, op=self.name, forward=self.reference, supports=supports)

    def check_words(self, owner: str, dims: Iterable[str], features: Iterable[str]) -> None:
        """A misspelt dim would limit nothing, and a misspelt feature would never be served."""
        all_dims = (*self.dims, *self.occasional_dims)
        for kind, words, known in (("dim", dims, all_dims), ("feature", features, self.features)):
            if unknown := [word for word in words if word not in known]:
                raise ValueError(f"{owner} has the {kind} {unknown[0]!r}; {self.name} takes {one_of(known)}")


@dataclass(frozen=True, kw_only=True)
class Command:
    """A demo, benchmark suite or subcommand of `attn`."""

    name: str
    target: str
    """As "module:function", imported when it is run."""
    help: str
    priority: int = 0
    """`attn demo` without a name runs the demo with the highest."""
    needs_gpu: bool = False
    """On a machine without one, `attn bench` says so and does not build the suite."""

    def __post_init__(self) -> None:
        _check_target(f"target of {self.name}", self.target)


@dataclass(frozen=True, kw_only=True)
class Plugin:
    """What an entry point in the group `attn_kernels.plugins` refers to."""

    api_version: int
    """Write the number that the plugin was written for, not `API_VERSION` itself."""
    implementations: Sequence[Implementation] = ()
    ops: Sequence[Op] = ()
    demos: Sequence[Command] = ()
    benchmarks: Sequence[Command] = ()
    commands: Sequence[Command] = ()
    ranking: Callable[[Call, Sequence[Implementation], Versions], Sequence[str]] | None = None
    """Orders the backends' names for a call, in place of their priorities. Those that it leaves out come last."""
