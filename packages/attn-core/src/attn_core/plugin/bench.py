"""What a plugin's benchmark is made of, and how it runs: every contender is checked, and those that are right timed."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from attn_core._dispatch.errors import is_out_of_memory
from attn_core.plugin._timing import median_seconds

__all__ = ["Entry", "Race", "Row", "Suite", "duration", "median_seconds", "relative_error", "run_race"]

_WRONG = "wrong result"


@dataclass(frozen=True, kw_only=True)
class Race:
    """One workload, computed by several contenders."""

    label: str
    contenders: Mapping[str, Callable[[], Any]]
    """Ours first, then the peers."""
    error: Callable[[str, Any], float]
    """Given a contender's name and result, the relative L2 error against the fp32 reference."""
    error_limit: float = 2e-2
    """A contender with a larger error is not timed."""
    flops: float = 0
    host_time: bool = False
    """Time how long a call keeps the host busy, not the device."""
    replays: bool = True
    """A short call may be replayed from a CUDA graph. A backward whose forward ran outside the graph cannot."""
    flushes: bool = False
    """A turn is one call, after L2 has been flushed."""
    memory_unit: int = 0
    """If set, each contender's peak extra GPU memory is reported, in multiples of so many bytes."""
    most_rounds: int | None = None
    """For slow workloads: a cap on the turns that each contender takes."""


@dataclass(frozen=True, kw_only=True)
class Suite:
    """What a benchmark's target returns, given the torch.device to run on."""

    races: Sequence[Callable[[], Race]] = ()
    """Built one at a time, so that only one workload is in memory."""
    notes: Sequence[str] = ()
    """Such as which peers are missing, or why there is nothing to run."""

    @staticmethod
    def of(race: Callable[..., Race], shapes: Iterable[tuple[Any, ...]], device: torch.device, *notes: str) -> "Suite":
        """A race for each shape, built by `race(*shape, device)`."""
        return Suite(races=[partial(race, *shape, device) for shape in shapes], notes=notes)


@dataclass
class Entry:
    name: str
    error: float | None = None
    failure: str | None = None
    seconds: float | None = None
    tflops: float | None = None
    speedup: float | None = None
    """For a peer, its time over ours."""
    memory: float | None = None
    """The peak of what a call allocates, its results included, in the race's unit."""

    @property
    def is_wrong(self) -> bool:
        """Whether it ran to its end, and its error was too large."""
        return (self.failure or "").startswith(_WRONG)

    @property
    def is_out_of_memory(self) -> bool:
        return is_out_of_memory(self.failure or "")


@dataclass
class Row:
    label: str
    entries: list[Entry]
    """Ours first."""


def _with_memory(race: Race, name: str, device: torch.device) -> tuple[object, float | None]:
    if not race.memory_unit or device.type != "cuda":
        return race.contenders[name](), None
    # Libraries allocate their lasting workspaces in a first call. Its results are kept: autograd's thread may hold
    # them too, and by letting go during the second call it would hide as much of the peak.
    _first = race.contenders[name]()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    return race.contenders[name](), (torch.cuda.max_memory_allocated(device) - before) / race.memory_unit


def _checked(race: Race, name: str, device: torch.device) -> Entry:
    try:
        result, memory = _with_memory(race, name, device)
        error = race.error(name, result)
    except Exception as exception:
        return Entry(name, failure=f"{type(exception).__name__}: {exception}")
    if not error <= race.error_limit:
        return Entry(name, failure=f"{_WRONG}: relative error {error:.3g}, above {race.error_limit}")
    return Entry(name, error=error, memory=memory)


def run_race(race: Race, device: torch.device, rounds: int) -> Row:
    entries = [_checked(race, name, device) for name in race.contenders]
    right = {entry.name: race.contenders[entry.name] for entry in entries if not entry.failure}
    seconds = median_seconds(
        right,
        device,
        min(rounds, race.most_rounds or rounds),
        host_time=race.host_time,
        replays=race.replays,
        flushes=race.flushes,
    )
    ours = seconds.get(entries[0].name)
    for entry in entries:
        if entry.name in seconds:
            entry.seconds = seconds[entry.name]
            entry.tflops = race.flops / entry.seconds / 1e12 if race.flops else None
            entry.speedup = entry.seconds / ours if ours and entry is not entries[0] else None
    return Row(race.label, entries)


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def relative_error(got: torch.Tensor, exact: torch.Tensor) -> float:
    """In the L2 norm."""
    return float((got.float() - exact.float()).norm() / exact.float().norm())
