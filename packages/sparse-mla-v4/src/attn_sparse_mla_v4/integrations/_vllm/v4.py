"""V4's attention layer in vLLM. The projections before it, the compressors, caches and metadata stay the engine's."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8Dynamic128Sym
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.models.deepseek_v4.attention import DeepseekV4Indexer
from vllm.models.deepseek_v4.common.grouped_wo_a import DeepseekV4GroupedWoA
from vllm.models.deepseek_v4.common.ops import compute_global_topk_indices_and_lens
from vllm.models.deepseek_v4.nvidia import model
from vllm.models.deepseek_v4.nvidia.flashmla import DeepseekV4FlashMLAAttention

from attn_core import Fp8Output, KVPool, QueryRope, sparse_mla
from attn_sparse_mla_v4 import Quantized, fp8_linear, insert_rows
from attn_sparse_mla_v4._engines import VLLM
from attn_sparse_mla_v4._ops import quantized
from attn_sparse_mla_v4.integrations._serving import serves
from attn_sparse_mla_v4.integrations._vllm import selection, v4_prefill, widening


class Selection(SparseAttnIndexer):
    def forward_cuda(self, hidden_states: Tensor, q_quant: Any, k: Tensor | None, weights: Tensor) -> Tensor:
        if any(getattr(self, name) != value for name, value in selection.PLAIN.items()):
            return super().forward_cuda(hidden_states, q_quant, k, weights)
        selection.select(
            self.k_cache.prefix,
            self.k_cache.kv_cache,
            q_quant,
            weights,
            self.topk_indices_buffer[:, : self.topk_tokens],
            is_cleared=self.skip_topk_buffer_clear,
            dense_layer=self.dense_mha_metadata_layer_name,
        )
        return self.topk_indices_buffer


class Indexer(DeepseekV4Indexer):
    def _get_attn_cls(self) -> type:
        return Selection


class Attention(DeepseekV4FlashMLAAttention):
    """q stays raw and unpadded until the attention kernel, which also turns the output back and quantises it."""

    @classmethod
    def get_padded_num_q_heads(cls, num_heads: int) -> int:
        return num_heads

    def _get_indexer_cls(self, vllm_config: VllmConfig) -> type:
        return Indexer

    def _fused_qnorm_rope_kv_insert(self, q: Tensor, kv: Tensor, positions: Tensor, attn_metadata: Any) -> Tensor:
        if isinstance(attn_metadata, dict):
            slots, cache = attn_metadata[self.swa_cache_layer.prefix].slot_mapping, self.swa_cache_layer.kv_cache
            rows, cos_sin = slice(len(slots)), self.rotary_emb.cos_sin_cache
            insert_rows(cache.unsqueeze(-2), slots, kv[rows], positions=positions[rows], cos_sin=cos_sin)
        return q

    def _output_weight(self) -> Quantized:
        scales = getattr(self.wo_a, "weight_scale", None)
        scales = self.wo_a.weight_scale_inv if scales is None else scales
        return Quantized(self.wo_a.weight.flatten(0, -2), scales.flatten(0, -2))

    @functools.cached_property
    def _projects_output(self) -> bool:
        """Whether `wo_a` is a plain FP8 projection with a scale for each block."""
        if type(self.wo_a) is not DeepseekV4GroupedWoA or self.wo_a.weight.dtype != quantized.FP8:
            return False
        weight = self._output_weight()
        covered = [quantized.BLOCK * n for n in weight.scales.shape]
        return weight.scales.dtype == torch.float32 and covered == [*weight.values.shape]

    def _alloc_attn_out(self, num_tokens: int, hidden_states: Tensor) -> Any:
        if not self._projects_output:
            return super()._alloc_attn_out(num_tokens, hidden_states)
        shape = num_tokens, self.n_local_groups, self.n_local_heads // self.n_local_groups * self.head_dim
        out = quantized.allocate(hidden_states, shape)
        return QuantizedActivation(out.values, out.scales, hidden_states.dtype, out.values.shape, kFp8Dynamic128Sym)

    def _o_proj(self, o: Any, positions: Tensor) -> Tensor:
        if not self._projects_output:
            return super()._o_proj(o, positions)
        return self.wo_b(fp8_linear(Quantized(o.data, o.scale), self._output_weight()).flatten(1))

    def forward_mqa(self, q: Tensor, kv: Tensor, positions: Tensor, output: Any) -> None:
        steps, done = get_forward_context().attn_metadata, 0
        if steps is None:  # the run by which the engine measures memory
            q.new_empty(widening.MOST_ROWS * (self.compress_ratio > 1), self.head_dim)
        else:
            window, entries = steps[self.swa_cache_layer.prefix], steps.get(self.prefix)
            for rows, pools in self._prefill_pools(window, entries, positions) if window.num_prefills else ():
                self._attend(q, positions, output, rows, pools)
            if window.num_decode_tokens:
                self._attend(q, positions, output, slice(window.num_decode_tokens), self._decode_pools(window, entries))
            done = window.num_decode_tokens + window.num_prefill_tokens
        if done < len(q):
            for x in (output,) if isinstance(output, Tensor) else (output.data.view(torch.uint8), output.scale):
                x[done:].zero_()

    def _attend(self, q: Tensor, positions: Tensor, output: Any, rows: slice, pools: list[KVPool]) -> None:
        positions, cos_sin, is_plain = positions[rows], self.rotary_emb.cos_sin_cache, isinstance(output, Tensor)
        sparse_mla(
            q[rows],
            *pools,
            scale=self.scale,
            sink=self.attn_sink.detach(),
            out=output[rows] if is_plain else None,
            q_rope=QueryRope(positions, cos_sin, self.eps),
            fp8_out=None if is_plain else Fp8Output(output.data[rows], output.scale[rows], positions, cos_sin),
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
        )

    def _decode_pools(self, window: Any, entries: Any) -> list[KVPool]:
        rows = slice(window.num_decode_tokens)
        pools = [
            KVPool(self.swa_cache_layer.kv_cache.unsqueeze(-2), window.decode_swa_indices[:, 0], window.decode_swa_lens)
        ]
        if self.indexer is not None:
            selected = compute_global_topk_indices_and_lens(
                self.topk_indices_buffer[rows],
                window.token_to_req_indices,
                entries.block_table,
                self.kv_cache.shape[1],
                window.is_valid_token[rows],
            )
            pools.append(KVPool(self.kv_cache.unsqueeze(-2), *selected))
        elif self.compress_ratio > 1:
            slots, lengths = entries.c128a_global_decode_topk_indices[:, 0], entries.c128a_decode_topk_lens
            pools.append(KVPool(self.kv_cache.unsqueeze(-2), slots, lengths))
        return pools

    def _prefill_pools(self, window: Any, entries: Any, positions: Tensor) -> Iterator[tuple[slice, list[KVPool]]]:
        cache, first = self.swa_cache_layer.kv_cache.unsqueeze(-2), window.num_decode_tokens
        for run in v4_prefill.runs_of(window):
            rows = slice(run.tokens.start - first, run.tokens.stop - first)
            pools = [KVPool(cache, window.prefill_swa_indices[rows, 0], window.prefill_swa_lens[rows])]
            if self.compress_ratio > 1:
                chosen = (
                    entries.c128a_prefill_topk_indices if self.indexer is None else self.topk_indices_buffer[first:]
                )
                chosen = chosen[rows]
                older = v4_prefill.entries(entries, window, run, positions, self.compress_ratio, chosen)
                pools.append(older.pool(self.kv_cache.unsqueeze(-2), chosen))
            yield run.tokens, pools


@functools.cache
def install() -> None:
    """The model has no hook for its layer class."""
    theirs = model._select_dsv4_attn_cls

    def choose(vllm_config: VllmConfig) -> type:
        chosen = theirs(vllm_config)
        return Attention if chosen is DeepseekV4FlashMLAAttention and serves(VLLM) else chosen

    model._select_dsv4_attn_cls = choose
