"""A layer's work, from hidden states to its output. Nothing here waits for the device."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from attn_core import KVPool, QueryRope, sparse_mla
from attn_core._ops.sparse_mla import layouts
from attn_core._ops.sparse_mla.reference import rotated
from attn_sparse_mla_v4._codecs import FP8_FLOOR
from attn_sparse_mla_v4.layer.config import groups_in_entry
from attn_sparse_mla_v4.layer.rows import Rows
from attn_sparse_mla_v4.layer.state import PAGE_TOKENS, Batch, Compressed, V4State
from attn_sparse_mla_v4.stages.logits.keys import IndexKeys
from attn_sparse_mla_v4.stages.selection import select_entries
from attn_sparse_mla_v4.stages.topk.op import learned_topk

Projection = Callable[[Tensor], Tensor]
_UNQUANTISED_PRODUCTS = 2**24  # of index queries and keys, at once


class CompressorWeights(NamedTuple):
    wkv: Projection
    wgate: Projection
    ape: Tensor
    norm: Tensor


class IndexerWeights(NamedTuple):
    compressor: CompressorWeights
    wq_b: Projection
    weights_proj: Projection


class LayerWeights(NamedTuple):
    """With the released checkpoints' names. `wo_a` takes [T, groups, channels], and a norm is its gain."""

    wq_a: Projection
    q_norm: Tensor
    wq_b: Projection
    wkv: Projection
    kv_norm: Tensor
    attn_sink: Tensor
    wo_a: Projection
    wo_b: Projection
    compressor: CompressorWeights | None
    indexer: IndexerWeights | None


class Step:
    """One layer's call on one batch."""

    def __init__(self, state: V4State, layer: int, batch: Batch) -> None:
        self._state, self._config, self._batch, self._layer = state, state.config, batch, state.layers[layer]
        self._ratio = self._layer.ratio
        self._cos_sin = state.cos_sin[state.config.rope(self._ratio)]

    @torch.no_grad()
    def run(self, x: Tensor, weights: LayerWeights) -> Tensor:
        """x is [T, hidden_size], after the layer's input norm."""
        config, batch, window = self._config, self._batch, self._layer.window
        latent = self._normalised(weights.wq_a(x), weights.q_norm).to(x.dtype)
        keys = self._rotated(self._normalised(weights.wkv(x), weights.kv_norm), batch.positions).to(x.dtype)
        pools = [self._window(keys)]
        if weights.compressor:
            self._compress(x, weights.compressor, self._layer.compressed[0])
            pools.append(self._entries(x, latent, weights.indexer))
        out = sparse_mla(
            weights.wq_b(latent).unflatten(1, (-1, config.head_dim)), *pools, sink=weights.attn_sink.float(),
            q_rope=QueryRope(batch.positions, self._cos_sin, config.eps),
        )  # fmt: skip
        window.write(batch.ring_slots(window), keys)
        out = rotated(out.float(), batch.positions, self._cos_sin, inverse=True).to(x.dtype)
        by_group = out.view(len(x), -1, config.heads // config.o_groups * config.head_dim)
        return weights.wo_b(weights.wo_a(by_group).flatten(1))

    def _normalised(self, x: Tensor, gain: Tensor) -> Tensor:
        return torch.nn.functional.rms_norm(x.float(), x.shape[-1:], gain.float(), self._config.eps)

    def _rotated(self, rows: Tensor, positions: Tensor) -> Tensor:
        return rotated(rows[:, None], positions, self._cos_sin)[:, 0]

    def _window(self, keys: Tensor) -> KVPool:
        """The batch's own keys are read from behind the rings, which still hold the earlier ones."""
        batch, window = self._batch, self._layer.window
        own = len(self._state.lengths) * window.page_size + torch.arange(len(keys), device=keys.device)
        window.write(own, keys)
        back = torch.arange(self._config.window, device=keys.device)
        seen = batch.positions[:, None] - back
        in_ring = batch.sequences[:, None] * window.page_size + seen % window.page_size
        slots = torch.where(seen >= batch.chunk_starts[:, None], own[:, None] - back, in_ring)
        return KVPool(window.cache, slots.int(), (batch.positions + 1).clamp(max=len(back)).int())

    def _compress(self, x: Tensor, weights: CompressorWeights, compressed: Compressed) -> None:
        batch, ratio, tail, groups = self._batch, self._ratio, compressed.tail, groups_in_entry(self._ratio)
        gates = weights.wgate(x).float() + weights.ape[batch.positions % ratio]
        rows = torch.cat([weights.wkv(x).float(), gates], dim=1)

        closing, back = batch.closing[ratio], torch.arange(groups * ratio - 1, -1, -1, device=x.device)
        last, sequences = batch.positions[closing], batch.sequences[closing]
        members = last[:, None] - back
        pooled = torch.where(
            (members >= batch.chunk_starts[closing, None])[..., None],
            rows[(closing[:, None] - back).clamp(min=0)],
            tail.stored(sequences[:, None] * tail.page_size + members % tail.page_size),
        )
        # [entries, group, member, value or gate, part, channel]. The g-th group gives its g-th part.
        pooled = pooled.unflatten(2, (2, groups, -1)).unflatten(1, (groups, ratio))
        values, gates = torch.cat([pooled[:, group, :, :, group] for group in range(groups)], dim=1).unbind(2)
        exists = (members >= 0)[..., None]
        entries = (values.where(exists, 0) * gates.where(exists, -torch.inf).softmax(1)).sum(1)
        entries = self._rotated(self._normalised(entries, weights.norm), last + 1 - ratio).to(x.dtype)

        numbers = (last // ratio).where((last + 1) % ratio == 0, -1)
        compressed.entries.write(self._state.entry_slots(sequences, numbers, compressed.entries), entries)
        tail.write(batch.ring_slots(tail), rows)

    def _entries(self, x: Tensor, latent: Tensor, indexer: IndexerWeights | None) -> KVPool:
        batch, rows, most = self._batch, self._layer.compressed[0].entries, self._batch.longest // self._ratio
        counts = ((batch.positions + 1) // self._ratio).int()
        if indexer:
            self._compress(x, indexer.compressor, self._layer.compressed[1])
        if indexer and most > self._config.index_topk:
            chosen = self._select(x, latent, indexer, counts)
        else:
            chosen = torch.arange(most, dtype=torch.int32, device=x.device)[None]
        slots = self._state.entry_slots(batch.sequences[:, None], chosen, rows)
        return KVPool(rows.cache, slots, counts.clamp(max=slots.shape[1]))

    def _select(self, x: Tensor, latent: Tensor, indexer: IndexerWeights, counts: Tensor) -> Tensor:
        config, batch, keys = self._config, self._batch, self._layer.compressed[1].entries
        q = indexer.wq_b(latent).unflatten(1, (config.index_heads, -1))
        q = rotated(q.float(), batch.positions, self._cos_sin).to(x.dtype)
        weights = indexer.weights_proj(x).float() * (config.index_dim * config.index_heads) ** -0.5
        if self._state.quantize:
            q, exponents = layouts.to_fp8(q, config.index_dim, FP8_FLOOR)
            weights = weights * layouts.scale_of(exponents[..., 0])

        chosen = counts.new_empty(len(x), config.index_topk)
        for run, count in batch.runs():
            table = self._state.block_table[batch.sequences[run][::count], : -(-batch.longest // PAGE_TOKENS)]
            run_q, run_weights, ends = (each[run].unflatten(0, (-1, count)) for each in (q, weights, counts))
            if self._state.quantize:
                paged = IndexKeys.from_cache(keys.cache, table)
                select_entries(run_q, paged, run_weights, config.index_topk, row_ends=ends, out=chosen[run])
            else:
                chosen[run] = _select_unquantised(run_q, keys, table, run_weights, ends, config.index_topk)
        return chosen


def _select_unquantised(q: Tensor, keys: Rows, table: Tensor, weights: Tensor, ends: Tensor, k: int) -> Tensor:
    chosen = []
    for request, pages in enumerate(table):
        rows = keys.cache[pages].flatten(0, 2).float()
        step = max(1, _UNQUANTISED_PRODUCTS // (q.shape[2] * len(rows)))
        for some_q, some_weights, some_ends in zip(*(x[request].split(step) for x in (q, weights, ends)), strict=True):
            logits = ((some_q.float() @ rows.T).relu_() * some_weights[..., None]).sum(1)
            chosen.append(learned_topk(logits, k, row_ends=some_ends))
    return torch.cat(chosen)
