"""Runs a race: checks every contender, then times those that are right."""

import statistics
from dataclasses import dataclass, field

import torch

from attn_core._bench.race import Race
from attn_core._bench.timing import median_seconds

WRONG = "wrong result"
"""How the failure of a contender begins that ran to its end."""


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


@dataclass
class Row:
    label: str
    entries: list[Entry]
    """Ours first."""


@dataclass
class SuiteResult:
    name: str
    help: str
    notes: list[str]
    rows: list[Row] = field(default_factory=list)

    def geometric_means(self) -> dict[str, float]:
        speedups: dict[str, list[float]] = {}
        for entry in (entry for row in self.rows for entry in row.entries):
            if entry.speedup:
                speedups.setdefault(entry.name, []).append(entry.speedup)
        return {name: statistics.geometric_mean(values) for name, values in speedups.items()}


def _with_memory(race: Race, name: str, device: torch.device) -> tuple[object, float | None]:
    if not race.memory_unit or device.type != "cuda":
        return race.contenders[name](), None
    race.contenders[name]()  # libraries allocate their lasting workspaces in a first call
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
        return Entry(name, failure=f"{WRONG}: relative error {error:.3g}, above {race.error_limit}")
    return Entry(name, error=error, memory=memory)


def run_race(race: Race, device: torch.device, rounds: int) -> Row:
    entries = [_checked(race, name, device) for name in race.contenders]
    right = {entry.name: race.contenders[entry.name] for entry in entries if not entry.failure}
    seconds = median_seconds(
        right, device, min(rounds, race.most_rounds or rounds), host_time=race.host_time, replays=race.replays
    )
    ours = seconds.get(entries[0].name)
    for entry in entries:
        if entry.name in seconds:
            entry.seconds = seconds[entry.name]
            entry.tflops = race.flops / entry.seconds / 1e12 if race.flops else None
            entry.speedup = entry.seconds / ours if ours and entry is not entries[0] else None
    return Row(race.label, entries)
