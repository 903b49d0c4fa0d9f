"""One list of indices into a buffer that holds both entries and window keys."""

import torch
from torch import Tensor

from attn_core._ops.sparse_mla.arguments import check_count
from attn_sparse_mla_v4.stages.arguments import Arguments, check_matrix, parts_of
from attn_sparse_mla_v4.stages.indices.slots import index_or_none
from attn_sparse_mla_v4.stages.registration import Stage
from attn_sparse_mla_v4.stages.topk.op import checked_out


def _reference(
    selection: Tensor, counts: Tensor, entry_starts: Tensor, key_rows: Tensor, positions: Tensor, out: Tensor,
    lengths: Tensor,
) -> None:  # fmt: skip
    window, place = out.shape[1] - selection.shape[1], torch.arange(out.shape[1], device=out.device)
    entries = counts.clamp(0, selection.shape[1])[:, None]
    total = entries + positions.clamp(-1, window - 1)[:, None] + 1
    chosen = torch.nn.functional.pad(selection.long(), (0, window))
    of_entries = (entry_starts[:, None] + chosen).where(chosen >= 0, -1)
    of_keys = (key_rows[:, None] - (total - 1 - place)).where(place < total, -1)
    out.copy_(index_or_none(of_entries.where(place < entries, of_keys)))
    lengths.copy_(total[:, 0])


COMBINE_INDICES = Stage("combine_indices", _reference, writes=("out", "lengths"))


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
    lists = [checked.packed(name, x, torch.int32, (tokens,)) for name, x in named.items()]
    positions = checked.packed("positions", positions, torch.int64, (tokens,))
    check_count("window", window, 1)
    indices, lengths = parts_of("out", out, 2)
    indices = checked_out(indices, tokens, selection.shape[1] + window, "selection", selection)
    lengths = checked.out("out[1]", lengths, torch.int32, (tokens,), whole=True)
    forward = COMBINE_INDICES.resolve(selection, backend)
    if tokens:
        forward(selection, *lists, positions, indices, lengths)
    return indices, lengths
