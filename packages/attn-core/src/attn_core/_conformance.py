"""Derives an implementation's cases from its declaration, and judges its results."""

import contextlib
import itertools
import pkgutil
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from attn_core._dispatch import choice, declarations, discovery, errors
from attn_core.plugin.conformance import Inputs, Scenario, require

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
SIZES_WHEN_ANY = {"head_dim": (64, 128), "block_size": (64, 128, 256), "d_qk": (512, 576)}
SIZES_WHEN_MANY = (64, 72, 96, 128, 256)


class Declined(Exception):
    """The implementation's declaration rules this case out, or it cannot run here."""


@dataclass(frozen=True)
class Case:
    implementation: declarations.Implementation
    name: str
    scenario: Scenario
    dtype: torch.dtype
    dims: Mapping[str, int]

    def __str__(self) -> str:
        sizes = (f"{name}{size}" for name, size in self.dims.items())
        return "-".join([self.implementation.op, self.name, errors.short_name(self.dtype), *sizes])

    def inputs(self, device: torch.device) -> Inputs:
        return Inputs(device, self.dtype, self.dims, torch.Generator().manual_seed(zlib.crc32(str(self).encode())))


def cases_of(implementation: declarations.Implementation) -> list[Case]:
    op, supports = discovery.registry().op(implementation.op), implementation.supports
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

    def poisoned(allocate: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def wrapper(*args: Any, **kwargs: Any) -> torch.Tensor:
            tensor = allocate(*args, **kwargs)
            return tensor.fill_(torch.nan) if tensor.is_floating_point() and not tensor.requires_grad else tensor

        return wrapper

    with contextlib.ExitStack() as stack:
        for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
            stack.enter_context(mock.patch.object(owner, name, poisoned(getattr(owner, name))))
        stack.enter_context(mock.patch.dict("os.environ", ATTN_CHECK="0"))
        yield


def run_case(case: Case, device: torch.device) -> None:
    """Raises AssertionError if a result is wrong, and Declined if the case does not apply."""
    problem, backend = case.scenario(case.inputs(device)), case.implementation.name
    with hostile_conditions():
        candidate = next(each for each in choice.explain(problem.launch, backend).candidates if each.name == backend)
        require(not candidate.fixable, f"{backend} is made for this case, but {'; '.join(candidate.reasons)}")
        if candidate.reasons:
            raise Declined("; ".join(candidate.reasons))
        problem.check(backend)
