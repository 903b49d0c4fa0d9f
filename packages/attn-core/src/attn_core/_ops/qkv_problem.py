"""The conformance problem of the ops that take q, k and v, judged against the reference and plain PyTorch."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attn_core._dispatch import choice, declarations
from attn_core.plugin.conformance import Inputs, require

# What FastVideo's tests allow: relative L2 errors, the share by which a norm may be off, and lse's largest error.
OUT_L2, GRADIENT_L2, GRADIENT_NORM, LSE_ERROR = 2e-2, 5e-2, 2e-2, 0.05
# Two fp32 computations in different orders differ by up to this share of the largest value.
FP32_NOISE = 2e-4


def laid_out(x: Tensor, layout: str) -> Tensor:
    """The same values as a view into a larger buffer of NaN."""
    batch, tokens, heads, dim = x.shape
    if layout == "heads_first":
        view = x.new_full((batch, heads, tokens + 3, dim), torch.nan)[:, :, 1:-2].transpose(1, 2)
    elif layout == "packed":
        view = x.new_full((batch, tokens, 3, heads, dim), torch.nan)[:, :, 1]
    elif layout == "misaligned":
        view = x.new_full((batch, tokens, heads, dim + 3), torch.nan)[..., 1:-2]
    else:
        view = x.new_full((batch + 2, tokens, heads, dim), torch.nan)[1:-1]
    return view.copy_(x)


@dataclass(frozen=True)
class QkvProblem:
    inputs: Inputs
    function: Callable[..., Any]
    qkv: list[Tensor]
    options: Mapping[str, Any]
    times_seen: Tensor
    """[B, H, Sq, Sk]: how often each key enters each query's softmax. It restates the options independently."""
    positions: Tensor | None = None
    """[B, Sq], for ALiBi: the key at which each query stands."""

    def plain(self, q: Tensor, k: Tensor, v: Tensor, kept: Tensor | None = None) -> Tensor:
        """Dense attention as one would write it in PyTorch, in the inputs' dtype throughout. Dropout spares `kept`."""
        k, v = (x.nan_to_num(0).repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
        scale = self.options.get("scale") or 1 / math.sqrt(q.shape[3])
        sees_any = self.times_seen.bool().any(-1, keepdim=True)
        bias = self.times_seen.float().log().where(sees_any, 0).to(q.dtype)
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * scale
        if cap := self.options.get("softcap"):
            scores = cap * (scores / cap).tanh()
        if (slopes := self.options.get("alibi_slopes")) is not None and self.positions is not None:
            distances = (self.positions[:, None, :, None] - torch.arange(k.shape[1], device=k.device)).abs()
            scores = scores - (slopes[..., None, None] * distances).to(q.dtype)
        if score_mod := self.options.get("score_mod"):
            scores = score_mod(
                scores, *torch.meshgrid(*(torch.arange(n, device=q.device) for n in scores.shape), indexing="ij")
            )
        logits = scores + bias
        if (sink := self.options.get("sink")) is not None:
            logits = torch.cat([logits, sink.to(q.dtype)[:, None, None].expand_as(logits[..., :1])], dim=3)
        weights = logits.softmax(-1)[..., : k.shape[1]] * sees_any
        if kept is not None:
            weights = weights * kept / (1 - self.options["dropout"])
        return torch.einsum("bhqk,bkhd->bqhd", weights, v)

    def _call(self, backend: str, with_lse: bool) -> Callable[..., Any]:
        function = partial(self.function, **self.options, return_lse=with_lse, backend=backend)
        return partial(_seeded, function) if self.options.get("dropout") else function

    def _accepts(self, backend: str, with_lse: bool, needs_grad: bool) -> bool:
        qkv = [x.detach().requires_grad_(needs_grad) for x in self.qkv]
        return choice.explain(self._call(backend, with_lse), *qkv).selected == backend

    def launch(self, backend: str) -> Tensor:
        return self._call(backend, False)(*self.qkv)

    def check(self, backend: str) -> None:
        """With the lse and the gradients, as far as the backend gives them."""
        with_lse, (q, _, v) = self._accepts(backend, True, False), self.qkv
        grad_out = self.inputs.normal(*q.shape[:3], v.shape[3]) if self._accepts(backend, with_lse, True) else None
        got = _results(self._call(backend, with_lse), self.qkv, grad_out)
        wide = [x.to(torch.float64 if q.dtype == torch.float32 else torch.float32) for x in self.qkv]
        exact = _results(self._call(declarations.REFERENCE, with_lse), wide, grad_out)
        if self.options.get("dropout"):
            plainly = partial(self.plain, kept=_kept(self, self._call(backend, with_lse), grad_out is not None))
            inferred, exact = got["out"], exact | _results(plainly, wide, grad_out)
        else:
            with torch.no_grad():  # inference may take another path
                plainly, inferred = partial(self.plain), self.launch(backend)
        plain = _results(plainly, self.qkv, grad_out)

        if with_lse:
            _judge_lse(got.pop("lse"), exact["lse"])
        for name, result in got.items():
            judge(name, result, exact[name], plain[name])
        judge("out", inferred, exact["out"], plain["out"])
        _judge_unseen(self, got)


def _results(function: Callable[..., Any], qkv: list[Tensor], grad_out: Tensor | None) -> dict[str, Tensor]:
    leaves = [x.detach().requires_grad_(grad_out is not None) for x in qkv]
    returned = function(*leaves)
    results = dict(zip(("out", "lse"), returned, strict=True)) if isinstance(returned, tuple) else {"out": returned}
    out, results["out"] = results["out"], results["out"].detach()
    if grad_out is not None:
        results |= zip(("dq", "dk", "dv"), torch.autograd.grad(out, leaves, grad_out.to(out.dtype)), strict=True)
    return results


def judge(name: str, got: Tensor, exact: Tensor, plain: Tensor) -> None:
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


def _judge_unseen(problem: QkvProblem, got: dict[str, Tensor]) -> None:
    seen = problem.times_seen.bool()
    blind = ~seen.any(3).transpose(1, 2)
    unseen = ~seen.unflatten(1, (problem.qkv[1].shape[2], -1)).flatten(2, 3).any(2).transpose(1, 2)
    for name, rows in (("out", blind), ("dq", blind), ("dk", unseen), ("dv", unseen)):
        if name in got:
            require(not got[name][rows].any(), f"{name} is not exactly 0 where nothing is visible")


def _seeded(function: Callable[..., Any], *qkv: Tensor) -> Any:
    with torch.random.fork_rng([qkv[0].device] if qkv[0].is_cuda else []):
        torch.manual_seed(0)
        return function(*qkv)


def _kept(problem: QkvProblem, function: Callable[..., Any], needs_grad: bool) -> Tensor:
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
