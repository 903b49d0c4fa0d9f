"""Suites for `block_sparse_attention`. docs/benchmarks/vsa.md gives the method."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch

from attn_core import explain
from attn_core.plugin import Race, Suite, bench
from attn_vsa._bench import peers
from attn_vsa._bench.workloads import Shape, Workload

_OF_GB300 = [Shape(heads=8, tokens=2**power, topk=2**power // 256) for power in range(12, 18)]
"""FastVideo has published figures for these."""
_FULL_BLOCKS = [*_OF_GB300, Shape(heads=12, tokens=39936, topk=125), Shape(heads=40, tokens=92160, topk=144)]
_WAN = ((12, (21, 30, 52), 125), (40, (21, 45, 80), 144))
_RAGGED = [
    Shape(heads=heads, grid=grid, topk=topk, lists=lists)
    for lists in ("random", "half shared", "local", "hot columns")
    for heads, grid, topk in _WAN
]
_UNEVEN = [
    *(Shape(heads=12, grid=(21, 30, 52), topk=125, lists=lists) for lists in ("random", "local", "hot columns")),
    *(Shape(heads=2, tokens=131072, topk=8, lists=lists) for lists in ("random", "hot columns")),
]
_OTHER = [
    Shape(heads=8, tokens=32768, topk=8192 // block_size, block_size=block_size, head_dim=head_dim)
    for block_size, head_dim in ((128, 128), (256, 128), (64, 64), (128, 64), (256, 64))
]
_OF_128 = [
    Shape(heads=8, tokens=16384, topk=32, block_size=128),
    Shape(heads=12, tokens=39936, topk=62, block_size=128),
]
_ON_A_CPU = [Shape(heads=2, tokens=tokens, topk=tokens // 256) for tokens in (512, 1024)]
_TINY = [Shape(heads=1, tokens=128, topk=2, requires_grad=requires_grad) for requires_grad in (False, True)]


def _race(shape: Shape, device: torch.device, rivals: Mapping[str, peers.Peer], backend: str | None) -> Race:
    workload = Workload(shape, device)
    ours = {backend or str(explain(workload.run, None).selected): partial(workload.run, backend)}
    qkv = [x.transpose(1, 2).contiguous() for x in (workload.q, workload.k, workload.v)] if rivals else []
    return Race(
        label=workload.label,
        contenders={**ours, **{name: partial(prepare(workload), *qkv) for name, prepare in rivals.items()}},
        error=lambda name, out: workload.error(out if name in ours else out.transpose(1, 2)),
        flops=0 if shape in _TINY else workload.flops,
        host_time=shape in _TINY,
    )


def _backward_race(
    shape: Shape, device: torch.device, rivals: Mapping[str, peers.Peer], both_modes: bool, backend: str | None = None
) -> Race:
    workload = Workload(shape, device)
    qkv = [x.requires_grad_() for x in (workload.q, workload.k, workload.v)]
    grad_out = torch.randn(qkv[0].shape, generator=torch.Generator(device).manual_seed(1), device=device).bfloat16()
    exact = workload.exact_gradients(grad_out)

    modes = {str(explain(workload.run, backend).selected): False, **({"deterministic": True} if both_modes else {})}
    graphs = {name: (workload.run(backend, mode), qkv, grad_out) for name, mode in modes.items()}
    *theirs, their_grad = (x.detach().transpose(1, 2).contiguous().requires_grad_() for x in (*qkv, grad_out))
    graphs |= {name: (prepare(workload)(*theirs), theirs, their_grad.detach()) for name, prepare in rivals.items()}

    def error(name: str, grads: Sequence[torch.Tensor]) -> float:
        last_heads = [(x if name in modes else x.transpose(1, 2))[:, :, -1:] for x in grads]
        return (
            max(map(bench.relative_error, last_heads, exact)) if all(x.isfinite().all() for x in grads) else torch.nan
        )

    return Race(
        label=workload.label,
        contenders={name: partial(torch.autograd.grad, *graph, retain_graph=True) for name, graph in graphs.items()},
        error=error,
        flops=2.5 * workload.flops,
        most_rounds=9,
        replays=False,
    )


def _against_the_fastest(
    race: Callable[..., Race],
    shapes: Sequence[Shape],
    device: torch.device,
    with_triton: bool = False,
    **options: object,
) -> Suite:
    """Each peer runs on the shapes that it takes. FastVideo's Triton kernel wins only in some backwards."""
    (tk, _), (triton, note) = peers.fastvideo("tk", device), peers.fastvideo("triton", device)
    (cudnn, cudnn_note), (fa4, fa4_note) = peers.cudnn_frontend(), peers.flash_attn_4()
    fastvideo = tk | triton if with_triton else tk or triton

    def rivals(shape: Shape) -> dict[str, peers.Peer]:
        is_plain = shape.grid is None and shape.head_dim == 128
        by_size = {64: fastvideo | (cudnn if is_plain else {}), 128: cudnn | fa4 if is_plain else {}}
        return by_size.get(shape.block_size, {})

    races = [partial(race, shape, device, rivals(shape), **options) for shape in shapes]
    return Suite(races=races, notes=[note, cudnn_note, fa4_note])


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
    return _against_the_fastest(_race, _FULL_BLOCKS, device, backend=None)


def ragged(device: torch.device) -> Suite:
    return _suite(_RAGGED, device, *_best_fastvideo(device))


backward = partial(
    _against_the_fastest, _backward_race, [*_FULL_BLOCKS[2:], *_OF_128], with_triton=True, both_modes=True
)
uneven_backward = partial(_against_the_fastest, _backward_race, _UNEVEN, with_triton=True, both_modes=False)
other_shapes = partial(_against_the_fastest, _race, [*_OF_128, *_OTHER], backend=None)


def portable(device: torch.device) -> Suite:
    explanation = explain(Workload(_TINY[0], device).run, "vsa.triton")
    if not explanation.selected:
        return Suite(notes=[str(explanation)])
    return _suite(_FULL_BLOCKS, device, *peers.fastvideo("triton", device), backend="vsa.triton")


def _labelled(direction: str, build: Callable[[], Race]) -> Race:
    race = build()
    return replace(race, label=f"{race.label}, {direction}")


def blackwell(device: torch.device) -> Suite:
    """It pins vsa.sm100, which may not be verified yet."""
    tiny = Workload(_TINY[0], device)
    ours = next(each for each in explain(tiny.run, "vsa.sm100").candidates if each.name == "vsa.sm100")
    if not ours.supported:
        return Suite(notes=[f"vsa.sm100 cannot run: {'; '.join(ours.reasons)}."])
    rivals, note = peers.fastvideo("triton", device)
    rivals = ({"vsa.triton": peers.our_triton} if explain(tiny.run, "vsa.triton").selected else {}) | rivals
    (forward, forward_note), (both, backward_note) = (peers.fastvideo_sm100a(tiny, trains) for trains in (False, True))
    builders = {
        "forward": partial(_race, device=device, rivals=rivals | forward, backend="vsa.sm100"),
        "backward": partial(_backward_race, device=device, rivals=rivals | both, both_modes=False, backend="vsa.sm100"),
    }
    races = [partial(_labelled, name, partial(build, shape)) for name, build in builders.items() for shape in _OF_GB300]
    return Suite(races=races, notes=list(dict.fromkeys([note, forward_note, backward_note])))


def host_time(device: torch.device) -> Suite:
    rivals, note = _best_fastvideo(device)
    return _suite(_TINY, device, {**rivals, "sdpa": peers.sdpa}, note)
