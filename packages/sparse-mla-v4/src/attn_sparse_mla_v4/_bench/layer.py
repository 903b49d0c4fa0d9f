"""Suites for a whole layer."""

import functools
from typing import Any

import torch

from attn_core.plugin import Race, Suite
from attn_sparse_mla_v4 import V4Config
from attn_sparse_mla_v4._bench import assembled, peers
from attn_sparse_mla_v4._bench.layer_workload import ERROR_LIMIT, LayerWorkload, captured

# A quarter of the decoding sequences complete an entry.
STEPS = {"prefill 8192": [(0, 8192)], "decode 64 at 64K": [(2**16 - 1 - number, 1) for number in range(64)]}


def race(label: str, workload: LayerWorkload, libraries: list[Any], *, in_a_graph: bool = False) -> Race:
    peer = {"assembled": assembled.Assembled(workload, *libraries).run} if all(libraries) else {}
    contenders = {"V4Attention": workload.run, **peer}
    return Race(
        label=label,
        contenders={name: captured(run) if in_a_graph else run for name, run in contenders.items()},
        error=lambda name, result: workload.error(*result if name in peer else (result, workload.selection())),
        error_limit=ERROR_LIMIT,
        replays=False,
    )


def layer(device: torch.device) -> Suite:
    libraries, notes = zip(peers.find("flash_mla", "FlashMLA"), peers.find("deep_gemm", "DeepGEMM"), strict=True)

    def of_step(label: str, device: torch.device) -> Race:
        return race(label, LayerWorkload(V4Config.pro(), STEPS[label], device), list(libraries), in_a_graph=True)

    return Suite.of(of_step, [(label,) for label in STEPS], device, *notes)


def stage_races(label: str, workload: LayerWorkload) -> list[Race]:
    """Each has the error of the whole layer."""
    error, races = workload.error(workload.run(), workload.selection()), []
    for number, call in enumerate(workload.calls(), start=1):
        name = f"{label}, {number}: {call.func.name().partition('::')[2]}"
        races.append(Race(label=name, contenders={"alone": call}, error=lambda *_: error, error_limit=ERROR_LIMIT))
    return races


def stages(device: torch.device) -> Suite:
    workloads = {label: LayerWorkload(V4Config.pro(), chunks, device) for label, chunks in STEPS.items()}
    races = [each for item in workloads.items() for each in stage_races(*item)]
    note = "Each stage is repeated by itself, so what fits into L2 stays there."
    return Suite(races=[functools.partial(lambda race: race, each) for each in races], notes=[note])
