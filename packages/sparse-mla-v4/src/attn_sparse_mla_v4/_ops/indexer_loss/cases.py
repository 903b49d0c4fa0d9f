"""Conformance scenarios of the loss's two steps, against fp64. Every row that no query selects holds NaN."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attn_core.plugin import resolve
from attn_core.plugin.conformance import Inputs, Scenario, require
from attn_core.plugin.softmax import working_dtype
from attn_sparse_mla_v4._ops.indexer_loss.args import NO_LOGIT, SelectedArgs, SummedArgs, indices_of

# Relative L2 errors. A kernel rounds the factors of a gradient to the inputs' dtype, and then the gradient.
_RESULT_LIMIT, _GRADIENT_ROUNDINGS = 1e-5, 2


def _judge(name: str, got: Tensor, exact: Tensor, limit: float) -> None:
    require(got.shape == exact.shape, f"{name} has shape {tuple(got.shape)}, not {tuple(exact.shape)}")
    error = (got - exact).norm()
    require(error <= max(limit, _RESULT_LIMIT) * exact.norm(), f"{name} has relative error {error / exact.norm():.3g}")
    require(not got[exact == 0].any(), f"{name} is not exactly 0 where nothing is selected")


def _operands(
    inputs: Inputs, dim: int, heads: int, width: int | None, rows: int = 300, queries: int = 4
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """q as a view, the rows, and indices (a third -1) or, without a width, ranges. The second query has none."""
    if width is None:
        chosen = torch.randint(3, rows - 2, (queries, 2), generator=inputs.generator).sort().values.int()
        chosen[0], chosen[1] = torch.tensor([3, rows - 2]), chosen[1].flip(0)
        selected = torch.arange(3, rows - 2)
    else:
        chosen = torch.randint(-rows // 2, rows, (queries, width), generator=inputs.generator).clamp(min=-1).int()
        chosen[1], chosen[2, width // 2 :] = -1, -1
        selected = chosen
    is_selected, chosen = torch.isin(torch.arange(rows), selected).to(inputs.device), chosen.to(inputs.device)
    q = inputs.normal(heads, queries, dim + 8)[..., 8:].transpose(0, 1)
    poisoned = inputs.normal(rows, dim).where(is_selected[:, None], torch.nan)
    return (q, poisoned, None, chosen) if width is None else (q, poisoned, chosen, None)


def _products(q: Tensor, rows: Tensor, indices: Tensor) -> Tensor:
    return (q.double() @ rows.double().nan_to_num().T).take_along_dim(indices.long().clamp(min=0)[:, None], 2)


@dataclass(frozen=True)
class SummedProblem:
    args: SummedArgs

    def launch(self, backend: str) -> Any:
        return resolve(self.args, backend)(self.args)

    def check(self, backend: str) -> None:
        (q, rows, *_, lse, scale), indices = self.args, indices_of(self.args, slice(None))
        exact = (_products(q, rows, indices) * scale - lse[..., None]).exp().sum(1).where(indices >= 0, 0)
        _judge("the sums", self.launch(backend), exact, _RESULT_LIMIT)


@dataclass(frozen=True)
class SelectedProblem:
    args: SelectedArgs
    grad_logits: Tensor

    def launch(self, backend: str) -> list[Tensor]:
        with torch.enable_grad():
            leaves = [x.detach().requires_grad_() for x in self.args[:3]]
            args = self.args._replace(q=leaves[0], keys=leaves[1], weights=leaves[2])
            logits = resolve(args, backend)(args)
        return [logits.detach(), *torch.autograd.grad(logits, leaves, self.grad_logits)]

    def check(self, backend: str) -> None:
        got, indices = self.launch(backend), indices_of(self.args, slice(None))
        with torch.enable_grad():
            q, keys, weights = leaves = [x.double().nan_to_num().requires_grad_() for x in self.args[:3]]
            logits = (weights[:, None] @ _products(q, keys, indices).relu())[:, 0].where(indices >= 0, 0)
        require((got[0][indices < 0] == NO_LOGIT).all(), "a column without a key has a logit")
        _judge("the logits", got[0].where(indices >= 0, 0), logits.detach(), _RESULT_LIMIT)
        exact = torch.autograd.grad(logits, leaves, self.grad_logits.double())
        for name, *pair in zip(("dq", "dkeys", "dweights"), got[1:], exact, strict=True):
            _judge(name, pair[0], pair[1], _GRADIENT_ROUNDINGS * torch.finfo(pair[0].dtype).eps / 2)
        if self.args.deterministic:
            require(all(map(torch.equal, got, self.launch(backend))), "the gradients do not repeat bit for bit")


def _summed(inputs: Inputs, **sizes: Any) -> SummedProblem:
    q, rows, indices, ranges = _operands(inputs, inputs.dims["d_qk"], **sizes)
    lse = inputs.normal(*q.shape[:2]).to(working_dtype(q)) + 3
    lse[1], lse[:, 1::5] = -torch.inf, torch.inf
    return SummedProblem(SummedArgs(q, rows, indices, ranges, lse, 0.04))


def _selected(inputs: Inputs, deterministic: bool = False, **sizes: Any) -> SelectedProblem:
    q, keys, indices, ranges = _operands(inputs, inputs.dims["index_dim"], **sizes)
    args = SelectedArgs(q, keys, inputs.normal(*q.shape[:2]).to(working_dtype(q)), indices, ranges, deterministic)
    return SelectedProblem(args, inputs.normal(*args.empty_results().shape).to(args.weights.dtype))


_SIZES: dict[str, dict[str, Any]] = {
    "one_index": {"heads": 3, "width": 1},
    "heads_32": {"heads": 32, "width": 130},
    "heads_72": {"heads": 72, "width": 128},
    "repeated_indices": {"heads": 64, "width": 300, "rows": 5},
    "ranges": {"heads": 72, "width": None, "queries": 5},
    "many_ranges": {"heads": 16, "width": None, "rows": 150, "queries": 261},
}
SUMMED_WEIGHTS: dict[str, Scenario] = {name: partial(_summed, **sizes) for name, sizes in _SIZES.items()}
SELECTED_LOGITS: dict[str, Scenario] = {
    name + "_deterministic" * deterministic: partial(_selected, deterministic=deterministic, **sizes)
    for name, sizes in _SIZES.items()
    for deterministic in (False, True)
}
