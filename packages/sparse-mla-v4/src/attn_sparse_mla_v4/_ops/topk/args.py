"""What the implementations receive. Each writes to the fields that are marked `Out`, and returns nothing."""

from typing import NamedTuple

from torch import Tensor

from attn_core.plugin import Description, Out


class TopkArgs(NamedTuple):
    logits: Tensor
    row_starts: Tensor | None
    row_ends: Tensor | None
    block_table: Tensor | None
    sequences: Tensor | None
    out: Out
    page_size: int
    ordered: bool

    def describe(self) -> Description:
        return Description("learned_topk", (self.logits,), {}, {"k_above_2048": self.out.shape[1] > 2048})
