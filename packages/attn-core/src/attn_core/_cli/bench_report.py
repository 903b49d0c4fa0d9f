"""A benchmark's results as a table, as JSON and as a plot."""

import json
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from attn_core.plugin.bench import Entry, Row, duration

JSON_FORMAT = 1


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


def _cell(entry: Entry | None) -> str:
    if entry is None or entry.seconds is None:
        return "failed" if entry else ""
    rate = f", {entry.tflops:.{0 if entry.tflops >= 10 else 3}f} TFLOPS" if entry.tflops else ""
    return duration(entry.seconds) + rate + (f", memory {entry.memory:.2f}" if entry.memory else "")


def _names(suite: SuiteResult) -> list[str]:
    return list(dict.fromkeys(entry.name for row in suite.rows for entry in row.entries))


def table(suite: SuiteResult) -> list[list[str]]:
    """A header, a line per workload, and the geometric mean of the speed-up over each peer."""
    names, means = _names(suite), suite.geometric_means()
    lines = [["Workload", *names, *(f"Speed-up over {peer}" if len(means) > 1 else "Speed-up" for peer in means)]]
    for row in suite.rows:
        entries = {entry.name: entry for entry in row.entries}
        speedups = [entries[peer].speedup if peer in entries else None for peer in means]
        lines.append(
            [row.label, *(_cell(entries.get(name)) for name in names), *(f"{x:.2f}" if x else "" for x in speedups)]
        )
    if means and len(suite.rows) > 1:
        lines.append(["Geometric mean", *[""] * len(names), *(f"{mean:.2f}" for mean in means.values())])
    return lines


def remarks(suite: SuiteResult) -> list[str]:
    failures = [
        f"{each.name} on {row.label}: {each.failure}" for row in suite.rows for each in row.entries if each.failure
    ]
    return [*suite.notes, *failures]


def write_markdown(path: Path, machine: Mapping[str, str], suites: Sequence[SuiteResult]) -> None:
    lines = [", ".join(f"{name} {value}" for name, value in machine.items())]
    for suite in suites:
        lines += ["", f"## {suite.name}: {suite.help}", ""]
        if suite.rows:
            header, *body = table(suite)
            lines += [f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *body)] + [""]
        lines += [f"- {remark}" for remark in remarks(suite)]
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")


def write_json(path: Path, machine: Mapping[str, str], suites: Sequence[SuiteResult]) -> None:
    described = [{**asdict(suite), "geometric_means": suite.geometric_means()} for suite in suites]
    path.write_text(json.dumps({"format": JSON_FORMAT, "machine": machine, "suites": described}, indent=2) + "\n")


def write_plot(path: Path, machine: Mapping[str, str], suites: Sequence[SuiteResult]) -> None:
    from matplotlib.figure import Figure

    suites = [suite for suite in suites if suite.rows]
    heights = [1 + 0.2 * len(suite.rows) * (1 + len(_names(suite))) for suite in suites]
    figure = Figure(figsize=(10, sum(heights) + 0.5), layout="constrained")
    figure.suptitle(machine["device"])
    for suite, (axes,) in zip(suites, figure.subplots(len(suites), squeeze=False, height_ratios=heights), strict=True):
        names = _names(suite)
        as_rate = any(entry.tflops for row in suite.rows for entry in row.entries)
        for lane, name in enumerate(names):
            bars = {
                i + lane / (len(names) + 0.7): (entry.tflops or 0) if as_rate else entry.seconds * 1e6
                for i, row in enumerate(suite.rows)
                for entry in row.entries
                if entry.name == name and entry.seconds
            }
            drawn = axes.barh(list(bars), list(bars.values()), height=1 / (len(names) + 0.7), label=name, align="edge")
            axes.bar_label(drawn, fmt="%.3g", padding=2, fontsize=8)
        axes.set_yticks([i + 0.35 for i in range(len(suite.rows))], [row.label for row in suite.rows])
        axes.set(title=suite.help, xlabel="TFLOPS (higher is better)" if as_rate else "microseconds (lower is better)")
        axes.invert_yaxis()
        axes.margins(x=0.08)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    figure.savefig(path, dpi=110)
