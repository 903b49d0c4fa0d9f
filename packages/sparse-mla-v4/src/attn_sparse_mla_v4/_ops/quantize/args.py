"""What the implementations receive. Each writes to the fields that are marked `Out`, and returns nothing."""

from typing import NamedTuple

from torch import Tensor

from attn_core.plugin import Description, Out, OutRows, Rows
from attn_sparse_mla_v4._ops.checker import rope_dim

WIDEST_NORM = 2048  # of the kernels


class QuantizeArgs(NamedTuple):
    x: Rows
    gain: Rows | None
    positions: Tensor | None
    cos_sin: Rows | None
    values: OutRows
    scales: Out
    unquantized: OutRows | None
    eps: float

    def describe(self) -> Description:
        is_wide = self.gain is not None and self.x.shape[-1] > WIDEST_NORM
        return Description("quantize", (self.x,), {"rope_dim": rope_dim(self.cos_sin)}, {"norm_above_2048": is_wide})


class QueriesArgs(NamedTuple):
    q: Rows
    weights: Tensor
    positions: Tensor | None
    cos_sin: Rows | None
    codes: OutRows
    scales: Out | None
    scaled_weights: Out
    scale: float
    hadamard: bool

    def describe(self) -> Description:
        return Description("index_queries", (self.q,), {"rope_dim": rope_dim(self.cos_sin)})
