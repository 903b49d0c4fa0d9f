"""The entries that the prefills of one step of V4 read. The layers that share the engine's metadata share this too.

A prefill of few heads waits for the host, so each launch that a layer saves counts.
"""

from typing import Any, NamedTuple

from torch import Tensor

from attn_core import KVPool
from attn_sparse_mla_v4 import entry_slots
from attn_sparse_mla_v4.integrations._vllm.widening import Run, Source, runs


class Entries(NamedTuple):
    source: Source
    requests: Tensor
    """Each token's row of the source's table."""
    lengths: Tensor

    def pool(self, cache: Tensor, selection: Tensor) -> KVPool:
        table, rows = self.source.table, self.source.rows(cache)
        if self.source.copied is not None and table.shape[0] == 1:  # the copy has that request's entries in order
            return KVPool(rows, selection, self.lengths)
        slots = entry_slots(selection, table, page_size=cache.shape[1], sequences=self.requests)
        return KVPool(rows, slots, self.lengths)


def _remembered(metadata: Any) -> dict[object, Any]:
    """The engine builds its metadata anew for each step."""
    return vars(metadata).setdefault("attn_kernels", {})


def runs_of(step: Any) -> list[Run]:
    known = _remembered(step)
    if "runs" not in known:
        starts, lengths = step.query_start_loc_cpu.tolist(), step.prefill_seq_lens_cpu.tolist()
        known["runs"] = list(runs(starts, lengths, step.num_decodes, 4))
    return known["runs"]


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
