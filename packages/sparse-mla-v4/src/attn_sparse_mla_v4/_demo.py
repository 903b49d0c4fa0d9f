"""DeepSeek-V4 attention on random content: one decode step of its kernel, and a whole layer."""

from dataclasses import replace
from typing import Annotated

import typer

from attn_core import explain
from attn_core.plugin import bench, cli, default_device
from attn_sparse_mla_v4 import V4Config
from attn_sparse_mla_v4._bench import layer_workload, workloads

_RATIO, _TOPK = 4, 512
_SMALL = replace(V4Config.flash(), hidden_size=256, heads=8, q_rank=128, o_groups=2, o_rank=128, index_topk=64)


def demo(
    requests: Annotated[int, typer.Option(min=1, help="Sequences that each decode one token.")] = 4,
    context: Annotated[int, typer.Option(min=_RATIO, help="Tokens that each has behind it.")] = 32768,
    heads: Annotated[int, typer.Option(min=1, help="V4-Flash has 64 and V4-Pro 128.")] = 64,
    backend: Annotated[str | None, typer.Option(help="Pin this backend.")] = None,
) -> None:
    """Decode one token for each request, from a window and selected compressed entries of random content."""
    device, entries = default_device(), context // _RATIO
    workload = workloads.Workload(
        workloads.Shape(heads=heads, topk=min(_TOPK, entries), keys=entries, requests=requests, tokens=1), device
    )
    error = workload.error(workload.run(backend))
    selected = explain(workload.run, backend).selected
    timed = {"step": lambda: workload.run(backend)}
    seconds = bench.median_seconds(timed, device, rounds=9, replays=selected != "reference")["step"]
    megabytes = sum(pool.cache.numel() for pool in workload.pools) / 1e6

    cli.report(
        "Sparse MLA decode on random caches",
        input=f"{requests} requests of {context} tokens, {heads} heads; {megabytes:.1f} MB of FP8 cache",
        rows=f"each query sees a window of {workloads.WINDOW}, and {workload.shape.topk} of {entries} entries",
        backend=cli.running_on(selected, device),
        time=bench.duration(seconds),
        error=f"{error:.2%} against the reference in fp32 (relative L2)",
    )


def layer_demo(
    prefill: Annotated[int, typer.Option(min=1, help="Tokens of a new sequence.")] = 512,
    requests: Annotated[int, typer.Option(min=0, help="Other sequences, that each decode one token.")] = 4,
    context: Annotated[int, typer.Option(min=1, help="Tokens that each of those has behind it.")] = 8192,
) -> None:
    """Run a CSA layer with random FP8 weights on one batch that mixes prefill and decode."""
    device = default_device()
    config, model = (V4Config.flash(), "V4-Flash") if device.type == "cuda" else (_SMALL, "a small model")
    workload = layer_workload.LayerWorkload(config, [(0, prefill), *[(context, 1)] * requests], device)
    kernels = [call for call in workload.calls() if call.func.namespace != "aten"]
    on_reference = sum("reference" in call.func.name() for call in kernels)
    error = workload.error(workload.run(), workload.selection())
    seconds = bench.median_seconds({"step": workload.run}, device, rounds=3, replays=False)["step"]

    cli.report(
        f"A CSA layer of {model}, with random weights",
        input=f"a prefill of {prefill} tokens, and {requests} decode steps after {context}",
        stages=cli.running_on(f"{len(kernels)} calls, {on_reference} of them on the reference", device),
        time=f"{bench.duration(seconds)}, without a CUDA graph",
        error=f"{error:.2%} against the reference on the same selection (relative L2)",
    )
