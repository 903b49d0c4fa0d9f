"""How far the layers have come with a step, and what it takes to repeat or undo their calls."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from attn_sparse_mla_v4._layer.plan import Plan, sent


class Status(enum.Enum):
    WAITING = enum.auto()
    BEGUN = enum.auto()
    ENDED = enum.auto()


@dataclass
class Call:
    """One layer's part in the steps of a state."""

    rings: Sequence[torch.Tensor]
    """Its window and its compressors' tails. Each has a page for each sequence."""
    status: Status = Status.WAITING
    is_replayable: bool = False
    """It was captured or compiled, so a graph may serve a short step without the state hearing of it."""


class Origin(NamedTuple):
    """A sequence as it was before the step."""

    length: int
    floor: int
    missed_by: frozenset[int]
    """The layers that were left out of one of its steps, and so lack some of its tokens."""


class Progress:
    """A chunk of more than `drafts + 1` tokens overwrites rows that it also reads, so its rings are copied first."""

    def __init__(self, plan: Plan, calls: Sequence[Call], origins: Mapping[int, Origin], long: Sequence[int]) -> None:
        self.plan, self.origins, self._calls = plan, dict(origins), calls
        self.sequences = frozenset(origins)
        """The layers write to these. `origins` loses those that are freed meanwhile."""
        self.can_be_abandoned = True
        self._lacking = {layer: sequence for sequence, origin in origins.items() for layer in origin.missed_by}
        self._copies: list[list[torch.Tensor]] = [[] for _ in calls]
        if overwritten := [sequence for sequence in long if origins[sequence].length]:
            self._overwritten = sent(torch.tensor(overwritten, device="cpu"), plan.positions.device)
            self._copies = [[ring[self._overwritten] for ring in call.rings] for call in calls]
        for call in calls:
            call.status = Status.WAITING

    def begin(self, layer: int, *, is_replayable: bool) -> None:
        if layer in self._lacking:
            sequence = self._lacking[layer]
            raise ValueError(
                f"layer {layer} was left out of an earlier step of sequence {sequence}, and lacks its tokens; "
                f"call the state's abandon() and roll_back({sequence}, 0), and begin that sequence again"
            )
        call = self._calls[layer]
        call.status = Status.BEGUN
        if is_replayable:
            call.is_replayable = True
        self.restore(layer)

    def end(self, layer: int) -> None:
        self._calls[layer].status = Status.ENDED

    def restore(self, layer: int) -> None:
        for ring, copy in zip(self._calls[layer].rings, self._copies[layer], strict=False):
            ring[self._overwritten] = copy

    def left(self) -> list[int]:
        """The layers that could serve the step, and have not."""
        is_heard = any(call.is_replayable and call.status is not Status.WAITING for call in self._calls)
        is_replayed = self.plan.ring_slots is None and not is_heard
        return [
            layer
            for layer, call in enumerate(self._calls)
            if call.status is not Status.ENDED and not (call.is_replayable and is_replayed)
            if layer not in self._lacking
        ]

    def check_is_over(self) -> frozenset[int]:
        """Returns the layers that were left out. A sequence's first step may do without any but the last."""
        left = self.left()
        is_later = any(origin.length for origin in self.origins.values())
        is_cut_short = len(self._calls) - 1 in left or any(self._calls[x].status is Status.BEGUN for x in left)
        if left and (is_later or is_cut_short):
            raise ValueError(
                f"the step of the sequences {sorted(self.origins)} still waits for the layers {left}; "
                "call those, or the state's abandon()"
            )
        return frozenset((*left, *self._lacking))
