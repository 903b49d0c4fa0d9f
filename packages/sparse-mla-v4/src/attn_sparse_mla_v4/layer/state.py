"""What sequences keep between calls. The host does the bookkeeping, so a layer's call only reads device tensors.

Everything is addressed by position. Window keys and the compressors' inputs lie in one ring for each sequence, with
room for `drafts` more tokens than are needed, so a rollback is only a shorter length. Entries lie in shared pages.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from attn_core._ops import checks
from attn_core._ops.sparse_mla.arguments import check_count
from attn_sparse_mla_v4.layer.config import CSA, V4Config, groups_in_entry
from attn_sparse_mla_v4.layer.rows import Rows

PAGE_TOKENS = 256


@dataclass(frozen=True)
class Batch:
    """The tokens of one step, packed. Each tensor is int64, with an element for each token."""

    positions: Tensor
    sequences: Tensor
    chunk_starts: Tensor
    """The positions that the token's chunk spans."""
    chunk_ends: Tensor
    counts: tuple[int, ...]
    """The tokens of each chunk."""
    longest: int
    """No sequence is longer."""
    closing: Mapping[int, Tensor]
    """By ratio, the tokens that may complete an entry."""

    def runs(self) -> Iterator[tuple[slice, int]]:
        """The tokens of consecutive chunks that are equally long, and that length."""
        first = 0
        for count, chunks in itertools.groupby(self.counts):
            last = first + count * len(list(chunks))
            yield slice(first, last), count
            first = last

    def ring_slots(self, ring: Rows) -> Tensor:
        """Where each token is kept; -1 if a later one of its chunk takes that place."""
        size = ring.page_size
        return (self.sequences * size + self.positions % size).where(self.positions >= self.chunk_ends - size, -1)


@dataclass(frozen=True)
class Compressed:
    """One compressor's state."""

    tail: Rows
    """fp32 values and gates of the latest tokens."""
    entries: Rows


@dataclass(frozen=True)
class LayerState:
    ratio: int
    window: Rows
    """The sequences' rings, and then room for a batch's own keys."""
    compressed: tuple[Compressed, ...]
    """For attention if the layer has entries, and then for the indexer if it has one."""


class V4State:
    """The caches of all layers, for a fixed number of sequences. A method that raises has changed nothing."""

    def __init__(
        self, config: V4Config, *, sequences: int, pages: int, max_length: int, max_batch: int, drafts: int = 0,
        quantize: bool = True, dtype: torch.dtype = torch.bfloat16, device: torch.device | str = "cpu",
    ) -> None:  # fmt: skip
        for name, count in {
            "sequences": sequences,
            "pages": pages,
            "max_length": max_length,
            "max_batch": max_batch,
        }.items():
            check_count(name, count, 1)
        check_count("drafts", drafts, 0)
        check_quantize(config, quantize)
        self.config, self.quantize, self.dtype, self.device = config, quantize, dtype, torch.device(device)
        self.max_length, self.max_batch, self.drafts = max_length, max_batch, drafts
        self.lengths = [0] * sequences
        self._floors = [0] * sequences  # the shortest length to which each can be rolled back
        self._pages: list[list[int]] = [[] for _ in range(sequences)]
        self._users, self._free = [0] * pages, list(reversed(range(pages)))
        self.block_table = torch.zeros(sequences, -(-max_length // PAGE_TOKENS), dtype=torch.int32, device=device)
        # A captured graph goes on reading these addresses.
        self._tokens = torch.zeros(4, max_batch, dtype=torch.int64, device=device)
        self._token_numbers = torch.arange(max_batch, device=device)
        ropes = {config.rope(ratio) for ratio in config.ratios}
        self.cos_sin = {rope: rope.cos_sin(max_length, config.rope_dim, self.device) for rope in ropes}
        self.layers = [self._layer_state(ratio) for ratio in config.ratios]

    def _layer_state(self, ratio: int) -> LayerState:
        config, sequences, groups = self.config, len(self.lengths), groups_in_entry(ratio)

        def rows(pages: int, page_size: int, channels: int, layout: str) -> Rows:
            return Rows(pages, page_size, channels, layout if self.quantize else self.dtype, self.device)

        def compressed(channels: int, layout: str) -> Compressed:
            tail = Rows(sequences, groups * ratio + self.drafts, 2 * groups * channels, torch.float32, self.device)
            return Compressed(tail, rows(len(self._users), PAGE_TOKENS // ratio, channels, layout))

        ring = config.window + self.drafts
        window = rows(sequences + -(-self.max_batch // ring), ring, config.head_dim, "v4")
        kinds = [(config.head_dim, "v4")] * bool(ratio) + [(config.index_dim, "index-fp8")] * (ratio == CSA)
        return LayerState(ratio, window, tuple(compressed(*kind) for kind in kinds))

    def check_sequence(self, name: str, sequence: int) -> None:
        if not checks.is_int(sequence) or not 0 <= sequence < len(self.lengths):
            raise ValueError(f"{name} is {sequence!r}; it takes 0 to {len(self.lengths) - 1}")

    def entry_slots(self, sequences: Tensor, entries: Tensor, rows: Rows) -> Tensor:
        """An entry of -1 gives -1."""
        pages = self.block_table[sequences, entries.clamp(min=0) // rows.page_size]
        return (pages * rows.page_size + entries % rows.page_size).where(entries >= 0, -1)

    def advance(self, chunks: Mapping[int, int]) -> Batch:
        """Adds so many tokens to each sequence. Every layer must then be called with them, packed in this order.

        A batch lasts until the next one. One whose chunks have at most `drafts + 1` tokens can be captured in a
        CUDA graph, which then serves every later batch with the same counts.
        """
        for sequence, count in chunks.items():
            self.check_sequence("a sequence of chunks", sequence)
            check_count(f"chunks[{sequence}]", count, 1)
        if not 0 < (total := sum(chunks.values())) <= self.max_batch:
            raise ValueError(f"chunks has {total} tokens; it takes 1 to max_batch, {self.max_batch}")
        spans = {
            sequence: (self.lengths[sequence], self.lengths[sequence] + count) for sequence, count in chunks.items()
        }
        self.extend({sequence: end for sequence, (_, end) in spans.items()}, self.drafts)

        counts = torch.tensor(list(chunks.values()))
        by_chunk = torch.tensor([(sequence, *span) for sequence, span in spans.items()])
        positions = torch.cat([torch.arange(*span) for span in spans.values()])
        tokens = self._tokens[:, :total].copy_(torch.cat([positions[None], by_chunk.repeat_interleave(counts, 0).T]))
        ratios = set(filter(None, self.config.ratios))
        if max(chunks.values()) <= self.drafts + 1:
            longest, closing = self.max_length, dict.fromkeys(ratios, self._token_numbers[:total])
        else:
            longest = max(end for _, end in spans.values())
            closing = {ratio: ((positions + 1) % ratio == 0).nonzero()[:, 0].to(self.device) for ratio in ratios}
        return Batch(tokens[0], tokens[1], tokens[2], tokens[3], tuple(chunks.values()), longest, closing)

    def extend(self, lengths: Mapping[int, int], revocable: int) -> None:
        """Gives sequences pages of their own for their new tokens, of which the last `revocable` can be rolled back."""
        needed, users = 0, dict[int, int]()
        for sequence, length in lengths.items():
            if length > self.max_length:
                raise ValueError(
                    f"sequence {sequence} would have {length} tokens; "
                    f"the rope table ends at max_length, {self.max_length}"
                )
            needed += -(-length // PAGE_TOKENS) - len(self._pages[sequence])
            if self.lengths[sequence] % PAGE_TOKENS:
                last = self._pages[sequence][-1]
                users[last] = users.get(last, self._users[last]) - 1
                needed += users[last] > 0
        if needed > len(self._free):
            raise ValueError(f"the page pool is full: {needed} more pages are needed, and {len(self._free)} are free")

        for sequence, length in lengths.items():
            pages, before = self._pages[sequence], list(self._pages[sequence])
            if self.lengths[sequence] % PAGE_TOKENS and self._users[pages[-1]] > 1:
                pages[-1] = self._own_copy(pages[-1])
            pages += [self._take_page() for _ in range(len(pages), -(-length // PAGE_TOKENS))]
            if pages != before:
                self.block_table[sequence, : len(pages)] = torch.tensor(pages, dtype=torch.int32)
            self.lengths[sequence], self._floors[sequence] = length, max(self._floors[sequence], length - revocable)

    def _take_page(self) -> int:
        page = self._free.pop()
        self._users[page] = 1
        return page

    def _own_copy(self, shared: int) -> int:
        self._users[shared] -= 1
        page = self._take_page()
        for compressed in (each for layer in self.layers for each in layer.compressed):
            compressed.entries.cache[page] = compressed.entries.cache[shared]
        return page

    def roll_back(self, sequence: int, length: int) -> None:
        """Forgets the tokens from `length` on: up to `drafts` before the furthest that it has reached, or all."""
        self.check_sequence("sequence", sequence)
        lowest, highest = self._floors[sequence], self.lengths[sequence]
        if not checks.is_int(length) or not (length == 0 or lowest <= length <= highest):
            raise ValueError(f"length is {length!r}; sequence {sequence} takes 0, or {lowest} to {highest}")
        while len(self._pages[sequence]) > -(-length // PAGE_TOKENS):
            page = self._pages[sequence].pop()
            self._users[page] -= 1
            if not self._users[page]:
                self._free.append(page)
        self.lengths[sequence], self._floors[sequence] = length, min(lowest, length)

    def fork(self, source: int, target: int) -> None:
        """Replaces `target` by a continuation of `source`. They share the entries' pages until one writes to them."""
        self.check_sequence("source", source)
        self.check_sequence("target", target)
        if source == target:
            return
        self.roll_back(target, 0)
        self._pages[target] = list(self._pages[source])
        for page in self._pages[target]:
            self._users[page] += 1
        self.lengths[target], self._floors[target] = self.lengths[source], self._floors[source]
        self.block_table[target] = self.block_table[source]
        for layer in self.layers:
            for ring in (layer.window, *(each.tail for each in layer.compressed)):
                ring.cache[target] = ring.cache[source]


def check_quantize(config: V4Config, quantize: bool) -> None:
    checks.check_flag("quantize", quantize)
    sizes = config.head_dim, config.rope_dim, config.index_dim
    if quantize and sizes != (512, 64, 128):
        raise ValueError(f"quantize is True, which takes head, rope and index dims of (512, 64, 128), not {sizes}")
