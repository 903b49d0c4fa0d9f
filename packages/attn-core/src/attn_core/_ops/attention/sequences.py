"""Sequences of unlike length: packed, padded or paged."""

from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import torch
from torch import Tensor

from attn_core.plugin import checks


@dataclass(frozen=True, kw_only=True)
class Sequences:
    """Where each of B sequences has its tokens. The tensors are int32. A rule then uses that sequence's own Sq and Sk.

    Offsets and lengths are clamped to the tokens that there are. A query that no sequence uses sees nothing.
    """

    q_offsets: Tensor | None = None
    """[B + 1], rising from 0. q is then packed, [T, H, D], and so are the results."""
    k_offsets: Tensor | None = None
    """Likewise for k and v."""
    q_lengths: Tensor | None = None
    """[B]: only so many first queries are used."""
    k_lengths: Tensor | None = None
    """[B]: only so many first keys are used, and the others are never read."""
    k_starts: Tensor | None = None
    """[B]: of those, so many first ones are padding."""
    page_table: Tensor | None = None
    """[B, M]. k and v are then [pages, P, Hkv, D], and key j is row j % P of page `page_table[b, j // P]`. A page out
    of range is ignored."""
    longest: int | None = None
    """A promise that no sequence has more queries or keys. It saves some backends from launching idle blocks, and
    there the rows of a longer sequence are NaN."""


def layout_of(sequences: Sequences | None) -> str:
    if sequences is None or sequences.page_table is not None:
        return "dense" if sequences is None else "paged"
    cuts = (sequences.q_lengths, sequences.k_lengths, sequences.k_starts)
    is_packed = sequences.q_offsets is not None and sequences.k_offsets is not None and all(x is None for x in cuts)
    return "packed" if is_packed else "padded"


def mean_lengths(sequences: Sequences | None, q: Tensor, k: Tensor, batch: int) -> tuple[int, int]:
    """The room for a sequence's queries and keys."""
    if sequences is None:
        return q.shape[1], k.shape[1]
    queries = q.shape[1] if sequences.q_offsets is None else (q.shape[1] + batch - 1) // batch
    keys = k.shape[1] if sequences.k_offsets is None else (k.shape[1] + batch - 1) // batch
    return queries, keys if sequences.page_table is None else keys * sequences.page_table.shape[1]


def with_batch_axis(name: str, x: Tensor, offsets: Tensor | None) -> Tensor:
    if offsets is None or not isinstance(x, Tensor):
        return x
    if x.ndim != 3:
        raise ValueError(f"{name} has shape {tuple(x.shape)}; with offsets it takes [tokens, heads, head_dim]")
    return x[None]


def checked_sequences(sequences: Sequences, q: Tensor, k: Tensor) -> tuple[Sequences, int]:
    """With contiguous tensors, and the number of sequences. Packed q and k have a batch of 1 here."""
    given = {field.name: x for field in fields(sequences) if (x := getattr(sequences, field.name)) is not None}
    longest = given.pop("longest", None)
    if longest is not None and not (checks.is_int(longest) and longest >= 0):
        raise ValueError(f"sequences.longest is {longest!r}; it takes a number of tokens, or None")
    for name, x in given.items():
        checks.check_tensor(f"sequences.{name}", x, (torch.int32,), q.device)
    table = sequences.page_table
    batch = len(q) if sequences.q_offsets is None else max(sequences.q_offsets.numel() - 1, 1)
    if table is not None and sequences.k_offsets is not None:
        raise ValueError("sequences has both page_table and k_offsets; it takes only one of them")
    if table is None and sequences.k_offsets is None and len(k) != batch:
        raise ValueError(f"k has shape {tuple(k.shape)}; it takes a batch of {batch}, one for each sequence")
    for name, x in given.items():
        wanted = (batch, *x.shape[-1:]) if name == "page_table" else (batch + int(name.endswith("offsets")),)
        if x.shape != wanted or (name == "page_table" and x.ndim != 2):
            raise ValueError(f"sequences.{name} has shape {tuple(x.shape)}; for {batch} sequences it takes {wanted}")
        if name != "page_table" and checks.reads_contents(x):
            most = q.shape[1] if name[0] == "q" else k.shape[1] * (1 if table is None else table.shape[1])
            checks.check_range(f"sequences.{name}", x, 0, most)
            if name.endswith("offsets"):
                checks.check_range(f"sequences.{name}", x[:1], 0, 0)
                promise = "" if longest is None else f"with longest={longest}, "
                checks.check_range(
                    f"{promise}a step of sequences.{name}", x.diff(), 0, most if longest is None else longest
                )
    return replace(sequences, **{name: x.contiguous() for name, x in given.items()}), batch


class Tokens(NamedTuple):
    """About each token of a [B, S] tensor."""

    sequence: Tensor
    index: Tensor  # type: ignore[assignment]
    length: Tensor
    """Of its sequence. The token is used if its index is from 0 and below this."""

    @property
    def is_used(self) -> Tensor:
        return (self.index >= 0) & (self.index < self.length)


def tokens_of(x: Tensor, offsets: Tensor | None, lengths: Tensor | None, starts: Tensor | None) -> Tokens:
    batch, count = x.shape[:2]
    place = torch.arange(count, device=x.device).expand(batch, -1)
    if offsets is None:
        sequence, first, length = (
            torch.arange(batch, device=x.device)[:, None].expand(-1, count),
            0 * place,
            count + 0 * place,
        )
    else:
        bounds = offsets.long().clamp(0, count)
        sequence = (torch.searchsorted(bounds, place.contiguous(), right=True) - 1).clamp(0, len(bounds) - 2)
        first, length = bounds[sequence], bounds.diff()[sequence]
    if lengths is not None:
        length = length.minimum(lengths[sequence])
    skipped = 0 if starts is None else starts[sequence].clamp(min=0)
    return Tokens(sequence, place - first - skipped, length - skipped)


def laid_out(
    q: Tensor, k: Tensor, v: Tensor, sequences: Sequences
) -> tuple[Tensor, Tensor, Tensor, Tokens, Tokens, Tensor]:
    """With one batch for all three, and zeros for the keys that are not used. The last result tells which are."""
    is_there = torch.ones(k.shape[:2], dtype=torch.bool, device=k.device)
    if (table := sequences.page_table) is not None:
        is_page = (table >= 0) & (table < len(k))
        k, v, is_there = (x[table * is_page].flatten(1, 2) for x in (k, v, is_there))
        is_there = is_there & is_page.repeat_interleave(k.shape[1] // table.shape[1], dim=1)
    queries = tokens_of(q, sequences.q_offsets, sequences.q_lengths, None)
    keys = tokens_of(k, sequences.k_offsets, sequences.k_lengths, sequences.k_starts)
    is_used = is_there & keys.is_used
    q, k, v = (x.where(used[..., None, None], 0) for x, used in ((q, queries.is_used), (k, is_used), (v, is_used)))
    if len(q) != len(k):
        q, k, v, is_used = (x.flatten(0, 1)[None] for x in (q, k, v, is_used))
        queries, keys = (Tokens(*(x.reshape(1, -1) for x in tokens)) for tokens in (queries, keys))
    return q, k, v, queries, keys, is_used
