"""Both ops in plain PyTorch."""

import torch

from attn_core.plugin import custom_op
from attn_sparse_mla_v4._ops.indices.args import CombineArgs, SlotsArgs


def pages_of(block_table: torch.Tensor, sequences: torch.Tensor, rows: torch.Tensor, page_size: int) -> torch.Tensor:
    """The page of each sequence's row, or -1 if the table has no place for it."""
    columns = rows.long() // page_size
    is_listed = (sequences >= 0) & (sequences < len(block_table)) & (columns >= 0) & (columns < block_table.shape[1])
    return block_table[sequences * is_listed, columns * is_listed].long().where(is_listed, -1)


def index_or_none(indices: torch.Tensor) -> torch.Tensor:
    return indices.where((indices >= 0) & (indices < 2**31), -1)


@custom_op("attn_sparse_mla_v4::reference_entry_slots", any_address=True)
def entry_slots(args: SlotsArgs) -> None:
    selection, block_table, sequences, out, page_size = args
    sequences = torch.arange(len(out), device=out.device) if sequences is None else sequences
    pages = pages_of(block_table, sequences[:, None], selection, page_size)
    out.copy_(index_or_none(pages * page_size + selection % page_size))


@custom_op("attn_sparse_mla_v4::reference_combine_indices", any_address=True)
def combine_indices(args: CombineArgs) -> None:
    selection, counts, entry_starts, key_rows, positions, out, lengths = args
    window, place = out.shape[1] - selection.shape[1], torch.arange(out.shape[1], device=out.device)
    entries = counts.clamp(0, selection.shape[1])[:, None]
    total = entries + positions.clamp(-1, window - 1)[:, None] + 1
    chosen = torch.nn.functional.pad(selection.long(), (0, window))
    of_entries = (entry_starts[:, None] + chosen).where(chosen >= 0, -1)
    of_keys = (key_rows[:, None] - (total - 1 - place)).where(place < total, -1)
    out.copy_(index_or_none(of_entries.where(place < entries, of_keys)))
    lengths.copy_(total[:, 0])
