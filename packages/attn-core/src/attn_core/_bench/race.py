"""What a plugin's benchmark is made of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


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
