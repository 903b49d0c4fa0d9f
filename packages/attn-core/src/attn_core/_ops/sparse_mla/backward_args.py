"""What an implementation of `sparse_mla`'s backward receives."""

from typing import NamedTuple

import torch
from torch import Tensor

from attn_core.plugin import Description, Out, OutRows, Rows


class Demand(NamedTuple):
    """All that the choice of the backward depends on. It is made during the forward, whose pins then hold."""

    q: Tensor
    deterministic: bool

    def describe(self) -> Description:
        features = {"deterministic": self.deterministic}
        return Description("sparse_mla_backward", (self.q,), {"d_qk": self.q.shape[2]}, features)


class SparseMlaBackwardArgs(NamedTuple):
    """The pools of a call are joined into one. An implementation writes every element of the gradients."""

    q: Rows
    """[T, H, D], none of them 0."""
    rows: Rows
    """[N, D]. One that no query selects may hold anything."""
    indices: Tensor
    """[T, M], contiguous. Each is a row's number or -1."""
    lengths: Tensor
    """[T]. The indices from there on are -1."""
    sink: Tensor | None
    out: Rows
    lse: Tensor
    """Contiguous, and without the sink."""
    grad_out: Rows
    grad_q: OutRows
    grad_rows: OutRows
    grad_sink: Out | None
    scale: float
    deterministic: bool

    def describe(self) -> Description:
        return Demand(self.q, self.deterministic).describe()

    def denominators(self) -> Tensor:
        """[T, H]: a row's weight is exp(score - denominator). Where nothing is visible, that is +inf."""
        total = self.lse if self.sink is None else torch.logaddexp(self.lse, self.sink)
        return total.where(self.lse != -torch.inf, torch.inf)

    def write_grad_sink(self, deltas: Tensor) -> None:
        """`deltas` [T, H] are the sums of out x grad_out over the channels."""
        if self.sink is not None and self.grad_sink is not None:
            share = (self.sink - self.lse).sigmoid().where(self.lse != -torch.inf, 0)
            self.grad_sink.copy_(-(share * deltas).sum(0))
