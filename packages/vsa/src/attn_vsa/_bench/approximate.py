"""The suite for `approximate_attention`. docs/benchmarks/approximate.md gives the method."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from attn_core import explain
from attn_core.plugin import Race, Suite, bench
from attn_vsa import approximate_attention
from attn_vsa._bench import peers
from attn_vsa._bench.videos import Clip, Video

_WAN = [Clip((21, 30, 52), 12, 0.8, gated=False), Clip((21, 45, 80), 40, 0.8, gated=False)]
_CHECKED_ROWS = slice(5, None, 61)


def _dense(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)


def _race(clip: Clip, device: torch.device, sol: Callable[..., Tensor] | None, has_budget: bool) -> Race:
    q, k, v = (x.detach() for x in Video(clip, device).inputs)
    exact = _dense(q[:, _CHECKED_ROWS, -1:].float(), k[:, :, -1:].float(), v[:, :, -1:].float())
    density = None if has_budget else round(1 - clip.sparsity, 2)
    ours = partial(approximate_attention, q, k, v, grid=clip.grid, density=density)
    state = approximate_attention(q, k, v, grid=clip.grid, density=density, return_state=True)[1]
    contenders: dict[str, Callable[[], Tensor]] = {
        str(explain(ours).selected): ours,
        "carried": partial(ours, state=state),
    }
    if density and explain(ours, backend="vsa.triton").selected:
        contenders["vsa.triton"] = partial(ours, backend="vsa.triton")
    if density and sol:
        contenders["sol"] = partial(sol, q, k, v, topk_ratio=density)
    asked = f"max_error 0.05, which takes {state.density.mean():.0%}" if has_budget else f"density {density}"
    return Race(
        label=f"H {clip.heads}, grid {'x'.join(map(str, clip.grid))}, {asked}",
        contenders=contenders | {"dense": partial(_dense, q, k, v)},
        error=lambda _, out: bench.relative_error(out[:, _CHECKED_ROWS, -1:], exact),
        # The inputs are mostly noise, so at a fixed density every method is far off.
        error_limit=0.065 if has_budget else 1,
        memory_unit=q.nbytes,
        most_rounds=7,
    )


def whole_call(device: torch.device) -> Suite:
    sol, note = peers.sol_attention()
    races = [partial(_race, clip, device, sol, has_budget) for has_budget in (False, True) for clip in _WAN]
    return Suite(races=races, notes=[note])
