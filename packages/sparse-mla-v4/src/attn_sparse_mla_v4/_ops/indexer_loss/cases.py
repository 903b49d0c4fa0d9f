"""Conformance scenarios of the loss's two steps, against fp64. Every row that no query selects holds NaN."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attn_core.plugin import resolve
from attn_core.plugin.conformance import Inputs, Scenario, require
from attn_core.plugin.softmax import working_dtype
from attn_sparse_mla_v4._ops.indexer_loss.args import SelectedArgs, SummedArgs

# Relative L2 errors. A kernel rounds the factors of a gradient to the inputs' dtype, and then the gradient.
_RESULT_LIMIT, _GRADIENT_ROUNDINGS = 1e-5, 2


def _judge(name: str, got: Tensor, exact: Tensor, limit: float) -> None:
    require(got.shape == exact.shape, f"{name} has shape {tuple(got.shape)}, not {tuple(exact.shape)}")
    error = (got - exact).norm()
    require(error <= max(limit, _RESULT_LIMIT) * exact.norm(), f"{name} has relative error {error / exact.norm():.3g}")
    require(not got[exact == 0].any(), f"{name} is not exactly 0 where nothing is selected")


def _operands(inputs: Inputs, dim: int, heads: int, width: int, rows: int = 300, queries: int = 4) -> list[Tensor]:
    """q as a view, the rows, and indices of which a third are -1, as are all of the second query's."""
    indices = torch.randint(-rows // 2, rows, (queries, width), generator=inputs.generator).clamp(min=-1).int()
    indices[1], indices[2, width // 2 :] = -1, -1
    is_selected = torch.isin(torch.arange(rows), indices).to(inputs.device)
    q = inputs.normal(heads, queries, dim + 8)[..., 8:].transpose(0, 1)
    return [q, inputs.normal(rows, dim).where(is_selected[:, None], torch.nan), indices.to(inputs.device)]


def _products(q: Tensor, rows: Tensor, indices: Tensor) -> Tensor:
    return q.double() @ rows.double().nan_to_num()[indices.long()].mT


@dataclass(frozen=True)
class SummedProblem:
    args: SummedArgs

    def launch(self, backend: str) -> Any:
        return resolve(self.args, backend)(self.args)

    def check(self, backend: str) -> None:
        q, rows, indices, lse, scale = self.args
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
        got, indices = self.launch(backend), self.args.indices
        with torch.enable_grad():
            q, keys, weights = leaves = [x.double().nan_to_num().requires_grad_() for x in self.args[:3]]
            logits = (weights[:, None] @ _products(q, keys, indices).relu())[:, 0].where(indices >= 0, 0)
        _judge("the logits", got[0], logits.detach(), _RESULT_LIMIT)
        exact = torch.autograd.grad(logits, leaves, self.grad_logits.double())
        for name, *pair in zip(("dq", "dkeys", "dweights"), got[1:], exact, strict=True):
            _judge(name, pair[0], pair[1], _GRADIENT_ROUNDINGS * torch.finfo(pair[0].dtype).eps / 2)
        if self.args.deterministic:
            require(all(map(torch.equal, got, self.launch(backend))), "the gradients do not repeat bit for bit")


def _summed(inputs: Inputs, **sizes: int) -> SummedProblem:
    q, rows, indices = _operands(inputs, inputs.dims["d_qk"], **sizes)
    lse = inputs.normal(*q.shape[:2]).to(working_dtype(q)) + 3
    lse[1], lse[:, 1::5] = -torch.inf, torch.inf
    return SummedProblem(SummedArgs(q, rows, indices, lse, 0.04))


def _selected(inputs: Inputs, deterministic: bool = False, **sizes: int) -> SelectedProblem:
    q, keys, indices = _operands(inputs, inputs.dims["index_dim"], **sizes)
    weights, grad_logits = (inputs.normal(*shape).to(working_dtype(q)) for shape in (q.shape[:2], indices.shape))
    return SelectedProblem(SelectedArgs(q, keys, weights, indices, deterministic), grad_logits)


_SIZES: dict[str, dict[str, Any]] = {
    "one_index": {"heads": 3, "width": 1},
    "heads_32": {"heads": 32, "width": 130},
    "heads_72": {"heads": 72, "width": 128},
    "repeated_indices": {"heads": 64, "width": 300, "rows": 5},
}
SUMMED_WEIGHTS: dict[str, Scenario] = {name: partial(_summed, **sizes) for name, sizes in _SIZES.items()}
SELECTED_LOGITS: dict[str, Scenario] = {
    name + "_deterministic" * deterministic: partial(_selected, deterministic=deterministic, **sizes)
    for name, sizes in _SIZES.items()
    for deterministic in (False, True)
}
