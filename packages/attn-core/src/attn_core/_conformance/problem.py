"""The pieces from which a conformance scenario is made."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor


@dataclass(frozen=True)
class Inputs:
    """Draws the same values on every device."""

    device: torch.device
    dtype: torch.dtype
    dims: Mapping[str, int]
    generator: torch.Generator

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device, self.dtype)

    def gain(self, wanted: float) -> float:
        """A factor for q and k. At 16, lse nears 1000, whose fp32 rounding is too coarse for fp32 gradients."""
        return min(wanted, 4) if self.dtype == torch.float32 else wanted

    def qkv(self, batch: int, queries: int, keys: int, heads: int, kv_heads: int) -> list[Tensor]:
        shapes = [(queries, heads), (keys, kv_heads), (keys, kv_heads)]
        return [self.normal(batch, *shape, self.dims["head_dim"]) for shape in shapes]


def require(condition: bool | Tensor, message: str) -> None:
    if not condition:
        raise AssertionError(message)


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
class Problem:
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


class SelfChecking(Protocol):
    """A problem of an op that does not take q, k and v."""

    def launch(self, backend: str) -> Any: ...

    def check(self, backend: str) -> None: ...


Scenario = Callable[[Inputs], Problem | SelfChecking]
