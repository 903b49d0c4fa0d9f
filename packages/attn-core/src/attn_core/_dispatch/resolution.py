"""Which backend serves a described call, and why the others do not."""

import importlib.util
import pkgutil
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

from attn_core._dispatch import discovery, errors, images, libraries, settings, verdicts
from attn_core._dispatch.declarations import REFERENCE, Call, Implementation
from attn_core._dispatch.devices import Device


@dataclass(frozen=True)
class Candidate:
    name: str
    reasons: tuple[str, ...]
    """Why it cannot serve the call; empty if it can."""
    fixable: bool = False
    """It is made for the call, and only the installation stands in the way."""

    @property
    def supported(self) -> bool:
        return not self.reasons


@dataclass(frozen=True)
class Explanation:
    call: Call
    pinned: str | None
    candidates: tuple[Candidate, ...]
    """The most preferred first."""

    @property
    def selected(self) -> str | None:
        return next(
            (each.name for each in self.candidates if each.supported and self.pinned in (None, each.name)), None
        )

    def details(self) -> str:
        width = max(len(each.name) for each in self.candidates)
        lines = [f"  call: {self.call}"]
        for each in self.candidates:
            passed_over = "accepts it, but is not the pinned one" if self.pinned else "accepts it, but ranks lower"
            verdicts = each.reasons or ["selected" if each.name == self.selected else passed_over]
            lines += [f"  {each.name if i == 0 else '':{width}}  {verdict}" for i, verdict in enumerate(verdicts)]
        return "\n".join(lines)

    def __str__(self) -> str:
        if self.selected:
            return f"{self.call.op}: {self.selected}{' (pinned)' if self.pinned else ''}\n{self.details()}"
        return f"{self.call.op}: the pinned backend {self.pinned} does not accept this call\n{self.details()}"


def load(implementation: Implementation, device: Device) -> Callable[..., Any]:
    if implementation.images:
        images.load(implementation.images, device)
    forward: Callable[..., Any] = pkgutil.resolve_name(implementation.forward)
    if not callable(forward):
        raise TypeError(f"{implementation.forward} is not callable")
    return forward


def load_problem(implementation: Implementation, device: Device) -> str | None:
    try:
        load(implementation, device)
    except Exception as error:
        if library := implementation.library:
            return f"{library.name} fails to import ({type(error).__name__}: {error}); reinstall or remove it"
        return f"fails to load ({type(error).__name__}: {error}); reinstall its package"
    return None


def forbidden(implementation: Implementation, features: Collection[str] = ()) -> bool:
    compiles = implementation.compiles or any(each in features for each in implementation.compiled_features)
    return compiles and settings.switch("ATTN_AOT_ONLY")


def is_left_out(implementation: Implementation) -> bool:
    """Whether its package was built without it, on purpose."""
    try:
        built = images.images_of(implementation.images) if implementation.images else []
    except images.ImageError:
        return False
    return any(implementation.build_switch in image.switched_off for image in built)


def _image_problems(implementation: Implementation, device: Device) -> list[str]:
    if not (package := implementation.images):
        return []
    if is_left_out(implementation):
        return [f"{package} was built with {implementation.build_switch}=0; reinstall it without that"]
    image = images.find(package, device)
    # Through PTX an image also runs on later GPUs, but it has only the kernels of its own.
    is_older = device.capability is not None and image.capability[0] < device.capability[0]
    if is_older and implementation.supports.device_refusals(replace(device, capability=image.capability)):
        return [images.lacking(package, device)]
    return []


def installation_problems(implementation: Implementation, device: Device, *, pinned: bool) -> list[str]:
    """What keeps an implementation from running on a device that it supports, each with its remedy."""
    if device.described:
        return []
    problems = [
        f"needs {module}, which is not installed; install it"
        for module in implementation.requires
        if importlib.util.find_spec(module) is None
    ]
    try:
        problems += _image_problems(implementation, device)
    except images.ImageError as error:
        return [*problems, str(error)]
    if implementation.needs_verification and not pinned:
        passed = verdicts.outcome(implementation, device)
        if not passed:
            history = "has not been tested on this GPU" if passed is None else "failed its test on this GPU"
            problems.append(f"{history}; run `attn verify {implementation.name}`, or pin it")
    return problems


def assess(implementation: Implementation, call: Call, versions: libraries.Versions, *, pinned: bool) -> Candidate:
    library, supports = implementation.library, implementation.supports
    reasons, unsuited = supports.refusals(call), library.refusal(versions) if library else None
    if implementation.rules and not unsuited and not supports.device_refusals(call.device):
        reasons += implementation.rules(call, versions)
    if forbidden(implementation, call.features):
        reasons.append("compiles at run time, which ATTN_AOT_ONLY=1 forbids")
    if library and unsuited:
        return Candidate(implementation.name, (unsuited, *reasons), fixable=library.name in versions and not reasons)
    if reasons:
        return Candidate(implementation.name, tuple(reasons))

    reasons = installation_problems(implementation, call.device, pinned=pinned)
    return Candidate(implementation.name, tuple(reasons), fixable=bool(reasons))


def _ranked(call: Call, versions: libraries.Versions) -> list[Implementation]:
    """A plugin's ranking only sorts, so no preference can leave a call unserved."""
    ranked = discovery.registry().ranked(call.op)
    ranking = next((plugin.ranking for plugin in discovery.registry().plugins if plugin.ranking), None)
    places = {name: place for place, name in enumerate(ranking(call, ranked, versions))} if ranking else {}
    return sorted(ranked, key=lambda each: places.get(each.name, len(places)))


def _tried(implementation: Implementation, call: Call) -> Candidate:
    """What only an import can tell about a backend that accepts the call."""
    if problem := load_problem(implementation, call.device):
        return Candidate(implementation.name, (problem,), fixable=True)
    if implementation.confirm and not call.device.described:
        return Candidate(implementation.name, tuple(pkgutil.resolve_name(implementation.confirm)(call)))
    return Candidate(implementation.name, ())


def explain_call(
    call: Call,
    pinned: str | None,
    pin_source: str = "backend",
    *,
    assumed: libraries.Versions | None = None,
    thorough: bool = False,
) -> Explanation:
    """Assess every implementation, and import the chosen one, so that a broken one is passed over.

    `thorough` also imports the libraries of those that rank lower. With a described device and `assumed` versions,
    nothing is imported, and the answer does not depend on this machine.
    """
    versions = discovery.registry().versions if assumed is None else assumed
    if pinned is None and call.details and call.details.dropout:
        # Each backend draws its own numbers, and checkpointing repeats a call with gradients that had none.
        learns_bias = bool({"sink", "alibi"} & set(call.features))
        call = replace(call, needs_grad=True, details=call.details._replace(learns_bias=learns_bias))
    candidates, is_open = {}, True
    for each in _ranked(call, versions):
        candidate = assess(each, call, versions, pinned=each.name == pinned)
        is_next = is_open and pinned in (None, each.name)
        is_probed = thorough and each.library and assumed is None and pinned in (None, each.name)
        is_asked = is_probed or (is_next and not call.device.described)
        candidates[each.name] = _tried(each, call) if candidate.supported and is_asked else candidate
        is_open = is_open and not (is_next and candidates[each.name].supported)
    if pinned is not None:
        other_op = discovery.registry().named(pinned, pin_source)[0].op
        candidates.setdefault(pinned, Candidate(pinned, (f"implements {other_op}, not {call.op}",)))
    return Explanation(call, pinned, tuple(candidates.values()))


def choose(explanation: Explanation) -> Implementation:
    """Act on an explanation: raise if nothing serves, and warn once if something faster could."""
    call, selected = explanation.call, explanation.selected
    if selected is None:
        raise errors.UnsupportedError(
            f"{explanation}\nChange the call, or remove the pin to let a backend that accepts it serve."
        )
    if explanation.pinned is None:
        passed_over = explanation.candidates[: [each.name for each in explanation.candidates].index(selected)]
        reasons = "".join(f"\n  {each.name}: {reason}" for each in passed_over for reason in each.reasons)
        if selected == REFERENCE and call.device.type not in ("cpu", "meta"):
            reasons = reasons or " No other backend is installed."
            errors.warn_once(f"{call.op} runs on the reference, which is slow on {call.device.arch}.{reasons}")
        elif any(each.fixable for each in passed_over):
            errors.warn_once(
                f"{call.op} runs on {selected}, although a preferred backend is made for this call.{reasons}"
            )
    return next(each for each in discovery.registry().ranked(call.op) if each.name == selected)
