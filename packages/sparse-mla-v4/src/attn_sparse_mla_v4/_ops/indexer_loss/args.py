"""What the implementations of the loss's two steps receive.

No size is 0. A call has either `indices`, contiguous [T, M], each a row's number or -1, and results of that shape.
Or it has `ranges`, contiguous [T, 2], each a start and an end from 0 to N, and results [T, N].
"""

from typing import NamedTuple, cast

import torch
from torch import Tensor

from attn_core.plugin import Description, Rows

NO_LOGIT = -1e30  # finite, so that a query without keys has a softmax


def indices_of(args: "SelectedArgs | SummedArgs", queries: slice) -> Tensor:
    """A range gives each of its rows in that row's column."""
    if args.ranges is None:
        return cast("Tensor", args.indices)[queries]
    columns, ranges = torch.arange(len(args[1]), device=args.q.device), args.ranges[queries]
    return columns.where((columns >= ranges[:, :1]) & (columns < ranges[:, 1:]), -1)


def _shape(indices: Tensor | None, q: Tensor, rows: Tensor) -> tuple[int, int]:
    return len(q), len(rows) if indices is None else indices.shape[1]


class SelectedArgs(NamedTuple):
    """For the indexer's logits of the selected keys, and NO_LOGIT where there is no key."""

    q: Rows
    keys: Rows
    weights: Tensor
    indices: Tensor | None
    ranges: Tensor | None
    deterministic: bool

    def describe(self) -> Description:
        inputs, features = (self.q, self.keys, self.weights), {"deterministic": self.deterministic}
        return Description("selected_logits", inputs, {"index_dim": self.q.shape[2]}, features)

    def empty_results(self) -> Tensor:
        return self.weights.new_empty(_shape(self.indices, self.q, self.keys))

    def empty_gradients(self) -> tuple[Tensor, Tensor, Tensor]:
        return (
            self.q.new_empty(self.q.shape),
            self.keys.new_empty(self.keys.shape),
            self.weights.new_empty(self.weights.shape),
        )


class SummedArgs(NamedTuple):
    """For attention's weights of the selected rows, summed over the heads, and 0 where there is no row."""

    q: Rows
    rows: Rows
    indices: Tensor | None
    ranges: Tensor | None
    lse: Tensor
    scale: float

    def describe(self) -> Description:
        return Description("summed_weights", (self.q,), {"d_qk": self.q.shape[2]})

    def empty_results(self) -> Tensor:
        return self.lse.new_empty(_shape(self.indices, self.q, self.rows))
