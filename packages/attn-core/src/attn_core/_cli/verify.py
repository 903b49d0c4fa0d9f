"""`attn verify`: the conformance cases on this machine, in a subprocess that may crash or hang."""

import json
import subprocess
import sys
import textwrap
import threading
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import torch
import typer

from attn_core._cli import output, report, verify_worker
from attn_core._dispatch import declarations, devices, discovery, errors, resolution, verdicts
from attn_core.plugin.cli import path_option, say


@dataclass
class Outcome:
    tally: Counter[str] = field(default_factory=Counter)
    failures: list[str] = field(default_factory=list)


def run_worker(
    implementation: declarations.Implementation, device: torch.device, timeout: float, advance: Callable[[int], None]
) -> Outcome:
    command = [sys.executable, "-m", verify_worker.__name__, implementation.op, implementation.name, str(device)]
    outcome, case, expired = Outcome(), "start-up", threading.Event()
    last_words: deque[str] = deque(["no output"], maxlen=1)
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as process:

        def expire() -> None:
            expired.set()
            process.kill()

        timer = threading.Timer(timeout, expire)
        timer.start()
        try:
            for line in process.stdout or ():
                if not line.startswith(verify_worker.PREFIX):
                    if not errors.is_out_of_memory(last_words[0]):  # PyTorch adds advice below such an error
                        last_words.extend(line.strip().splitlines())
                    continue
                event = json.loads(line.removeprefix(verify_worker.PREFIX))
                case = event["case"]
                outcome.tally[event["status"]] += 1
                if event["status"] == "started":
                    advance(event["total"])
                elif event["status"] == "failed":
                    outcome.failures.append(f"{case}: {event['message']}")
            process.wait()
        finally:
            timer.cancel()
            process.kill()
    if expired.is_set():
        outcome.failures.append(f"{case}: not finished after {timeout:g} s; raise --timeout if it is only slow")
    elif process.returncode or not outcome.tally["finished"]:
        outcome.failures.append(f"{case}: the process ended with status {process.returncode} ({last_words[0]})")
    return outcome


def _verify_one(
    implementation: declarations.Implementation, device: torch.device, timeout: float, tell: Callable[..., None]
) -> bool:
    facts, title = devices.query(device), f"{implementation.name} ({implementation.op})"
    obstacles = implementation.supports.device_refusals(facts)
    if (library := implementation.library) and (refusal := library.refusal(discovery.registry().versions)):
        obstacles.append(refusal)
    if obstacles := obstacles or resolution.installation_problems(implementation, facts, pinned=True):
        tell(f"{title}: cannot run: {'; '.join(obstacles)}", "red")
        return False

    with output.progress() as bar:
        task = bar.add_task(title, total=None)
        outcome = run_worker(implementation, device, timeout, lambda total: bar.update(task, total=total, advance=1))
    tally = outcome.tally
    if not outcome.failures and not tally["passed"]:
        tell(f"{title}: not verified, since no case applies to it here", "yellow")
        return False
    counts = f"{tally['passed']} passed, {len(outcome.failures)} failed, {tally['declined']} declined"
    tell(f"{title} on {facts.name or facts.arch}: {counts}", "red" if outcome.failures else "green")
    for failure in outcome.failures:
        tell(f"  {failure}")
    if outcome.failures and all(map(errors.is_out_of_memory, outcome.failures)):
        tell("  Not recorded, since the device ran out of memory; free some and run it again", "yellow")
        return False
    try:
        verdicts.record(implementation, facts, passed=not outcome.failures)
    except OSError as error:
        tell(
            f"  Not recorded, since {verdicts.records_dir()} cannot be written ({error.strerror}); "
            "set ATTN_CACHE_DIR to a folder that can",
            "yellow",
        )
    return not outcome.failures


def _write(folder: Path, lines: list[str]) -> None:
    """The verdicts stand even where the folder is read-only."""
    machine = ", ".join(f"{name} {value}" for name, value in report.facts().items())
    block = textwrap.indent("\n".join(lines), "    ")  # unlike a fence, no message can end it
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "verify.md").write_text(f"{machine}\n\n{block}\n", encoding="utf-8")
        report.join(folder)
    except OSError as error:
        say(f"No report, since {folder} cannot be written ({error.strerror}); --out takes another folder", "yellow")
    else:
        say(f"Wrote verify.md and report.md in {folder}")


def verify(
    backends: Annotated[list[str] | None, typer.Argument(help="By default ours that are made for this device.")] = None,
    timeout: Annotated[float, typer.Option(min=1, help="Seconds allowed for each backend.")] = 900,
    out: Annotated[Path, path_option(help="Folder for verify.md and report.md.")] = report.FOLDER,
) -> None:
    """Run the conformance cases on this machine's GPU, or else its CPU, and record the result."""
    device = devices.default_device()
    if backends:
        chosen = [each for name in backends for each in discovery.registry().named(name)]
    else:
        ours = [each for each in discovery.registry().implementations if not each.library]
        here = [each for each in ours if not each.supports.device_refusals(devices.query(device))]
        allowed = [each for each in here if not resolution.forbidden(each) and not resolution.is_left_out(each)]
        chosen = [each for each in allowed if each.name != declarations.REFERENCE] or allowed
    lines: list[str] = []

    def tell(line: str, *style: str) -> None:
        lines.append(line)
        say(line, *style)

    results = [_verify_one(each, device, timeout, tell) for each in chosen]
    _write(out, lines)
    if not all(results):
        raise typer.Exit(1)
