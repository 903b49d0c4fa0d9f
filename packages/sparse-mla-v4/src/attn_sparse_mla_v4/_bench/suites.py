"""Suites for `sparse_mla`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch

from attn_core import explain
from attn_core.plugin import Race, Suite
from attn_sparse_mla_v4._bench import peers
from attn_sparse_mla_v4._bench.workloads import Shape, Workload

_PREFILL = [
    Shape(heads=64, topk=256, keys=8192),
    Shape(heads=64, topk=640, keys=16384),
    Shape(heads=128, topk=1152, keys=16384),
    Shape(heads=128, topk=2048, keys=32768, d_qk=576),
]
_DECODE = [
    Shape(heads=heads, topk=topk, keys=8192, requests=requests, tokens=tokens)
    for heads, topk in ((64, 512), (128, 1024))
    for requests, tokens in ((1, 1), (16, 1), (64, 2), (128, 2))
]
_TYPICAL = [*_PREFILL[1:3], _DECODE[2], _DECODE[7]]


def _race(shape: Shape, device: torch.device, rivals: Mapping[str, peers.Peer]) -> Race:
    workload = Workload(shape, device)
    ours = {str(explain(workload.run, None).selected): partial(workload.run, None)}
    return Race(
        label=shape.label,
        contenders={**ours, **{name: prepare(workload) for name, prepare in rivals.items()}},
        error=lambda _, result: workload.error(result),
        flops=shape.flops,
        flushes=not shape.requests,
    )


def _suite(shapes: Sequence[Shape], device: torch.device, rival: str | None = None) -> Suite:
    """Against FlashMLA, or against the `rival` backend."""
    explanation = explain(Workload(replace(_PREFILL[0], tokens=1), device).run, None)
    if explanation.selected == "reference":
        return Suite(notes=[f"No kernel would serve.\n{explanation}"])
    rivals, note = peers.flash_mla()
    rivals = {f"{rival} (pinned)": lambda workload: partial(workload.run, rival)} if rival else rivals
    return Suite(races=[partial(_race, shape, device, rivals) for shape in shapes], notes=[] if rival else [note])


def _layout_race(shape: Shape, device: torch.device) -> Race:
    workloads = {"newer": Workload(shape, device), "v4": Workload(replace(shape, layouts=("v4", "v4")), device)}
    return Race(
        label=f"{shape.label}, {' + '.join(dict.fromkeys(shape.layouts))}",
        contenders={name: partial(workload.run, None) for name, workload in workloads.items()},
        error=lambda name, result: workloads[name].error(result),
        flops=shape.flops,
    )


def layouts(device: torch.device) -> Suite:
    pairs = [("v4.1", "v4.1"), ("v4.1-split",) * 2, ("v4.1", "v4.1-fp4"), ("v3.2-no-rope",) * 2]
    shapes = [replace(_DECODE[row], layouts=(first, second)) for first, second in pairs for row in (0, 1, 2, 7)]
    return Suite(races=[partial(_layout_race, shape, device) for shape in shapes])


prefill = partial(_suite, _PREFILL)
decode = partial(_suite, _DECODE)
few_heads = partial(_suite, [replace(shape, heads=16) for shape in _TYPICAL])
fused = partial(_suite, [replace(shape, fused=True) for shape in _TYPICAL])
portable = partial(_suite, _TYPICAL, rival="mla.triton")
