"""A layer's work, from hidden states to its output."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attn_core import KVPool, QueryRope, sparse_mla
from attn_core.plugin import caches
from attn_sparse_mla_v4._layer.config import CSA
from attn_sparse_mla_v4._layer.plan import Widening
from attn_sparse_mla_v4._layer.projections import LayerWeights
from attn_sparse_mla_v4._layer.state import V4State
from attn_sparse_mla_v4._layer.streams import SideStream, is_captured
from attn_sparse_mla_v4._ops.cache.api import gather_rows, insert_rows
from attn_sparse_mla_v4._ops.compress.api import compress, save_state
from attn_sparse_mla_v4._ops.compress.args import Compressor
from attn_sparse_mla_v4._ops.gemm.api import root_fusion
from attn_sparse_mla_v4._ops.gemm.stages import MOST_FOR_ROOT, linear_in_fp32
from attn_sparse_mla_v4._ops.index_logits.keys import IndexKeys
from attn_sparse_mla_v4._ops.indices.api import combine_indices, entry_slots
from attn_sparse_mla_v4._ops.quantize.api import index_queries
from attn_sparse_mla_v4._ops.quantized import Quantized
from attn_sparse_mla_v4._ops.select_entries import select_entries, select_unquantised

# The latent, a function that stores the keys in slots, and projections that end with the indexer's weights.
Roots = tuple[Any, Callable[[Tensor], None], Sequence[Tensor]]


def serve(state: V4State, layer: int, work: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`work(x)`, as the layer's part in the state's current step."""
    progress = state._current()
    progress.begin(layer, is_replayable=torch.compiler.is_compiling() or is_captured(x))
    out = work(x)
    progress.end(layer)
    return out


class Step:
    """One layer's call on the state's current step. Gradients must be disabled."""

    def __init__(self, state: V4State, layer: int, weights: LayerWeights) -> None:
        self._state, self._config, self._memory, self._plan = state, state.config, state._memory, state._current().plan
        self._number = layer
        self._layer, self._weights = state._memory.layers[layer], weights
        self._cos_sin = state._memory.cos_sin[state.config.rope(self._layer.ratio)]

    def run(self, x: Tensor) -> Tensor:
        """x is [T, hidden_size], after the layer's input norm."""
        return serve(self._state, self._number, self.compute, x)

    def compute(self, x: Tensor) -> Tensor:
        """The launches of `run`, without its bookkeeping."""
        config, plan, weights, projections = self._config, self._plan, self._weights, self._weights.projections
        projecting, storing = SideStream(x, "project"), SideStream(x, "store")
        # ROOT saves launches. A short step is replayed from a graph, where the side streams save more.
        if weights.root and x.dtype == torch.bfloat16 and len(x) <= MOST_FOR_ROOT and plan.ring_slots is not None:
            latent, insert_keys, dense = self._fused_roots(x, *weights.root)
        else:
            latent, insert_keys, dense = self._roots(x, projecting, storing)
        with storing.branch():
            insert_keys(plan.key_slots)
        index_q = projections.index_queries(latent, x.dtype) if self._is_selective() else None
        # A kernel with dependent loads crawls beside a GEMM that saturates the memory, so selection precedes wq_b.
        if index_q is not None:
            projecting.join()
        selection = self._selection(index_q, dense)
        with projecting.branch():
            storing.join()
            pools = self._pools(selection)
        q = projections.queries(latent, x.dtype).unflatten(1, (-1, config.head_dim))
        projecting.join()
        rope = QueryRope(plan.positions, self._cos_sin, config.eps)
        attend = partial(sparse_mla, q, *pools, sink=weights.sink, q_rope=rope)
        out = projections.output(attend, q, rope, q.shape[1] * config.o_groups // config.heads)
        if plan.ring_slots is not None:
            insert_keys(plan.ring_slots)
        return out

    def _roots(self, x: Tensor, projecting: SideStream, storing: SideStream) -> Roots:
        """The work that needs only x."""
        weights, eps = self._weights, self._config.eps
        with projecting.branch():
            dense = list(weights.dense(x) if self._layer.ratio else ())
            if self._layer.ratio:
                with storing.branch():
                    self._compress(0, dense[:2])
            if self._layer.ratio == CSA:
                dense.append(dense[4].to(x.dtype))
                self._compress(1, dense[2:4], storing)
        latent, keys = weights.projections.stem(x, weights.q_gain, eps)
        insert_keys = partial(
            insert_rows,
            self._layer.window.cache,
            rows=keys,
            gain=weights.kv_gain,
            eps=eps,
            positions=self._plan.positions,
            cos_sin=self._cos_sin,
        )
        return latent, insert_keys, dense

    def _fused_roots(self, x: Tensor, stacked: Quantized, dense: Tensor) -> Roots:
        config, plan, slots = self._config, self._plan, self._plan.compressions[CSA]
        of_entries, of_indexer = dense.tensor_split([4 * config.head_dim])
        latent, keys, _, index_rows = root_fusion(
            x,
            stacked,
            of_indexer,
            self._compressor(1),
            q_gain=self._weights.q_gain,
            kv_gain=self._weights.kv_gain,
            positions=plan.positions,
            sequences=plan.sequences,
            entry_slots=slots.entry_slots,
            state_slots=slots.state_slots,
            cos_sin=self._cos_sin,
            eps=config.eps,
        )
        self._compress(0, linear_in_fp32(x, of_entries).chunk(2, dim=1))
        insert_keys = partial(insert_rows, self._layer.window.cache, rows=keys)
        return latent, insert_keys, [index_rows[:, -config.index_heads :]]

    def _compressor(self, number: int) -> Compressor:
        (ape, gain), (tail, entries) = self._weights.compressors[number], self._layer.compressed[number]
        return Compressor(
            ape=ape,
            gain=gain,
            state=tail.cache[:, :, 0],
            block_table=self._memory.ring_table,
            cache=entries.cache,
            eps=self._config.eps,
            hadamard=number == 1 and self._state._hadamard,
        )

    def _compress(self, number: int, rows: Sequence[Tensor], saving: SideStream | None = None) -> None:
        values, gates = rows
        compressor, plan, slots = self._compressor(number), self._plan, self._plan.compressions[self._layer.ratio]
        compress(
            compressor,
            values,
            gates,
            positions=plan.positions,
            sequences=plan.sequences,
            slots=slots.entry_slots,
            cos_sin=self._cos_sin,
        )
        with saving.branch() if saving else nullcontext():
            save_state(compressor, values, gates, positions=plan.positions, slots=slots.state_slots)

    def _most_entries(self) -> int:
        return self._plan.longest // self._layer.ratio if self._layer.ratio else 0

    def _is_selective(self) -> bool:
        return self._layer.ratio == CSA and self._most_entries() > self._config.index_topk

    def _selection(self, index_q: Tensor | None, dense: Sequence[Tensor]) -> Tensor:
        """Each token's entries, counted within its sequence."""
        config, tokens = self._config, len(self._plan.positions)
        if index_q is None:
            return self._memory.all_entries[: self._most_entries()].expand(tokens, -1)
        q = index_q.unflatten(1, (config.index_heads, -1))
        chosen = self._memory.all_entries.new_empty(tokens, config.index_topk)
        (self._select if self._state._quantize else self._select_unquantised)(q, dense[-1], chosen)
        return chosen

    def _select(self, q: Tensor, weights: Tensor, chosen: Tensor) -> None:
        plan, state, cache = self._plan, self._state, self._layer.compressed[1].entries.cache
        operands = index_queries(
            q, weights, positions=plan.positions, cos_sin=self._cos_sin, hadamard=state._hadamard, mxfp4=state._mxfp4
        )
        for tokens, table in plan.runs:
            by_chunk: list[Any] = [
                x if x is None else x[tokens].unflatten(0, (len(table), -1))
                for x in (*operands, plan.compressions[self._layer.ratio].counts)
            ]
            codes, scaled, scales, ends = by_chunk
            keys = IndexKeys.from_cache(cache, table)
            select_entries(codes, keys, scaled, chosen.shape[1], q_scales=scales, row_ends=ends, out=chosen[tokens])

    def _select_unquantised(self, q: Tensor, weights: Tensor, chosen: Tensor) -> None:
        plan, cache = self._plan, self._layer.compressed[1].entries.cache
        q = caches.rotated(q.float(), plan.positions, self._cos_sin).to(q.dtype)
        weights, counts = weights.float() * q[0].numel() ** -0.5, plan.compressions[self._layer.ratio].counts
        for tokens, table in plan.runs:
            chunks = (x[tokens].chunk(len(table)) for x in (q, weights, counts, chosen))
            for pages, some_q, some_weights, ends, out in zip(table, *chunks, strict=True):
                select_unquantised(
                    some_q, cache[pages].flatten(0, 2), some_weights, out.shape[1], row_ends=ends, out=out
                )

    def _pools(self, selection: Tensor) -> list[KVPool]:
        plan, ratio = self._plan, self._layer.ratio
        if ratio in plan.widenings:
            return [self._widened(selection, plan.widenings[ratio])]
        pools = [KVPool(self._layer.window.cache, plan.window_slots, plan.window_lengths)]
        if ratio:
            rows, counts = self._layer.compressed[0].entries, plan.compressions[ratio].counts
            slots = entry_slots(selection, self._memory.block_table, sequences=plan.sequences, page_size=rows.page_size)
            pools.append(KVPool(rows.cache, slots, counts))
        return pools

    def _widened(self, selection: Tensor, widening: Widening) -> KVPool:
        plan, layer, entries = self._plan, self._layer, len(widening.entry_slots)
        rows = self._cos_sin.new_empty(entries + len(widening.key_slots), self._config.head_dim, dtype=torch.bfloat16)
        if entries:
            gather_rows(layer.compressed[0].entries.cache, widening.entry_slots, out=rows[:entries])
        gather_rows(layer.window.cache, widening.key_slots, out=rows[entries:])
        indices, lengths = combine_indices(
            selection,
            counts=plan.compressions[layer.ratio].counts if layer.ratio else plan.window_lengths,
            entry_starts=widening.entry_starts,
            key_rows=widening.key_rows,
            positions=plan.positions,
            window=self._config.window,
        )
        return KVPool(rows.to(self._state._dtype), indices, lengths)
