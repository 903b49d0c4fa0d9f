"""What sequences keep between calls. The host does the bookkeeping, so a layer's call only reads device tensors.

Everything is addressed by position. Window keys and the compressors' inputs lie in one ring for each sequence, with
rows to spare, so a rollback is only a shorter length. Entries lie in shared pages.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from attn_core.plugin import checks
from attn_sparse_mla_v4._layer.config import CSA, V4Config, check_config, groups_in_entry
from attn_sparse_mla_v4._layer.pages import PAGE_TOKENS, Pages
from attn_sparse_mla_v4._layer.plan import Planner, ring_rows, sent
from attn_sparse_mla_v4._layer.progress import Call, Origin, Progress
from attn_sparse_mla_v4._layer.rows import Rows


class Compressed(NamedTuple):
    """One compressor's state."""

    tail: Rows
    """fp32 values and gates of the latest tokens."""
    entries: Rows


class LayerState(NamedTuple):
    ratio: int
    window: Rows
    """The sequences' rings, and then room for a batch's own keys."""
    compressed: tuple[Compressed, ...]
    """For attention if the layer has entries, and then for the indexer if it has one."""


class Memory:
    """A state's tensors."""

    def __init__(
        self,
        config: V4Config,
        sequences: int,
        pages: int,
        max_length: int,
        max_batch: int,
        drafts: int,
        kinds: tuple[str, str] | tuple[torch.dtype, torch.dtype],
        device: torch.device,
    ) -> None:
        def compressed(ratio: int, channels: int, kind: str | torch.dtype) -> Compressed:
            groups = groups_in_entry(ratio)
            tail = Rows(sequences, ring_rows(groups * ratio, drafts), 2 * groups * channels, torch.float32, device)
            return Compressed(tail, Rows(pages, PAGE_TOKENS // ratio, channels, kind, device))

        def layer(ratio: int) -> LayerState:
            ring = ring_rows(config.window, drafts)
            window = Rows(sequences + -(-max_batch // ring), ring, config.head_dim, kinds[0], device)
            parts = [(config.head_dim, kinds[0])] * bool(ratio) + [(config.index_dim, kinds[1])] * (ratio == CSA)
            return LayerState(ratio, window, tuple(compressed(ratio, *part) for part in parts))

        self.layers = [layer(ratio) for ratio in config.ratios]
        self.block_table = torch.zeros(sequences, -(-max_length // PAGE_TOKENS), dtype=torch.int32, device=device)
        # As a block table: every position of a sequence is in its one page.
        self.ring_table = torch.arange(sequences, dtype=torch.int32, device=device)[:, None].expand(-1, max_length)
        self.all_entries = torch.arange(max_length // CSA, dtype=torch.int32, device=device)
        ropes = {config.rope(ratio) for ratio in config.ratios}
        self.cos_sin = {rope: rope.cos_sin(max_length, config.rope_dim, device) for rope in ropes}


class V4State:
    """The caches of all layers, for a fixed number of sequences. A method that raises has changed nothing.

    Args:
        config: The model's.
        sequences: They are numbered from 0, and start empty.
        pages: All sequences draw on these. A page holds the entries of 256 tokens.
        max_length: The most tokens of one sequence.
        max_batch: The most tokens of one step.
        drafts: So many tokens can be rolled back.
        quantize: Keys and entries are kept in FP8. Otherwise they stay in `dtype`.
        mxfp4: With `quantize`, the indexer's queries and keys are MXFP4.
        hadamard: With `quantize`, those two first go through the Walsh-Hadamard transform.
        graphs: On a GPU, the layers replay a short step from a CUDA graph once they have served its like.
        dtype: Of the layers' input.
        device: Where the caches are.
    """

    def __init__(
        self,
        config: V4Config,
        *,
        sequences: int,
        pages: int,
        max_length: int,
        max_batch: int,
        drafts: int = 0,
        quantize: bool = True,
        mxfp4: bool = False,
        hadamard: bool = False,
        graphs: bool = True,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str = "cpu",
    ) -> None:
        check_config(config, dtype)
        sizes = {"sequences": sequences, "pages": pages, "max_length": max_length, "max_batch": max_batch}
        for name, count in sizes.items():
            checks.check_count(name, count, 1)
        checks.check_count("drafts", drafts, 0)
        check_quantize(config, quantize)
        for name, flag in (("mxfp4", mxfp4), ("hadamard", hadamard)):
            checks.check_flag(name, flag)
            if flag and not quantize:
                raise ValueError(f"{name} is True, which takes quantize=True")
        checks.check_flag("graphs", graphs)
        self.config, self.max_length, self.max_batch, self._graphs = config, max_length, max_batch, graphs
        self._drafts, self._quantize, self._mxfp4, self._hadamard, self._dtype = (
            drafts,
            quantize,
            mxfp4,
            hadamard,
            dtype,
        )
        self._pages = Pages(sequences, pages, max_length)
        self._floors = [0] * sequences  # the shortest length to which each can be rolled back
        self._missed_by = [frozenset[int]()] * sequences
        kinds = ("v4", "index-mxfp4" if mxfp4 else "index-fp8") if quantize else (dtype, dtype)
        self._memory = Memory(config, sequences, pages, max_length, max_batch, drafts, kinds, torch.device(device))
        self._planner = Planner(
            config,
            self._pages,
            self._memory.block_table,
            max_length=max_length,
            max_batch=max_batch,
            drafts=drafts,
            quantize=quantize,
        )
        self._calls = [
            Call([layer.window.cache, *(each.tail.cache for each in layer.compressed)]) for layer in self._memory.layers
        ]
        self._progress: Progress | None = None

    @property
    def lengths(self) -> list[int]:
        """The tokens of each sequence."""
        return list(self._pages.lengths)

    @property
    def free_pages(self) -> int:
        return self._pages.free

    def advance(self, chunks: Mapping[int, int]) -> None:
        """Adds so many tokens to each sequence. Every layer must then be called with them, packed in this order.

        A layer's call can be repeated. Until the last has returned, the step can only be finished or abandoned.

        If no chunk has more than `drafts + 1` tokens, those calls can be captured in a CUDA graph. It then serves
        every later step with the same counts.
        """
        # A handler that abandons this step, because it was refused, must not undo the one before.
        if self._progress and not self._progress.left():
            self._progress.can_be_abandoned = False
        if not isinstance(chunks, Mapping):
            raise TypeError(f"chunks has type {type(chunks).__name__}; it takes a mapping from sequences to counts")
        for sequence, count in chunks.items():
            self._check_sequence("a sequence of chunks", sequence)
            checks.check_count(f"chunks[{sequence}]", count, 1)
        if not 0 < (total := sum(chunks.values())) <= self.max_batch:
            raise ValueError(f"chunks has {total} tokens; it takes 1 to max_batch, {self.max_batch}")
        left_out, lengths = self._check_step_is_over(), self._pages.lengths
        spans = {sequence: (lengths[sequence], lengths[sequence] + count) for sequence, count in chunks.items()}
        floors = {sequence: self._floors[sequence] for sequence in chunks}
        self._extend({sequence: end for sequence, (_, end) in spans.items()}, self._drafts)
        self._close_step(left_out)
        origins = {each: Origin(start, floors[each], self._missed_by[each]) for each, (start, _) in spans.items()}
        long = [sequence for sequence, count in chunks.items() if count > self._drafts + 1]
        try:
            self._progress = Progress(self._planner.plan(spans), self._calls, origins, long)
        except BaseException:
            self._return_to(origins)
            raise

    def abandon(self) -> None:
        """Undoes the latest `advance`, however many layers have been called. Without a step, it does nothing."""
        if self._progress and self._progress.can_be_abandoned:
            for layer in range(len(self._calls)):
                self._progress.restore(layer)
            self._return_to(self._progress.origins)
            self._progress = None

    def roll_back(self, sequence: int, length: int) -> None:
        """Forgets the tokens from `length` on: up to `drafts` before the furthest that it has reached, or all."""
        self._check_sequence("sequence", sequence)
        lowest, highest = self._floors[sequence], self._pages.lengths[sequence]
        if not checks.is_int(length) or not (length == 0 or lowest <= length <= highest):
            raise ValueError(f"length is {length!r}; sequence {sequence} takes 0, or {lowest} to {highest}")
        if length:
            self._settle(sequence)
        else:
            self._missed_by[sequence] = frozenset()
            if self._progress:  # it goes on for its other sequences
                self._progress.origins.pop(sequence, None)
                self._progress = self._progress if self._progress.origins else None
        self._pages.shrink(sequence, length)
        self._floors[sequence] = min(lowest, length)

    def fork(self, source: int, target: int) -> None:
        """Replaces `target` by a continuation of `source`. They share the entries' pages until one writes to them."""
        self._check_sequence("source", source)
        self._check_sequence("target", target)
        if source == target:
            return
        self._settle(source, target)
        self._pages.share(source, target)
        self._floors[target], self._missed_by[target] = self._floors[source], self._missed_by[source]
        self._memory.block_table[target] = self._memory.block_table[source]
        for ring in (ring for call in self._calls for ring in call.rings):
            ring[target] = ring[source]

    def _current(self) -> Progress:
        if self._progress is None:
            raise ValueError("state has no step under way; call its advance() first")
        return self._progress

    def _check_step_is_over(self) -> frozenset[int]:
        return self._progress.check_is_over() if self._progress else frozenset()

    def _close_step(self, left_out: frozenset[int]) -> None:
        for sequence in self._progress.origins if self._progress else ():
            self._missed_by[sequence] |= left_out
        self._progress = None

    def _settle(self, *sequences: int) -> None:
        """Ends the step if it has one of the sequences."""
        if self._progress and not self._progress.sequences.isdisjoint(sequences):
            self._close_step(self._progress.check_is_over())

    def _return_to(self, origins: Mapping[int, Origin]) -> None:
        for sequence, origin in origins.items():
            self._pages.shrink(sequence, origin.length)
            self._floors[sequence] = origin.floor

    def _check_sequence(self, name: str, sequence: int) -> None:
        if not checks.is_int(sequence) or not 0 <= sequence < len(self._floors):
            raise ValueError(f"{name} is {sequence!r}; it takes 0 to {len(self._floors) - 1}")

    def _extend(self, lengths: Mapping[int, int], revocable: int) -> None:
        """Makes room for new tokens, of which the last `revocable` can be rolled back."""
        for sequence, length in lengths.items():
            if length > self.max_length:
                raise ValueError(
                    f"sequence {sequence} would have {length} tokens; "
                    f"the rope table ends at max_length, {self.max_length}"
                )
        changed, copies = self._pages.grow(lengths)
        for source, target in copies:
            for compressed in (each for layer in self._memory.layers for each in layer.compressed):
                compressed.entries.cache[target] = compressed.entries.cache[source]
        if changed:
            table, rows = self._memory.block_table, torch.tensor(changed, device="cpu")
            table[sent(rows, table.device)] = sent(self._pages.table[rows], table.device)
        for sequence, length in lengths.items():
            self._floors[sequence] = max(self._floors[sequence], length - revocable)


def check_state(state: object) -> None:
    if not isinstance(state, V4State):
        raise TypeError(f"state has type {type(state).__name__}; it takes an attn_sparse_mla_v4.V4State")


def check_quantize(config: V4Config, quantize: bool) -> None:
    checks.check_flag("quantize", quantize)
    sizes = config.head_dim, config.rope_dim, config.index_dim
    if quantize and sizes != (512, 64, 128):
        raise ValueError(f"quantize is True, which takes head, rope and index dims of (512, 64, 128), not {sizes}")
