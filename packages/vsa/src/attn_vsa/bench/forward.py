"""Suites for the forward of `block_sparse_attention`. docs/benchmarks.md gives the method."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch

from attn_core import explain
from attn_core.plugin import Race, Suite
from attn_vsa.bench import peers
from attn_vsa.bench.workloads import Shape, Workload

_FULL_BLOCKS = [
    *(Shape(heads=8, tokens=2**power, topk=2**power // 256) for power in range(12, 18)),
    Shape(heads=12, tokens=39936, topk=125),
    Shape(heads=40, tokens=92160, topk=144),
]
_RAGGED = [
    Shape(heads=heads, grid=grid, topk=topk, half_shared=half_shared)
    for half_shared in (False, True)
    for heads, grid, topk in ((12, (21, 30, 52), 125), (40, (21, 45, 80), 144))
]
_OTHER = [
    Shape(heads=8, tokens=32768, topk=8192 // block_size, block_size=block_size, head_dim=head_dim)
    for block_size, head_dim in ((128, 128), (256, 128), (64, 64), (128, 64), (256, 64))
]
_ON_A_CPU = [Shape(heads=2, tokens=tokens, topk=tokens // 256) for tokens in (512, 1024)]
_TINY = [Shape(heads=1, tokens=128, topk=2, requires_grad=requires_grad) for requires_grad in (False, True)]
_NEEDS_GPU = Suite(notes=["It needs a GPU."])


def _race(shape: Shape, device: torch.device, rivals: Mapping[str, peers.Peer], backend: str | None) -> Race:
    workload = Workload(shape, device)
    ours = {backend or str(explain(workload.run, None).selected): partial(workload.run, backend)}
    return Race(
        label=workload.label,
        contenders={**ours, **{name: prepare(workload) for name, prepare in rivals.items()}},
        error=lambda name, out: workload.error(out if name in ours else out.transpose(1, 2)),
        flops=0 if shape in _TINY else workload.flops,
        host_time=shape in _TINY,
    )


def _suite(
    shapes: Sequence[Shape],
    device: torch.device,
    rivals: Mapping[str, peers.Peer],
    *notes: str,
    backend: str | None = None,
) -> Suite:
    return Suite(races=[partial(_race, shape, device, rivals, backend) for shape in shapes], notes=notes)


def _best_fastvideo(device: torch.device) -> tuple[dict[str, peers.Peer], str]:
    return peers.fastvideo("tk" if torch.cuda.get_device_capability(device) == (9, 0) else "triton", device)


def full_blocks(device: torch.device) -> Suite:
    if device.type != "cuda":
        return _suite(_ON_A_CPU, device, {"sdpa": peers.sdpa}, "Without a GPU the workloads are small ones.")
    return _suite(_FULL_BLOCKS, device, *_best_fastvideo(device))


def ragged(device: torch.device) -> Suite:
    return _suite(_RAGGED, device, *_best_fastvideo(device)) if device.type == "cuda" else _NEEDS_GPU


def portable(device: torch.device) -> Suite:
    if device.type != "cuda":
        return _NEEDS_GPU
    explanation = explain(Workload(_TINY[0], device).run, "vsa.triton")
    if not explanation.selected:
        return Suite(notes=[str(explanation)])
    return _suite(_FULL_BLOCKS, device, *peers.fastvideo("triton", device), backend="vsa.triton")


def other_shapes(device: torch.device) -> Suite:
    if device.type != "cuda":
        return _NEEDS_GPU
    rivals, note = _best_fastvideo(device)
    races = [partial(_race, shape, device, rivals if shape.block_size == 64 else {}, None) for shape in _OTHER]
    return Suite(races=races, notes=[note])


def host_time(device: torch.device) -> Suite:
    if device.type != "cuda":
        return _NEEDS_GPU
    rivals, note = _best_fastvideo(device)
    return _suite(_TINY, device, {**rivals, "sdpa": peers.sdpa}, note)
