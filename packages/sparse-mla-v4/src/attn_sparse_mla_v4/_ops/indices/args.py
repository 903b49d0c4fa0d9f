"""What the implementations receive. Each writes to the fields that are marked `Out`, and returns nothing."""

from typing import NamedTuple

import torch
from torch import Tensor

from attn_core.plugin import Description, Out, checks
from attn_sparse_mla_v4._ops.checker import Arguments


class SlotsArgs(NamedTuple):
    selection: Tensor
    block_table: Tensor
    sequences: Tensor | None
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


def checked_table(
    checked: Arguments, block_table: Tensor, page_size: int | None, sequences: Tensor | None, tokens: int
) -> Tensor | None:
    """Returns the sequences. Without them, the table has a row for each token."""
    shape = tokens if sequences is None else "sequences", "M"
    if not checked.tensor("block_table", block_table, torch.int32, shape).numel() and tokens:
        raise ValueError(f"block_table has shape {tuple(block_table.shape)}; it takes at least one element")
    checks.check_count("page_size", page_size, 1)
    return None if sequences is None else checked.packed("sequences", sequences, checks.INTEGERS, (tokens,))
