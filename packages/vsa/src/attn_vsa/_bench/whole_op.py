"""Suites for `video_sparse_attention`, raster order in and out. docs/benchmarks/vsa.md gives the method."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

from attn_core import explain
from attn_core.plugin import Race, Suite
from attn_vsa._bench import peers
from attn_vsa._bench.videos import Clip, Video

_WAN = [Clip((21, 30, 52), heads=12, sparsity=0.8), Clip((21, 45, 80), heads=40, sparsity=0.9)]
_TEN_TIMES_480P = Clip((210, 30, 52), heads=12, sparsity=0.8)


def _race(clip: Clip, device: torch.device, rivals: Mapping[str, peers.WholeOp], trains: bool, rounds: int) -> Race:
    video = Video(clip, device)

    def step(forward: Callable[[], torch.Tensor]) -> Sequence[torch.Tensor]:
        with torch.set_grad_enabled(trains):
            out = forward()
        return (out.detach(), *torch.autograd.grad(out, video.inputs, video.grad_out)) if trains else (out,)

    forwards = {str(explain(video.run).selected): video.run, **{name: each(video) for name, each in rivals.items()}}
    return Race(
        label=f"{clip.label}, forward{' + backward' * trains}",
        contenders={name: partial(step, forward) for name, forward in forwards.items()},
        error=lambda _, results: video.error(*results),
        memory_unit=video.grad_out.nbytes,
        most_rounds=rounds,
    )


def _against_fastvideo(clips: Sequence[Clip], device: torch.device, rounds: int) -> Suite:
    rivals, note = peers.fastvideo_whole_op()
    races = [partial(_race, clip, device, rivals, trains, rounds) for trains in (False, True) for clip in clips]
    return Suite(races=races, notes=[note])


wan = partial(_against_fastvideo, _WAN, rounds=11)
long_video = partial(_against_fastvideo, [_TEN_TIMES_480P], rounds=3)


def dense(device: torch.device) -> Suite:
    clips = [clip._replace(sparsity=0, gated=False) for clip in _WAN]
    return Suite(races=[partial(_race, clip, device, {"cudnn": peers.cudnn}, False, 7) for clip in clips])
