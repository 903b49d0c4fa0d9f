"""Entries' places in a paged cache."""

import torch
from torch import Tensor

from attn_core._ops.sparse_mla.arguments import check_count
from attn_sparse_mla_v4.stages.arguments import INTEGERS, Arguments, check_matrix
from attn_sparse_mla_v4.stages.registration import Stage
from attn_sparse_mla_v4.stages.topk.op import checked_out


def pages_of(block_table: Tensor, sequences: Tensor, rows: Tensor, page_size: int) -> Tensor:
    """The page of each sequence's row, or -1 if the table has no place for it."""
    columns = rows.long() // page_size
    is_listed = (sequences >= 0) & (sequences < len(block_table)) & (columns >= 0) & (columns < block_table.shape[1])
    return block_table[sequences * is_listed, columns * is_listed].long().where(is_listed, -1)


def index_or_none(indices: Tensor) -> Tensor:
    return indices.where((indices >= 0) & (indices < 2**31), -1)


def _reference(selection: Tensor, block_table: Tensor, sequences: Tensor, out: Tensor, page_size: int) -> None:
    pages = pages_of(block_table, sequences[:, None], selection, page_size)
    out.copy_(index_or_none(pages * page_size + selection % page_size))


ENTRY_SLOTS = Stage("entry_slots", _reference, writes=("out",))


def entry_slots(
    selection: Tensor,
    block_table: Tensor,
    *,
    sequences: Tensor,
    page_size: int,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """The slots of each token's selected entries, int32 [T, K]. What the table has no place for, such as -1, gives -1.

    Args:
        selection: int32 [T, K], counted within the token's own sequence.
        block_table: int32 [sequences, M], each sequence's pages.
        sequences: int32 or int64 [T]: each token's row of the table.
        page_size: The entries of a page.
        out: Is written and returned.
        backend: Pins a backend by name.
    """
    checked = Arguments("selection", selection, (torch.int32,))
    check_matrix("selection", selection)
    if not checked.tensor("block_table", block_table, torch.int32, ("sequences", "M")).numel():
        raise ValueError(f"block_table has shape {tuple(block_table.shape)}; it takes at least one element")
    sequences = checked.packed("sequences", sequences, INTEGERS, (len(selection),))
    check_count("page_size", page_size, 1)
    out = checked_out(out, len(selection), selection.shape[1], "selection", selection)
    forward = ENTRY_SLOTS.resolve(selection, backend)
    if out.numel():
        forward(selection, block_table, sequences, out, int(page_size))
    return out
