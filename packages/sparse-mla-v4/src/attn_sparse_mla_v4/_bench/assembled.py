"""A CSA layer from FlashMLA, DeepGEMM, SGLang's top-k and compiled PyTorch, on our workload's weights and caches.

It takes one prefill from position 0, or a decode step. Whatever all layers of a step share is made beforehand.
"""

from typing import Any

import torch
from torch import Tensor

from attn_core.plugin import caches
from attn_sparse_mla_v4 import _cache, _codecs
from attn_sparse_mla_v4._bench import layer_workload, peers
from attn_sparse_mla_v4._layer.config import CSA
from attn_sparse_mla_v4._ops.gemm.stages import linear_in_fp32
from attn_sparse_mla_v4._ops.transform import transformed

Operand = tuple[Tensor, Tensor]
_EPS, _MEMBERS, _PAGE = 1e-6, 2 * CSA, 64
_BY_ROW_BYTES = {584: _codecs.CODECS["v4"], 132: _codecs.CODECS["index-fp8"], 68: _codecs.CODECS["index-mxfp4"]}


def operand(x: Tensor) -> Operand:
    """With the token-major fp32 scales that DeepGEMM takes on Hopper."""
    codes, exponents = caches.to_fp8(x, caches.OUTPUT_BLOCK, caches.OUTPUT_FLOOR)
    return codes, caches.scale_of(exponents).movedim(0, -1).contiguous().movedim(-1, 0)


def _stem(
    stacked: Tensor, q_gain: Tensor, kv_gain: Tensor, positions: Tensor, cos_sin: Tensor
) -> tuple[Operand, Tensor]:
    latent, keys = stacked.split([len(q_gain), len(kv_gain)], dim=1)
    keys = transformed(keys, kv_gain, _EPS, positions, cos_sin, False).bfloat16()
    return operand(transformed(latent, q_gain, _EPS, None, None, False).bfloat16()), keys


def _write(memory: Tensor, starts: Tensor, rows: Tensor, row_bytes: int) -> None:
    """`memory` is a cache's bytes, and `starts` has those of each row's data and scales."""
    parts = _BY_ROW_BYTES[row_bytes].encode(rows)
    offsets = [
        start[:, None] + torch.arange(part.shape[1], device=rows.device)
        for start, part in zip(starts, parts, strict=True)
    ]
    memory[torch.cat(offsets, dim=1)] = torch.cat(parts, dim=1)


def _compress(
    projected: Tensor,
    ape: Tensor,
    gain: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    state: Tensor,
    kept: Tensor,
    state_slots: Tensor,
    members: Tensor,
    is_decode: bool,
) -> Tensor:
    rows = projected.float() + torch.cat([torch.zeros_like(ape), ape], dim=1)[positions % CSA]
    state[state_slots] = rows[kept]
    pooled = (state if is_decode else rows)[members[0]].unflatten(2, (2, 2, -1))
    values, gates = torch.cat([pooled[:, :CSA, :, 0], pooled[:, CSA:, :, 1]], dim=1).unbind(2)
    entries = (values * gates.where(members[1, ..., None] >= 0, -torch.inf).softmax(1)).sum(1)
    return transformed(entries, gain, _EPS, members[1, :, CSA], cos_sin, False).bfloat16()


def _index_queries(q: Tensor, weights: Tensor, positions: Tensor, cos_sin: Tensor) -> Operand:
    codes, exponents = caches.to_fp8(
        transformed(q, None, 0, positions, cos_sin, False).bfloat16(), 128, _codecs.FP8_FLOOR
    )
    return codes, weights.float() * (q.shape[1] * q.shape[2]) ** -0.5 * caches.scale_of(exponents[..., 0])


def _combined(chosen: Tensor, counts: Tensor, positions: Tensor, entries: int, window: int) -> tuple[Tensor, Tensor]:
    """The window comes first. A short row's selection ends in -1."""
    seen = positions[:, None] - torch.arange(window, device=chosen.device)
    indices = torch.cat([(entries + seen).where(seen >= 0, -1), chosen], dim=1)
    return indices.int(), window + counts.clamp(max=chosen.shape[1])


def _output(out: Tensor, positions: Tensor, cos_sin: Tensor, groups: int) -> Operand:
    return operand(caches.rotated(out.float(), positions, cos_sin, inverse=True).view(len(out), groups, -1))


def _where(cache: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """The first two arguments of `_write`."""
    layout, page, row = _BY_ROW_BYTES[cache.shape[3]].layout, slots // cache.shape[1], slots % cache.shape[1]
    offsets = torch.stack([row * layout.data_bytes, cache.shape[1] * layout.data_bytes + row * layout.scale_bytes])
    return cache.new_empty(0).set_(cache.untyped_storage()), page * cache.stride(0) + offsets


class Assembled:
    def __init__(self, workload: layer_workload.LayerWorkload, flash_mla: Any, deep_gemm: Any, sglang: Any) -> None:
        self._workload, self._flash_mla, self._deep_gemm, self._sglang = workload, flash_mla, deep_gemm, sglang
        self._plan, self._weights, memory = (
            workload.state._current().plan,
            workload.layer._weights(),
            workload.state._memory,
        )
        (self._cos_sin,), self._layer, plan = memory.cos_sin.values(), memory.layers[0], self._plan
        steps = (
            operand,
            _stem,
            _write,
            _compress,
            _index_queries,
            _combined,
            peers.prepared,
            _output,
            _cache.read_cache,
        )
        torch.compiler.reset()  # after a few workloads, Dynamo would leave these steps uncompiled
        self._compiled: dict[Any, Any] = {step: torch.compile(step, dynamic=False) for step in steps}
        self._is_decode, (state_slots, entry_slots, self._counts) = plan.ring_slots is None, plan.compressions[CSA]
        (run,) = plan.runs

        self._table, self._zeros = run.block_table.contiguous(), torch.zeros_like(self._counts)
        closing, self._kept = (entry_slots >= 0).nonzero()[:, 0], (state_slots >= 0).nonzero()[:, 0]
        self._state_slots, self._entry_slots = state_slots[self._kept], entry_slots[closing]
        members = plan.positions[closing, None] - torch.arange(_MEMBERS - 1, -1, -1, device=closing.device)
        in_ring = plan.sequences[closing, None] * _MEMBERS + members % _MEMBERS
        self._members = torch.stack([in_ring if self._is_decode else members.clamp(min=0), members])
        self._key_slots = plan.key_slots.clone()
        self._places = [
            _where(self._layer.window.cache, plan.key_slots),
            *(_where(each.entries.cache, self._entry_slots) for each in self._layer.compressed),
        ]
        if self._is_decode:
            self._schedule = deep_gemm.get_paged_mqa_logits_metadata(
                self._counts[:, None].clone(), _PAGE, deep_gemm.get_num_sms()
            )
            self._topk_plan = sglang.plan_topk_v2(self._counts)
            self._metadata, _ = flash_mla.get_mla_metadata()

    def _gemm(self, x: Operand, name: str) -> Tensor:
        weight = self._workload.layer._quantized(name)
        out = x[0].new_empty(len(x[0]), len(weight.values), dtype=torch.bfloat16)
        self._deep_gemm.fp8_gemm_nt(x, (weight.values, weight.scales), out)
        return out

    def run(self) -> tuple[Tensor, Tensor]:
        """The output and the selection."""
        run, config, x, weights = self._compiled, self._workload.config, self._workload.x, self._weights
        rotation = self._plan.positions, self._cos_sin
        stacked = self._gemm(run[operand](x), "wq_a_and_wkv")
        latent, keys = run[_stem](stacked, weights.q_gain, weights.kv_gain, *rotation)
        run[_write](*self._places[0], keys, self._layer.window.cache.shape[3])
        dense = linear_in_fp32(x, self._workload.layer.get_buffer("dense")).split(
            [4 * config.head_dim, 4 * config.index_dim, config.index_heads], 1
        )
        for number, (tail, entries) in enumerate(self._layer.compressed):
            rows = run[_compress](
                dense[number],
                *weights.compressors[number],
                *rotation,
                tail.cache.flatten(0, 2),
                self._kept,
                self._state_slots,
                self._members,
                self._is_decode,
            )
            run[_write](*self._places[1 + number], rows, entries.cache.shape[3])
        index_q = self._gemm(latent, "index_wq_b").view(len(x), config.index_heads, -1)
        scoring = run[_index_queries](index_q, dense[2], *rotation)
        q = run[peers.prepared](self._gemm(latent, "wq_b").view(len(x), config.heads, -1), *rotation)
        out, chosen = (self._decode if self._is_decode else self._prefill)(q, *scoring)

        wo_a, by_group = self._workload.layer._quantized("wo_a"), x.new_empty(len(x), config.o_groups, config.o_rank)
        grouped = tuple(each.unflatten(0, (config.o_groups, -1)) for each in (wo_a.values, wo_a.scales))
        self._deep_gemm.fp8_einsum("bhr,hdr->bhd", run[_output](out, *rotation, config.o_groups), grouped, by_group)
        return self._gemm(run[operand](by_group.flatten(1)), "wo_b"), chosen

    def _decode(self, q: Tensor, index_q: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        main, index = (each.entries.cache for each in self._layer.compressed)
        logits = self._deep_gemm.fp8_paged_mqa_logits(
            index_q[:, None],
            index,
            weights,
            self._counts[:, None],
            self._table,
            self._schedule,
            self._table.shape[1] * _PAGE,
            clean_logits=False,
        )
        chosen, slots = self._counts.new_empty(2, len(q), self._workload.config.index_topk)
        self._sglang.topk_transform_paged_v2(logits, self._counts, self._table, slots, _PAGE, self._topk_plan, chosen)
        out, _ = self._flash_mla.flash_mla_with_kvcache(
            q[:, None],
            self._layer.window.cache,
            None,
            None,
            512,
            self._metadata,
            is_fp8_kvcache=True,
            indices=self._plan.window_slots[:, None],
            attn_sink=self._weights.sink,
            extra_k_cache=main,
            extra_indices_in_kvcache=slots[:, None],
        )
        return out[:, 0], chosen

    def _prefill(self, q: Tensor, index_q: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        run, config = self._compiled, self._workload.config
        main, index = (each.entries.cache for each in self._layer.compressed)
        codes, scales = (
            part[self._table[0]].flatten(0, 1) for part in _BY_ROW_BYTES[index.shape[3]].layout.parts(index[:, :, 0])
        )
        keys = codes.view(torch.float8_e4m3fn), scales.view(torch.float32)[:, 0]
        logits = self._deep_gemm.fp8_mqa_logits(index_q, keys, weights, self._zeros, self._counts, clean_logits=False)
        chosen = self._counts.new_empty(len(q), config.index_topk)
        self._sglang.topk_transform_ragged_v2(logits, self._counts, out_offsets=self._zeros, out_indices=chosen)
        rows = torch.cat(
            [
                run[_cache.read_cache](main, self._entry_slots),
                run[_cache.read_cache](self._layer.window.cache, self._key_slots),
            ]
        )
        indices, lengths = run[_combined](
            chosen, self._counts, self._plan.positions, len(self._entry_slots), config.window
        )
        out, _, _ = self._flash_mla.flash_mla_sparse_fwd(
            q, rows[:, None], indices[:, None], config.head_dim**-0.5, 512, self._weights.sink, lengths
        )
        return out, chosen
