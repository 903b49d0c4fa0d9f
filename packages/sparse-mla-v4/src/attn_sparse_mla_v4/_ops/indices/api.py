"""`entry_slots` and `combine_indices`: from a selection to the indices of `sparse_mla`."""

import torch
from torch import Tensor

from attn_core.plugin import checks
from attn_sparse_mla_v4._ops.checker import Arguments, check_matrix, checked_indices, parts_of, run
from attn_sparse_mla_v4._ops.indices.args import CombineArgs, SlotsArgs, checked_table


def entry_slots(
    selection: Tensor,
    block_table: Tensor,
    *,
    page_size: int,
    sequences: Tensor | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """The slots of each token's selected entries, int32 [T, K]. What the table has no place for, such as -1, gives -1.

    Args:
        selection: int32 [T, K], counted within the token's own sequence.
        block_table: int32 [sequences, M], each sequence's pages.
        page_size: The entries of a page.
        sequences: int32 or int64 [T]: each token's row of the table. By default token t has row t.
        out: Is written and returned.
        backend: Pins a backend by name.
    """
    checked = Arguments("selection", selection, (torch.int32,))
    check_matrix("selection", selection)
    sequences = checked_table(checked, block_table, page_size, sequences, len(selection))
    out = checked_indices(out, len(selection), selection.shape[1], "selection", selection)
    run(SlotsArgs(selection, block_table, sequences, out, int(page_size)), backend, out.numel())
    return out


def combine_indices(
    selection: Tensor,
    *,
    counts: Tensor,
    entry_starts: Tensor,
    key_rows: Tensor,
    positions: Tensor,
    window: int = 128,
    out: tuple[Tensor, Tensor] | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's selected entries and then its window, as rows of one buffer.

    Args:
        selection: int32 [T, K], counted within the token's own sequence.
        counts: int32 [T]: how many of them are used. It is clamped to K.
        entry_starts: int32 [T]: the row of the sequence's first entry.
        key_rows: int32 [T]: the row of the token's own key. The earlier keys are in the rows before it.
        positions: int64 [T]. A token sees `min(position + 1, window)` keys.
        window: The most keys that a token sees.
        out: Tensors like the result.
        backend: Pins a backend by name.

    Returns:
        The `indices`, int32 [T, K + window] and padded with -1, and the `lengths` of an `attn_core.KVPool`.
    """
    checked = Arguments("selection", selection, (torch.int32,))
    check_matrix("selection", selection)
    tokens, named = len(selection), {"counts": counts, "entry_starts": entry_starts, "key_rows": key_rows}
    counts, entry_starts, key_rows = [checked.packed(name, x, torch.int32, (tokens,)) for name, x in named.items()]
    positions = checked.packed("positions", positions, torch.int64, (tokens,))
    checks.check_count("window", window, 1)
    indices, lengths = parts_of("out", out, 2)
    indices = checked_indices(indices, tokens, selection.shape[1] + window, "selection", selection)
    lengths = checked.out("out[1]", lengths, torch.int32, (tokens,), whole=True)
    run(CombineArgs(selection, counts, entry_starts, key_rows, positions, indices, lengths), backend, tokens)
    return indices, lengths
