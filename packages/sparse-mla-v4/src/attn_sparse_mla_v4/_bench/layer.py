"""Suites for a whole layer."""

import functools
from typing import Any

import torch

from attn_core.plugin import Race, Suite
from attn_sparse_mla_v4 import V4Config
from attn_sparse_mla_v4._bench import assembled, peers
from attn_sparse_mla_v4._bench.layer_workload import ERROR_LIMIT, LayerWorkload, captured

# A quarter of the decoding sequences complete an entry.
_DECODES = {f"decode {count} at 64K": [(2**16 - 1 - number, 1) for number in range(count)] for count in (1, 8, 64)}
STEPS = {"prefill 8192": [(0, 8192)], **_DECODES}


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
    found = peers.find("flash_mla", "FlashMLA"), peers.find("deep_gemm", "DeepGEMM"), peers.sglang_topk()
    libraries, notes = zip(*found, strict=True)

    def of_step(label: str, device: torch.device) -> Race:
        return race(label, LayerWorkload(V4Config.pro(), STEPS[label], device), list(libraries), in_a_graph=True)

    return Suite.of(of_step, [(label,) for label in STEPS], device, *notes)


def _eager_race(label: str, is_host: bool, device: torch.device) -> Race:
    workload = LayerWorkload(V4Config.pro(), STEPS[label], device)
    graph = captured(workload.run)
    workload.run()  # the layer captures its own graph
    return Race(
        label=f"{label}, {'host' if is_host else 'device'}",
        contenders={"called": workload.run, "in the caller's graph": graph},
        error=lambda _, result: workload.error(result, workload.selection()),
        error_limit=ERROR_LIMIT,
        host_time=is_host,
        replays=False,
        most_rounds=5,
    )


eager = functools.partial(Suite.of, _eager_race, [("decode 8 at 64K", is_host) for is_host in (False, True)])


def stage_races(label: str, workload: LayerWorkload) -> list[Race]:
    """Each has the error of the whole layer."""
    error, races = workload.error(workload.run(), workload.selection()), []
    for number, call in enumerate(workload.calls(), start=1):
        name = f"{label}, {number}: {call.func.name().partition('::')[2]}"
        races.append(Race(label=name, contenders={"alone": call}, error=lambda *_: error, error_limit=ERROR_LIMIT))
    return races


def stages(device: torch.device) -> Suite:
    workloads = {x: LayerWorkload(V4Config.pro(), STEPS[x], device) for x in ("prefill 8192", "decode 64 at 64K")}
    races = [each for item in workloads.items() for each in stage_races(*item)]
    note = "Each stage is repeated by itself, so what fits into L2 stays there."
    return Suite(races=[functools.partial(lambda race: race, each) for each in races], notes=[note])
