"""Where a step's tokens are read and written. The host works that out once, for all layers."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from attn_sparse_mla_v4._layer.config import V4Config, groups_in_entry
from attn_sparse_mla_v4._layer.pages import Pages, pages_for

# Attention is faster on bf16 rows. So many entries for each token, 1 KiB each, may be widened beforehand.
_WIDENED_ENTRIES, _FEWEST_TO_WIDEN = 32, 256


def ring_rows(needed: int, drafts: int) -> int:
    """A ring's spare rows let `drafts` tokens be rolled back, even after a short step that was abandoned."""
    return needed + 2 * drafts


def sent(x: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A host's tensor on the device, for which the host does not wait."""
    return x.to(device, dtype, non_blocking=True)


class Compression(NamedTuple):
    """For the layers of one ratio. Each has an element for each token."""

    state_slots: Tensor
    entry_slots: Tensor
    counts: Tensor
    """Of the entries that it may see."""


class Widening(NamedTuple):
    """The rows of one buffer, which holds the batch's sequences' entries and then the keys that it sees."""

    entry_slots: Tensor
    key_slots: Tensor
    entry_starts: Tensor
    key_rows: Tensor


class Run(NamedTuple):
    """Consecutive chunks that are equally long."""

    tokens: slice
    block_table: Tensor


@dataclass(frozen=True)
class Plan:
    positions: Tensor
    sequences: Tensor
    key_slots: Tensor
    """Where attention finds each token's key: in its ring if that has room to spare, or else behind the rings."""
    ring_slots: Tensor | None
    """In the second case, where the key then goes; -1 if a later one of its chunk takes that place."""
    window_slots: Tensor
    window_lengths: Tensor
    compressions: Mapping[int, Compression]
    widenings: Mapping[int, Widening]
    runs: tuple[Run, ...]
    longest: int
    """No sequence is longer."""


class Planner:
    """A captured graph goes on reading this one's buffers."""

    def __init__(
        self,
        config: V4Config,
        pages: Pages,
        block_table: Tensor,
        *,
        max_length: int,
        max_batch: int,
        drafts: int,
        quantize: bool,
    ) -> None:
        self._window, self._ratios = config.window, sorted(set(config.ratios))
        self._pages, self._block_table = pages, block_table
        self._max_length, self._drafts, self._quantize = max_length, drafts, quantize
        compressed = len(set(config.ratios) - {0})
        self._wide = block_table.new_zeros(4 + 2 * compressed, max_batch, dtype=torch.int64)
        self._narrow = block_table.new_zeros(2 + compressed, max_batch)
        self._window_slots = block_table.new_zeros(max_batch, config.window)
        self._tables = torch.zeros_like(block_table)

    def plan(self, spans: Mapping[int, tuple[int, int]]) -> Plan:
        """`spans` has the positions of each sequence's chunk, for which it has pages."""
        chunks = torch.tensor([(sequence, *span) for sequence, span in spans.items()], device="cpu")
        counts = chunks[:, 2] - chunks[:, 1]
        sequences, _, ends = chunks.repeat_interleave(counts, 0).T
        positions, is_short = _ranges(chunks[:, 1], counts), int(counts.max()) <= self._drafts + 1

        def in_ring(size: int) -> Tensor:
            return (sequences * size + positions % size).where(positions >= ends - size, -1)

        ring, total, ratios = ring_rows(self._window, self._drafts), len(positions), list(filter(None, self._ratios))
        own = in_ring(ring) if is_short else len(self._tables) * ring + torch.arange(total, device="cpu")
        key_slots, key_rows = self._keys(chunks, own)
        wide, narrow = [positions, sequences, own, in_ring(ring)], [(positions + 1).clamp(max=self._window), key_rows]
        for ratio in ratios:
            slots = self._pages.slots(sequences, positions // ratio, ratio).where(positions % ratio == ratio - 1, -1)
            wide += [in_ring(ring_rows(groups_in_entry(ratio) * ratio, self._drafts)), slots]
            narrow += [(positions + 1) // ratio]
        device = self._wide.device
        longs = self._wide[:, :total].copy_(sent(torch.stack(wide), device))
        ints = self._narrow[:, :total].copy_(sent(torch.stack(narrow), device))

        key_slots, back = sent(key_slots, device, torch.int32), torch.arange(self._window, device=device)
        window_slots = self._window_slots[:total].copy_(key_slots[(ints[1, :, None] - back).clamp(min=0)])
        self._tables[: len(chunks)] = self._block_table[sent(chunks[:, 0], device)]
        may_widen = self._quantize and not is_short and total >= _FEWEST_TO_WIDEN
        return Plan(
            longs[0],
            longs[1],
            longs[2],
            None if is_short else longs[3],
            window_slots,
            ints[0],
            {ratio: Compression(longs[4 + 2 * i], longs[5 + 2 * i], ints[2 + i]) for i, ratio in enumerate(ratios)},
            dict(self._widenings(chunks, key_slots, ints[1])) if may_widen else {},
            tuple(self._runs(spans, is_short)),
            self._max_length if is_short else int(ends.max()),
        )

    def _keys(self, chunks: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
        """The slots of all keys that the batch sees, in order; and which of those is each token's own."""
        (sequences, starts, ends), ring = chunks.T, ring_rows(self._window, self._drafts)
        firsts = (starts - self._window + 1).clamp(min=0)
        positions = _ranges(firsts, ends - firsts)
        slots = sequences.repeat_interleave(ends - firsts) * ring + positions % ring
        rows = (positions >= starts.repeat_interleave(ends - firsts)).nonzero()[:, 0]
        return slots.index_put_((rows,), own), rows

    def _widenings(self, chunks: Tensor, key_slots: Tensor, key_rows: Tensor) -> Iterator[tuple[int, Widening]]:
        (sequences, starts, ends), device = chunks.T, key_rows.device
        for ratio in self._ratios:
            counts = ends // ratio if ratio else ends * 0
            if (total := int(counts.sum())) <= _WIDENED_ENTRIES * len(key_rows):
                slots = self._pages.slots(sequences.repeat_interleave(counts), _ranges(counts * 0, counts), ratio or 1)
                firsts = (counts.cumsum(0) - counts).repeat_interleave(ends - starts)
                yield (
                    ratio,
                    Widening(sent(slots, device), key_slots, sent(firsts, device, torch.int32), key_rows + total),
                )

    def _runs(self, spans: Mapping[int, tuple[int, int]], is_short: bool) -> Iterator[Run]:
        chunk = token = 0
        for count, group in itertools.groupby(spans.values(), key=lambda span: span[1] - span[0]):
            ends = [end for _, end in group]
            table = self._tables[chunk : chunk + len(ends), : pages_for(self._max_length if is_short else max(ends))]
            yield Run(slice(token, token + count * len(ends)), table)
            chunk, token = chunk + len(ends), token + count * len(ends)


def _ranges(starts: Tensor, counts: Tensor) -> Tensor:
    """So many numbers from each start, one range after another."""
    offsets = (starts - (counts.cumsum(0) - counts)).repeat_interleave(counts)
    return offsets + torch.arange(len(offsets), device=starts.device)
