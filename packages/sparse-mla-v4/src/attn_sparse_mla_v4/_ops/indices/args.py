"""What the implementations receive. Each writes to the fields that are marked `Out`, and returns nothing."""

from typing import NamedTuple

from torch import Tensor

from attn_core.plugin import Description, Out


class SlotsArgs(NamedTuple):
    selection: Tensor
    block_table: Tensor
    sequences: Tensor
    out: Out
    page_size: int

    def describe(self) -> Description:
        return Description("entry_slots", (self.selection,))


class CombineArgs(NamedTuple):
    selection: Tensor
    counts: Tensor
    entry_starts: Tensor
    key_rows: Tensor
    positions: Tensor
    out: Out
    lengths: Out

    def describe(self) -> Description:
        return Description("combine_indices", (self.selection,))
