"""Derives an implementation's cases from its declaration, and judges its results."""

import contextlib
import itertools
import pkgutil
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from attn_core._conformance.problem import Inputs, Problem, Scenario, require
from attn_core._declarations import Implementation
from attn_core._dispatch import explain
from attn_core._errors import short_name
from attn_core._ops.contract import REFERENCE
from attn_core._registry import registry

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
SIZES_WHEN_ANY = {"head_dim": (64, 128), "block_size": (64, 128, 256), "d_qk": (512, 576)}
SIZES_WHEN_MANY = (64, 72, 96, 128, 256)

# What FastVideo's tests allow: relative L2 errors, the share by which a norm may be off, and lse's largest error.
OUT_L2, GRADIENT_L2, GRADIENT_NORM, LSE_ERROR = 2e-2, 5e-2, 2e-2, 0.05
# Two fp32 computations in different orders differ by up to this share of the largest value.
FP32_NOISE = 2e-4


class Declined(Exception):
    """The implementation's declaration rules this case out, or it cannot run here."""


@dataclass(frozen=True)
class Case:
    implementation: Implementation
    name: str
    scenario: Scenario
    dtype: torch.dtype
    dims: Mapping[str, int]

    def __str__(self) -> str:
        sizes = (f"{name}{size}" for name, size in self.dims.items())
        return "-".join([self.implementation.op, self.name, short_name(self.dtype), *sizes])

    def inputs(self, device: torch.device) -> Inputs:
        return Inputs(device, self.dtype, self.dims, torch.Generator().manual_seed(zlib.crc32(str(self).encode())))


def cases_of(implementation: Implementation) -> list[Case]:
    op, supports = registry().op(implementation.op), implementation.supports
    sizes = [sorted(supports.dims.get(name, SIZES_WHEN_ANY.get(name, (typical,)))) for name, typical in op.dims.items()]
    sizes = [[x for x in each if x in SIZES_WHEN_MANY] or each if len(each) > 8 else each for each in sizes]
    scenarios = pkgutil.resolve_name(op.cases) if op.cases else {}
    return [
        Case(implementation, name, scenario, dtype, dict(zip(op.dims, dims, strict=True)))
        for dtype in DTYPES
        if supports.dtypes is None or dtype in supports.dtypes
        for dims in itertools.product(*sizes)
        for name, scenario in scenarios.items()
    ]


@contextlib.contextmanager
def hostile_conditions() -> Iterator[None]:
    """Uninitialised tensors hold NaN, so an element left unwritten shows, and bad indices reach the kernel."""

    def poisoned(allocate: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def wrapper(*args: Any, **kwargs: Any) -> Tensor:
            tensor = allocate(*args, **kwargs)
            return tensor.fill_(torch.nan) if tensor.is_floating_point() and not tensor.requires_grad else tensor

        return wrapper

    with contextlib.ExitStack() as stack:
        for owner, name in ((torch, "empty"), (torch, "empty_like"), (Tensor, "new_empty")):
            stack.enter_context(mock.patch.object(owner, name, poisoned(getattr(owner, name))))
        stack.enter_context(mock.patch.dict("os.environ", ATTN_CHECK="0"))
        yield


def _results(function: Callable[..., Any], qkv: list[Tensor], grad_out: Tensor | None) -> dict[str, Tensor]:
    leaves = [x.detach().requires_grad_(grad_out is not None) for x in qkv]
    returned = function(*leaves)
    results = dict(zip(("out", "lse"), returned, strict=True)) if isinstance(returned, tuple) else {"out": returned}
    out, results["out"] = results["out"], results["out"].detach()
    if grad_out is not None:
        results |= zip(("dq", "dk", "dv"), torch.autograd.grad(out, leaves, grad_out.to(out.dtype)), strict=True)
    return results


def _judge(name: str, got: Tensor, exact: Tensor, plain: Tensor) -> None:
    require(got.shape == exact.shape, f"{name} has shape {tuple(got.shape)}, not {tuple(exact.shape)}")
    require(got.dtype == plain.dtype, f"{name} has dtype {got.dtype}, not {plain.dtype}")
    require(got.isfinite().all(), f"{name} has {(~got.isfinite()).sum()} elements that are NaN or infinite")
    error, plain_error = got.float() - exact, (plain.float() - exact).abs().max()
    require(
        error.abs().max() <= 2 * plain_error + FP32_NOISE * exact.abs().max(),
        f"{name} is off by {error.abs().max():.3g}, more than twice the {plain_error:.3g} of plain PyTorch",
    )
    limit = OUT_L2 if name == "out" else GRADIENT_L2
    require(error.norm() <= limit * exact.norm(), f"{name} has relative error {error.norm() / exact.norm():.3g}")
    require(
        (got.float().norm() - exact.norm()).abs() <= GRADIENT_NORM * exact.norm(),
        f"{name} has {got.float().norm() / exact.norm():.3f} times the reference's norm",
    )


def _judge_lse(got: Tensor, exact: Tensor) -> None:
    largest = max(1.0, exact.nan_to_num(neginf=0).abs().max().item())
    limit = min(LSE_ERROR, FP32_NOISE * largest)
    torch.testing.assert_close(got, exact, rtol=0, atol=limit, msg=lambda text: f"lse: {text}")


def _judge_unseen(problem: Problem, got: dict[str, Tensor]) -> None:
    seen = problem.times_seen.bool()
    blind = ~seen.any(3).transpose(1, 2)
    unseen = ~seen.unflatten(1, (problem.qkv[1].shape[2], -1)).flatten(2, 3).any(2).transpose(1, 2)
    for name, rows in (("out", blind), ("dq", blind), ("dk", unseen), ("dv", unseen)):
        if name in got:
            require(not got[name][rows].any(), f"{name} is not exactly 0 where nothing is visible")


def _refusals(backend: str, call: Callable[[], object], *, must_be_installed: bool) -> tuple[str, ...]:
    candidate = next(each for each in explain(call).candidates if each.name == backend)
    is_broken = must_be_installed and candidate.fixable
    require(not is_broken, f"{backend} is made for this case, but {'; '.join(candidate.reasons)}")
    return candidate.reasons


def run_case(case: Case, device: torch.device) -> None:
    """Raises AssertionError if a result is wrong, and Declined if the case does not apply."""
    inputs, backend = case.inputs(device), case.implementation.name
    problem = case.scenario(inputs)
    if isinstance(problem, Problem):
        _check_attention(case, inputs, problem)
        return
    with hostile_conditions():
        if reasons := _refusals(backend, lambda: problem.launch(backend), must_be_installed=True):
            raise Declined("; ".join(reasons))
        problem.check(backend)


def _seeded(function: Callable[..., Any], *qkv: Tensor) -> Any:
    with torch.random.fork_rng([qkv[0].device] if qkv[0].is_cuda else []):
        torch.manual_seed(0)
        return function(*qkv)


def _kept(problem: Problem, function: Callable[..., Any], needs_grad: bool) -> Tensor:
    """Which weights a seeded call keeps, [B, H, Sq, Sk]. With equal scores, one-hot values show them in the output."""
    q, k, v = problem.qkv
    keys, width, columns = v.shape[1], v.shape[3], []
    for first in range(0, keys, width):
        values = torch.arange(keys, device=v.device)[:, None, None] == first + torch.arange(width, device=v.device)
        qkv = [torch.zeros_like(q), k, values.to(v.dtype).expand_as(v).contiguous()]
        returned = function(*(x.detach().requires_grad_(needs_grad) for x in qkv))
        columns.append(returned[0] if isinstance(returned, tuple) else returned)
    kept = torch.cat(columns, dim=3)[..., :keys].transpose(1, 2) != 0

    if problem.options.get("alibi_slopes") is None:  # which makes far weights vanish
        count, rate = int(problem.times_seen.sum()), problem.options["dropout"]
        dropped = count - int(kept.sum())
        # Five standard deviations, and the steps of 1 / 256 in which FlashAttention draws.
        require(
            abs(dropped - count * rate) <= 5 * (count * rate) ** 0.5 + count / 256 + 1, f"drops {dropped} of {count}"
        )
    return kept


def _check_attention(case: Case, inputs: Inputs, problem: Problem) -> None:
    backend = case.implementation.name

    def call(name: str, with_lse: bool) -> Callable[..., Any]:
        function = partial(problem.function, **problem.options, return_lse=with_lse, backend=name)
        return partial(_seeded, function) if problem.options.get("dropout") else function

    def refusals(with_lse: bool, needs_grad: bool) -> tuple[str, ...]:
        qkv = [x.detach().requires_grad_(needs_grad) for x in problem.qkv]
        return _refusals(backend, lambda: call(backend, with_lse)(*qkv), must_be_installed=not needs_grad)

    with hostile_conditions():
        if reasons := refusals(with_lse=False, needs_grad=False):
            raise Declined("; ".join(reasons))
        with_lse, (q, _, v) = not refusals(with_lse=True, needs_grad=False), problem.qkv
        grad_out = None if refusals(with_lse, needs_grad=True) else inputs.normal(*q.shape[:3], v.shape[3])
        got = _results(call(backend, with_lse), problem.qkv, grad_out)
        wide = [x.to(torch.float64 if case.dtype == torch.float32 else torch.float32) for x in problem.qkv]
        exact = _results(call(REFERENCE, with_lse), wide, grad_out)
        if problem.options.get("dropout"):
            plainly = partial(problem.plain, kept=_kept(problem, call(backend, with_lse), grad_out is not None))
            inferred, exact = got["out"], exact | _results(plainly, wide, grad_out)
        else:
            with torch.no_grad():  # inference may take another path
                plainly, inferred = partial(problem.plain), call(backend, False)(*problem.qkv)
    plain = _results(plainly, problem.qkv, grad_out)

    if with_lse:
        _judge_lse(got.pop("lse"), exact["lse"])
    for name, result in got.items():
        _judge(name, result, exact[name], plain[name])
    _judge("out", inferred, exact["out"], plain["out"])
    _judge_unseen(problem, got)
