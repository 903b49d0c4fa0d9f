import pkgutil
from pathlib import Path
from typing import Annotated

import torch
import typer

from attn_core._cli import bench_report, output, report
from attn_core._dispatch import declarations, devices, discovery, errors
from attn_core.plugin.bench import Suite, run_race
from attn_core.plugin.cli import make_out, path_option, say


def _run_suite(command: declarations.Command, device: torch.device, rounds: int) -> bench_report.SuiteResult:
    can_run = device.type == "cuda" or not command.needs_gpu
    suite: Suite = pkgutil.resolve_name(command.target)(device) if can_run else Suite(notes=["It needs a GPU."])
    result = bench_report.SuiteResult(command.name, command.help, list(suite.notes))
    with output.progress() as bar:
        for number, build in enumerate(bar.track(suite.races, description=command.name), start=1):
            try:
                result.rows.append(run_race(build(), device, rounds))
            except torch.OutOfMemoryError:
                result.notes.append(f"Workload {number} does not fit in this device's memory.")
            if bar.disable:
                say(f"{command.name}: {number}/{len(suite.races)}", stderr=True)
    return result


def bench(
    suites: Annotated[list[str] | None, typer.Argument(help="By default all; --list names them.")] = None,
    out: Annotated[Path, path_option(help="Folder for the results and report.md.")] = report.FOLDER,
    rounds: Annotated[int, typer.Option(min=1, help="Turns that each contender takes.")] = 21,
    only_list: Annotated[bool, typer.Option("--list", help="Name the suites and stop.")] = False,
) -> None:
    """Check our backends and each installed peer against the reference, then time them in turns."""
    known = {each.name: each for plugin in discovery.registry().plugins for each in plugin.benchmarks}
    if not known:
        raise ValueError(
            "no installed plugin has a benchmark; install one, or run `attn doctor` to see why it is missing"
        )
    if unknown := [name for name in suites or () if name not in known]:
        raise ValueError(f"suite is {unknown[0]!r}; it takes {errors.one_of(known)}")
    if only_list:
        output.show_table("Suites", [["Name", "Measures"], *([each.name, each.help] for each in known.values())])
        return

    make_out(out)
    results = []
    for name in dict.fromkeys(suites or known):
        results.append(result := _run_suite(known[name], devices.default_device(), rounds))
        if result.rows:
            output.show_table(f"{name}: {result.help}", bench_report.table(result))
        for remark in bench_report.remarks(result):
            say(f"{name}: {remark}", "yellow")
    if not any(result.rows for result in results):
        raise ValueError("none of these suites can run on this machine")

    facts = report.facts()
    bench_report.write_markdown(out / "bench.md", facts, results)
    bench_report.write_json(out / "bench.json", facts, results)
    bench_report.write_plot(out / "bench.png", facts, results)
    report.join(out)
    say(f"Wrote bench.md, bench.json, bench.png and report.md in {out}")
    if any(row.entries[0].failure for result in results for row in result.rows):
        raise typer.Exit(1)
