"""What the prefills of one step of V4 read. The layers that share the engine's metadata share this too."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_core import KVPool
from attn_sparse_mla_v4 import entry_slots
from attn_sparse_mla_v4.integrations._vllm.widening import Run, Source, runs


class Window(NamedTuple):
    source: Source
    slots: Tensor
    lengths: Tensor

    def pool(self, cache: Tensor) -> KVPool:
        return KVPool(self.source.rows(cache), self.slots, self.lengths)


class Entries(NamedTuple):
    source: Source
    requests: Tensor
    """Each token's row of the source's table."""
    lengths: Tensor

    def pool(self, cache: Tensor, selection: Tensor) -> KVPool:
        slots = entry_slots(selection, self.source.table, page_size=cache.shape[1], sequences=self.requests)
        return KVPool(self.source.rows(cache), slots, self.lengths)


def _remembered(metadata: Any) -> dict[object, Any]:
    """The engine builds its metadata anew for each step."""
    return vars(metadata).setdefault("attn_kernels", {})


def _window(step: Any, run: Run, cache: Tensor) -> Window:
    table, (pages, page_size), first = step.block_table[run.requests], cache.shape[:2], step.num_decode_tokens
    rows = slice(run.tokens.start - first, run.tokens.stop - first)
    slots, lengths = step.prefill_swa_indices[rows, 0], step.prefill_swa_lens[rows]

    # Each request's pages, from that of the oldest token that it still sees.
    prefills = slice(run.requests.start - step.num_decodes, run.requests.stop - step.num_decodes)
    oldest = (step.prefill_seq_lens[prefills] - step.prefill_gather_lens[prefills]) // page_size
    numbers = oldest[:, None] + torch.arange((run.most_new + slots.shape[1]) // page_size + 2, device=cache.device)
    seen = table.gather(1, numbers.clamp(max=table.shape[1] - 1)).clamp(0, pages - 1)
    source = Source.of(seen, page_size, slots.numel())
    if source.copied is not None:
        places = seen.new_full((pages,), -1).index_put_((seen,), source.table)
        slots = entry_slots(slots, places.expand(len(slots), -1), page_size=page_size)
    return Window(source, slots, lengths)


def windows(step: Any, cache: Tensor) -> list[tuple[Run, Window]]:
    known = _remembered(step)
    if "windows" not in known:
        starts, lengths = step.query_start_loc_cpu.tolist(), step.prefill_seq_lens_cpu.tolist()
        known["windows"] = [(run, _window(step, run, cache)) for run in runs(starts, lengths, step.num_decodes, 4)]
    return known["windows"]


def entries(step: Any, window: Any, run: Run, positions: Tensor, ratio: int, selection: Tensor) -> Entries:
    known, page_size = _remembered(step), step.block_size // ratio
    key = ratio, run.requests.start, run.requests.stop
    if key not in known:
        table = step.block_table[run.requests, : max(1, -(-run.longest // step.block_size))]
        lengths = ((positions[run.tokens] + 1) // ratio).clamp(max=selection.shape[1]) * window.is_valid_token[
            run.tokens
        ]
        source = Source.of(table, page_size, len(selection) * min(selection.shape[1], run.longest // ratio))
        known[key] = Entries(source, window.token_to_req_indices[run.tokens] - run.requests.start, lengths.int())
    return known[key]
