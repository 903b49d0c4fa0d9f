"""What the implementations of the loss's two steps receive. No size is 0, and an index is a row's number or -1."""

from typing import NamedTuple

from torch import Tensor

from attn_core.plugin import Description, Rows


class SelectedArgs(NamedTuple):
    """For the indexer's logits of the selected keys: [T, M], and 0 where there is no key."""

    q: Rows
    keys: Rows
    weights: Tensor
    indices: Tensor
    deterministic: bool

    def describe(self) -> Description:
        inputs, features = (self.q, self.keys, self.weights), {"deterministic": self.deterministic}
        return Description("selected_logits", inputs, {"index_dim": self.q.shape[2]}, features)

    def empty_results(self) -> Tensor:
        return self.weights.new_empty(self.indices.shape)

    def empty_gradients(self) -> tuple[Tensor, Tensor, Tensor]:
        return (
            self.q.new_empty(self.q.shape),
            self.keys.new_empty(self.keys.shape),
            self.weights.new_empty(self.weights.shape),
        )


class SummedArgs(NamedTuple):
    """For attention's weights of the selected rows, summed over the heads: [T, M], and 0 where there is no row."""

    q: Rows
    rows: Rows
    indices: Tensor
    lse: Tensor
    scale: float

    def describe(self) -> Description:
        return Description("summed_weights", (self.q,), {"d_qk": self.q.shape[2]})

    def empty_results(self) -> Tensor:
        return self.lse.new_empty(self.indices.shape)
