"""What `approximate_attention` did in a model's last run, as a table and as a picture."""

import math
import os
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple


class Entry(NamedTuple):
    """One call of a layer's attention. Guidance makes several in a step."""

    step: int
    layer: int
    reason: str | None = None
    """Why it ran dense. If there is none, it ran sparse."""
    density: float = 1.0
    """The mean over the heads."""
    error: float = 0.0
    """The estimate for the worst head."""
    grid: tuple[int, ...] | None = None
    prefix: int = 0
    """This and `suffix` count the tokens that were exact."""
    suffix: int = 0


def _grouped(entries: Sequence[Entry], key: Callable[[Entry], object]) -> dict[object, list[Entry]]:
    groups = defaultdict(list)
    for entry in sorted(entries, key=lambda each: (each.step, each.layer)):
        groups[key(entry)].append(entry)
    return groups


def _density(entries: Sequence[Entry]) -> float:
    return statistics.fmean(each.density for each in entries)


def _worst_error(entries: Sequence[Entry]) -> float:
    return max(each.error for each in entries)


class Report(NamedTuple):
    """`print` gives a table of the steps and one of the layers. Layers that a cache skipped have no sparse entries."""

    entries: list[Entry]

    def _table(self, name: str) -> list[str]:
        lines = [f"{name:>5}  sparse calls  density  worst error  dense because of"]
        for number, own in _grouped(self.entries, lambda each: getattr(each, name)).items():
            sparse = f"{sum(each.reason is None for each in own)} of {len(own)}"
            density, error = _density(own), _worst_error(own)
            reasons = "; ".join(dict.fromkeys(each.reason for each in own if each.reason))
            lines.append(f"{number:5}  {sparse:>12}  {density:7.1%}  {error:11.1%}  {reasons}".rstrip())
        return lines

    def __str__(self) -> str:
        return "\n".join([*self._table("step"), "", *self._table("layer")]) if self.entries else "Nothing has run."

    def save(self, path: str | os.PathLike[str]) -> None:
        """Draws the density and the worst error of each layer and step. The path's suffix gives the format."""
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator, PercentFormatter

        steps = 1 + max((each.step for each in self.entries), default=0)
        layers = 1 + max((each.layer for each in self.entries), default=0)
        cells = _grouped([each for each in self.entries if each.reason is None], lambda each: (each.layer, each.step))
        figure = Figure(figsize=(11, 4.5), layout="constrained")
        figure.suptitle("Grey cells did not run sparse")
        panels = [("density", _density), ("estimated error of the worst head", _worst_error)]
        for number, (title, summary) in enumerate(panels, start=1):
            rows = [
                [summary(cells[y, x]) if (y, x) in cells else math.nan for x in range(steps)] for y in range(layers)
            ]
            axes = figure.add_subplot(1, 2, number, title=title, xlabel="step", ylabel="layer", facecolor="lightgrey")
            figure.colorbar(axes.imshow(rows, aspect="auto", vmin=0), format=PercentFormatter(1))
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_locator(MaxNLocator(integer=True))
        figure.savefig(os.path.expanduser(path), dpi=100)
