"""Values that would lose a sequence's tokens. On the host they raise, and on a device its results become NaN."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from attn_core import Sequences
from attn_core.plugin import checks


def outside(name: str, values: Tensor, low: int, high: int, used: Tensor | None = None) -> Tensor:
    """bool [B], for values [B] or [B, n]."""
    if checks.reads_contents(values):
        checks.check_range(name, values, low, high, True if used is None else used)
    is_bad = (values < low) | (values > high)
    is_bad = is_bad if used is None else is_bad & used
    return is_bad if is_bad.ndim == 1 else is_bad.any(1)


def missing_pages(name: str, table: Tensor, cache: Tensor, first: Tensor | int, end: Tensor) -> Tensor:
    """bool [B]: whether one of the keys `first:end` has no page. Entries for other keys may hold anything."""
    starts = torch.arange(table.shape[1], device=table.device)[:, None] * cache.shape[1]
    is_needed = (starts < end) & (starts + cache.shape[1] > first) & (end > first)
    return outside(name, table, 0, len(cache) - 1, is_needed.T)


def first_visible(keys: Tensor, queries: Tensor | int, left: int | None) -> Tensor | int:
    """The first key in the window of any query."""
    return 0 if left is None or left < 0 else keys - queries - min(left, 2**30)


def spoil(out: Tensor, lse: Tensor | None, is_bad: Tensor, q_offsets: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """With NaN in the sequences that are marked. The heads of the lse come before its tokens."""
    if q_offsets is None:
        rows = is_bad[:, None]
    else:
        tokens = torch.arange(len(out), dtype=torch.int32, device=out.device)
        rows = pad(is_bad, (0, 1))[torch.searchsorted(q_offsets[1:].contiguous(), tokens, right=True)]
    lse = None if lse is None else lse.masked_fill(rows[..., None, :], torch.nan)
    return out.masked_fill(rows[..., None, None], torch.nan), lse


def checked(
    out: Tensor, lse: Tensor | None, q: Tensor, k: Tensor, sequences: Sequences, left: int | None, table_name: str
) -> tuple[Tensor, Tensor | None]:
    """The results of a call on a padded or paged cache, to which a missing key is an error and not padding."""
    table, lengths, offsets = sequences.page_table, sequences.k_lengths, sequences.q_offsets
    room = k.shape[1] * (1 if table is None else table.shape[1])
    if lengths is None and table is not None:
        lengths = table.new_full(table.shape[:1], room)
    if lengths is None or sequences.k_offsets is not None:
        return out, lse
    is_bad = outside("the number of keys", lengths, 0, room)
    if table is not None:
        queries = q.shape[1] if offsets is None else offsets.diff()
        queries = queries if sequences.q_lengths is None else sequences.q_lengths
        is_bad |= missing_pages(table_name, table, k, first_visible(lengths, queries, left), lengths)
    return spoil(out, lse, is_bad, offsets)
