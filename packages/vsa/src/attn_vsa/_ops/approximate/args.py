"""What an implementation of `approximate_attention` receives and returns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_core.plugin import Description

BLOCK = 64
LEVELS = 64
"""The densities at which a head's error is measured."""


class Approximation(NamedTuple):
    """What a call of `approximate_attention` chose. A later call on similar tensors may take it as its `state`."""

    density: Tensor
    """fp32 [B, H]: the share of the video's pairs of blocks that were computed exactly. It is 1 for a dense head."""
    error: Tensor
    """fp32 [B, H]: the relative L2 error of the video's rows, estimated from a sample of them."""
    order: Tensor
    """int32 [B, Hkv, video tokens]: each run of 64 is a block, of queries and of keys."""
    curves: Tensor
    """fp32 [B, H, 64]: the estimated error at rising densities."""

    @staticmethod
    def shapes(q: Tensor, k: Tensor, tokens: int) -> list[tuple[tuple[int, ...], torch.dtype]]:
        each_head, order = (q.shape[0], q.shape[2]), (q.shape[0], k.shape[2], tokens)
        return [*[(each_head, torch.float32)] * 2, (order, torch.int32), ((*each_head, LEVELS), torch.float32)]


Results = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


class ApproximateArgs(NamedTuple):
    """The results are the output and the fields of an `Approximation`, which are empty unless `with_state`."""

    q: Tensor
    k: Tensor
    v: Tensor
    max_error: float | None
    """Exactly one of this and `density` is given."""
    density: float | None
    grid: Sequence[int] | None
    prefix: int
    suffix: int
    prefix_lengths: Tensor | None
    suffix_lengths: Tensor | None
    scale: float
    order: Tensor | None = None
    """This and the next are those of a carried state."""
    curves: Tensor | None = None
    with_state: bool = False

    @property
    def video_tokens(self) -> int:
        return self.q.shape[1] - self.prefix - self.suffix

    def video(self, x: Tensor) -> Tensor:
        return x[:, self.prefix : x.shape[1] - self.suffix] if self.prefix or self.suffix else x

    def sample(self, number: int) -> "ApproximateArgs":
        """The same call for one sample of the batch."""
        if len(self.q) == 1:
            return self
        fields: list[Any] = [x[number : number + 1] if isinstance(x, Tensor) else x for x in self]
        return ApproximateArgs(*fields)

    def heads(self, of_q: slice, of_k: slice) -> "ApproximateArgs":
        """The same call for some KV heads, and their query heads."""
        own = self._replace(q=self.q[:, :, of_q], k=self.k[:, :, of_k], v=self.v[:, :, of_k])
        if self.order is None or self.curves is None:
            return own
        return own._replace(order=self.order[:, of_k], curves=self.curves[:, of_q])

    def describe(self) -> Description:
        return Description("approximate_attention", (self.q, self.k, self.v), {"head_dim": self.q.shape[3]})

    def empty_state(self) -> list[Tensor]:
        shapes = Approximation.shapes(self.q, self.k, self.video_tokens)
        return [self.q.new_empty(shape if self.with_state else 0, dtype=dtype) for shape, dtype in shapes]

    def empty_results(self) -> tuple[Tensor, ...]:
        return self.q.new_empty(self.q.shape), *self.empty_state()
