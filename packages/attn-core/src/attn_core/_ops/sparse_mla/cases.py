"""Conformance scenarios of `sparse_mla`. Every cache row that no query selects holds NaN."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from attn_core._ops.sparse_mla.options import Fp8Output, QueryRope, Signals
from attn_core._ops.sparse_mla.problem import MlaProblem, Pool, make_pool
from attn_core.plugin.conformance import Inputs, Scenario

_FAR_OUT = 2**31 - 1


def _pool(
    inputs: Inputs,
    lead: tuple[int, ...],
    *,
    width: int = 100,
    layout: str = "flat",
    page: int = 61,
    pages: int = 6,
    lengths: Sequence[int] = (),
    by_request: bool = False,
    edit: Callable[[torch.Tensor], object] = id,
) -> Pool:
    indices = torch.randint(max(1, page * pages), (*lead, width), generator=inputs.generator, dtype=torch.int32)
    edit(indices)
    shape = lead[:1] if by_request else lead
    used = torch.tensor(lengths).int()[torch.arange(math.prod(shape)) % len(lengths)].view(shape) if lengths else None
    return make_pool(inputs, indices, used, page * pages, layout, page)


def _problem(
    inputs: Inputs,
    *,
    lead: tuple[int, ...] = (3,),
    heads: int = 16,
    gain: float = 0.1,
    sink: bool = True,
    extra: dict[str, Any] | None = None,
    options: dict[str, Any] | None = None,
    **pool: Any,
) -> MlaProblem:
    """With FlashMLA's test inputs: small q and rows, a scale of 0.5, and sinks of which some are infinite."""
    q = inputs.normal(*lead, heads, inputs.dims["d_qk"]) * gain + 0.02
    options = {"scale": 0.5, **(options or {})}
    if sink:
        options["sink"] = inputs.normal(heads).float() + 3
        options["sink"][1::5], options["sink"][2::7] = -torch.inf, torch.inf
    return MlaProblem(q, [_pool(inputs, lead, **each) for each in (pool, extra) if each is not None], options)


def _mostly_invalid(indices: torch.Tensor) -> None:
    indices[0, :130] = -1
    indices[1] = -1
    indices[2, ::2] = torch.tensor([_FAR_OUT, -_FAR_OUT, 366, -2, 2**22, 2**30]).repeat(len(indices[2]) // 12)


def _ramp(inputs: Inputs, start: float, stop: float) -> MlaProblem:
    """Scores that keep rising along the list, or stay far below 0."""
    problem = _problem(inputs, width=366, sink=False, edit=lambda indices: indices.copy_(torch.arange(366)))
    problem.q[..., 0] = 8
    for rows in (problem.pools[0].rows, problem.pools[0].argument.cache):
        rows[:, 0] = torch.linspace(start, stop, 366, device=inputs.device) / 4
    return problem


def _strided(inputs: Inputs) -> MlaProblem:
    problem = _problem(inputs, layout="paged")
    rows, heads, dim = problem.q.shape
    q = problem.q.new_full((heads, rows + 1, dim + 16), torch.nan)[:, 1:, 8:-8].transpose(0, 1).copy_(problem.q)
    out = q.new_full((rows, heads + 2, 520), torch.nan)[:, 1:-1, 8:]
    (pool,) = problem.pools
    indices = torch.nn.functional.pad(pool.argument.indices, (1, 2))[:, 1:-2]
    return MlaProblem(
        q, [replace(pool, argument=replace(pool.argument, indices=indices))], {**problem.options, "out": out}
    )


def _fused(
    inputs: Inputs,
    *,
    q_rope: bool = True,
    groups: int = 0,
    keep_out: bool = False,
    is_v41: bool = False,
    lead: tuple[int, ...] = (5,),
    **changes: Any,
) -> MlaProblem:
    problem = _problem(inputs, lead=lead, gain=1 if is_v41 else 3, options={"scale": 0.04}, **changes)
    angles = inputs.normal(50, inputs.dims["rope_dim"] // 2).float() * 3
    table = torch.cat([angles.cos(), angles.sin()], dim=1)
    positions = torch.tensor([7, -1, 49, 0, 1 - 2**32], device=inputs.device)[torch.arange(math.prod(lead)) % 5]
    options = dict(problem.options)
    if q_rope:
        options["q_rope"] = QueryRope(positions.view(lead), table, eps=0.5, norm=not is_v41)
    if groups:
        block = 32 if is_v41 else 128
        fused = Fp8Output.allocate(problem.q, groups, positions.flip(0), table, keep_out=keep_out, block=block)
        options["fp8_out"] = fused
        fused.values.view(torch.uint8).fill_(255)
        fused.scales.fill_(-1)
    return replace(problem, options=options)


def _signalled(inputs: Inputs, heads: int) -> MlaProblem:
    """The flags are raised beforehand, but for those of the rows that do not wait."""
    q_ready, status, o_ready = (torch.tensor(x, device=inputs.device).int() for x in ([0, 1, 7], [0], [0] * 10))
    signals = Signals(q_ready=q_ready, status=status, o_ready=o_ready, rows_per_flag=2, ready_rows=2, timeout=1)
    return _problem(inputs, lead=(5,), heads=heads, lengths=[100, 0, 33], options={"signals": signals, "max_sms": 3})


def _many_rows(
    inputs: Inputs, scenario: Callable[..., MlaProblem] = _problem, rows: int = 523, **changes: Any
) -> MlaProblem:
    """On a GPU, by default several times more queries than it works on at once, so that none is split."""
    return scenario(inputs, lead=(rows if inputs.device.type == "cuda" else 7,), **changes)


_UNEVEN = [200, 0, 1, 31, 32, 33, 64, -4, _FAR_OUT, 97]
_ENTRIES = {"layout": "fp8", "page": 2, "pages": 150, "width": 200}

SCENARIOS: dict[str, Scenario] = {
    "no_sink": partial(_problem, sink=False, width=64),
    **{f"heads_{heads}": partial(_problem, heads=heads, lead=(2,)) for heads in (1, 8, 32, 40, 64, 128, 136)},
    "one_index": partial(_problem, width=1),
    "no_index": partial(_problem, width=0),
    "empty_pool": partial(_problem, pages=0),
    "invalid_indices": partial(_problem, width=192, edit=_mostly_invalid),
    "lengths": partial(_problem, lead=(10,), width=200, lengths=_UNEVEN),
    "repeated_indices": partial(_problem, page=3, pages=1),
    "rising_scores": partial(_ramp, start=-20, stop=20),
    "low_scores": partial(_ramp, start=-110, stop=-112),
    "strided": _strided,
    "two_pools": partial(_problem, lengths=[0, 70, 100], extra={"width": 45, "lengths": [45, 0, 7], "layout": "paged"}),
    "fp8": partial(_problem, layout="fp8", page=53, heads=64),
    "fp8_pages_of_one": partial(_problem, layout="fp8", page=1, pages=200),
    "fp8_invalid_indices": partial(_problem, layout="fp8", width=192, edit=_mostly_invalid),
    "decode": partial(
        _problem,
        lead=(3, 2),
        heads=128,
        layout="fp8",
        page=64,
        width=128,
        lengths=[128, 0, 5],
        by_request=True,
        extra={**_ENTRIES, "lengths": [200, 0, 0, 77]},
    ),
    "one_long_row": partial(_problem, lead=(1, 1), heads=8, layout="fp8", width=2100),
    "mixed_layouts": partial(_problem, extra=_ENTRIES),
    "v41": partial(_problem, layout="v4.1", heads=64, extra={**_ENTRIES, "layout": "v4.1-fp4"}),
    "v41_split": partial(
        _problem, layout="v4.1-split", heads=128, lead=(2,), extra={**_ENTRIES, "layout": "v4.1-fp4-split"}
    ),
    "v41_invalid_indices": partial(_problem, layout="v4.1-fp4", width=192, edit=_mostly_invalid),
    "no_rope": partial(_problem, layout="v3.2-no-rope", heads=40),
    "no_rope_beside_v4": partial(_problem, layout="v3.2-no-rope", heads=72, lead=(2,), extra=_ENTRIES),
    "v41_fused": partial(_fused, is_v41=True, layout="v4.1", groups=2, lengths=[100, 0, 40]),
    "q_rope": partial(_fused, heads=64),
    "fp8_out": partial(_fused, q_rope=False, groups=2, lengths=[100, 0, 40]),
    "all_fused": partial(_fused, lead=(3, 2), heads=128, groups=16, keep_out=True, layout="fp8", extra=_ENTRIES),
    "signals": partial(_signalled, heads=16),
    "signals_128_heads": partial(_signalled, heads=128),
    "one_sm": partial(_problem, lead=(10,), heads=72, width=200, lengths=_UNEVEN, options={"max_sms": 1}),
    "batch_invariant": partial(_many_rows, extra=_ENTRIES, options={"batch_invariant": True}),
    "some_long_rows": partial(_many_rows, rows=30, heads=64, layout="fp8", width=900, lengths=[900, 40, 0, 333]),
    "many_rows": partial(_many_rows, width=200, lengths=_UNEVEN, heads=32, extra={**_ENTRIES, "lengths": [0, 40, 200]}),
    "popular_rows": partial(_many_rows, heads=64, width=130, edit=lambda indices: indices[:, 3:6].fill_(7)),
    "many_rows_128_heads": partial(_many_rows, rows=230, heads=128, layout="fp8", width=200, lengths=_UNEVEN),
    "many_rows_v41": partial(
        _many_rows, scenario=_fused, is_v41=True, heads=72, groups=9, layout="v4.1", extra={"layout": "v4.1-fp4"}
    ),
    "many_rows_fused": partial(_many_rows, scenario=_fused, heads=40, groups=5, keep_out=True, lengths=[100, 0, 40]),
}
