"""Conformance scenarios of the backward: those of the forward with unquantised pools, against autograd in fp64."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from attn_core._ops.qkv_problem import judge
from attn_core._ops.sparse_mla import cases
from attn_core._ops.sparse_mla.backward import gradients
from attn_core._ops.sparse_mla.checker import Checker
from attn_core._ops.sparse_mla.problem import MlaProblem
from attn_core.plugin.conformance import Inputs, Scenario, require
from attn_core.plugin.softmax import working_dtype


@dataclass(frozen=True)
class BackwardProblem:
    forward: MlaProblem
    grad_out: Tensor
    deterministic: bool

    def launch(self, backend: str) -> list[Tensor]:
        q, options = self.forward.q, self.forward.options
        pools = [Checker(q, in_place=False).pool("kv", pool.argument) for pool in self.forward.pools]
        out, lse, _ = self.forward.exact()
        results, sink = (out.to(q.dtype), lse.to(working_dtype(q))), options.get("sink")
        settings = {"scale": options["scale"], "deterministic": self.deterministic, "backend": backend}
        grad_q, of_pools, grad_sink = gradients(q, pools, sink, results, self.grad_out, **settings)
        return [
            grad_q,
            torch.cat([each.flatten(0, 1) for each in of_pools]),
            *([] if grad_sink is None else [grad_sink]),
        ]

    def _by_autograd(self, dtype: torch.dtype) -> tuple[Tensor, ...]:
        """Dense attention, in which a row counts as often as it is listed."""
        pools, options = self.forward.pools, self.forward.options
        q, rows = (
            x.to(dtype, copy=True).requires_grad_() for x in (self.forward.q, torch.cat([x.rows for x in pools]))
        )
        sink = options.get("sink", torch.full(q.shape[1:2], -torch.inf, device=q.device)).clone().requires_grad_()
        times = torch.cat([pool.times_seen for pool in pools], dim=1)[:, None]
        logits = torch.cat(
            [q @ rows.T * options["scale"] + times.log(), sink.clamp(-1e4, 1e4).expand(len(q), -1)[..., None]], 2
        )
        out = logits.softmax(2)[..., :-1].to(dtype) @ rows[:, :512]
        return torch.autograd.grad(out, [q, rows, sink], self.grad_out.to(dtype))

    def check(self, backend: str) -> None:
        got, times = self.launch(backend), torch.cat([pool.times_seen for pool in self.forward.pools], dim=1)
        with torch.enable_grad():
            exact, plain = map(self._by_autograd, (torch.float64, self.forward.q.dtype))
        # The sink's gradient is a sum over the output, of which the backward has only the rounded values.
        if (sink := self.forward.options.get("sink")) is not None:
            out, lse, _ = self.forward.exact()
            deltas = (out.to(self.grad_out.dtype).double() * self.grad_out).sum(2)
            plain = *plain[:2], -((sink - lse).sigmoid() * deltas).nansum(0).float()
        for name, *each in zip(("dq", "dkv", "dsink"), got, exact, plain, strict=False):
            if each[0].numel():
                judge(name, *each)
        require(not got[0][~times.any(1)].any(), "dq is not exactly 0 where nothing is visible")
        require(not got[1][~times.any(0)].any(), "dkv is not exactly 0 for a row that nobody selected")
        if self.deterministic:
            require(all(map(torch.equal, got, self.launch(backend))), "the gradients do not repeat bit for bit")


def _backward(inputs: Inputs, scenario: Scenario, deterministic: bool) -> BackwardProblem:
    forward = scenario(inputs)
    if not isinstance(forward, MlaProblem):
        raise TypeError(f"scenario gives {forward!r}; it takes one of sparse_mla")
    return BackwardProblem(forward, inputs.normal(*forward.q.shape[:2], min(forward.q.shape[2], 512)), deterministic)


_BOTH_WAYS = ("heads_40", "heads_136", "invalid_indices", "lengths", "repeated_indices", "two_pools", "popular_rows")
_OTHERS = (
    "no_sink",
    "heads_1",
    "heads_64",
    "heads_128",
    "one_index",
    "no_index",
    "empty_pool",
    "strided",
)
SCENARIOS: dict[str, Scenario] = {
    **{
        name: partial(_backward, scenario=cases.SCENARIOS[name], deterministic=False)
        for name in (*_BOTH_WAYS, *_OTHERS)
    },
    **{
        f"{name}_deterministic": partial(_backward, scenario=cases.SCENARIOS[name], deterministic=True)
        for name in _BOTH_WAYS
    },
}
