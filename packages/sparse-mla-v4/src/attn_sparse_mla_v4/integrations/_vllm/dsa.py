"""The attention backend of V3.2 and GLM-5 in vLLM: its FlashMLA backend with our kernels, which need no padding."""

import functools
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import VllmConfig, get_current_vllm_config_or_none
from vllm.models.deepseek_v32 import attention
from vllm.platforms import current_platform
from vllm.v1.attention.backends.mla import indexer
from vllm.v1.attention.backends.mla.flashattn_mla_sparse import FlashAttnMLASparseBackend
from vllm.v1.attention.backends.mla.flashmla_sparse import (
    FlashMLASparseBackend,
    FlashMLASparseImpl,
    FlashMLASparseMetadata,
    FlashMLASparseMetadataBuilder,
)
from vllm.v1.attention.backends.mla.sparse_utils import flat_kv_row_view, triton_convert_req_index_to_global_index

from attn_core import KVPool, sparse_mla
from attn_core.plugin import caches
from attn_sparse_mla_v4._engines import VLLM
from attn_sparse_mla_v4.integrations._serving import serves
from attn_sparse_mla_v4.integrations._vllm import selection, widening

# These options of the indexer matter only under settings other than `selection.PLAIN`.
_IDLE_OPTIONS = {"pcp_shard_decode_requests", "dcp_rank", "cp_kv_cache_interleave_size"}


@dataclass
class Metadata(FlashMLASparseMetadata):
    prefill_runs: tuple[widening.Run, ...] = ()


class MetadataBuilder(FlashMLASparseMetadataBuilder):
    metadata_cls = Metadata

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Metadata:
        step = super().build(common_prefix_len, common_attn_metadata, fast_build)
        if step.num_prefills and step.shardq is None:
            starts = common_attn_metadata.query_start_loc_cpu.tolist()
            lengths = common_attn_metadata.seq_lens_cpu_upper_bound[step.num_decodes : len(starts) - 1].tolist()
            step.prefill_runs = tuple(widening.runs(starts, lengths, step.num_decodes))
        return step


class SparseImpl(FlashMLASparseImpl):
    # The engine sets this, and pads its buffers of q by it.
    prefill_padding = property(lambda self: 1, lambda self, _: None)

    def _compute_fp8_mixed_batch(self, num_heads: int, vllm_config: VllmConfig, sliding_window: int | None) -> bool:
        """A mixed batch needs none of the engine's buffers for widened rows. The engine allows one for few heads."""
        return super()._compute_fp8_mixed_batch(1, vllm_config, sliding_window)

    def _mixed_batch_peak_bytes(self, num_tokens: int, num_heads: int) -> int:
        return 2 * (num_tokens * num_heads * caches.VALUE_DIM + widening.MOST_ROWS * self.q_head_size)

    def _attend(self, q: Tensor, pool: KVPool, **options: Any) -> Any:
        return sparse_mla(q, pool, scale=self.softmax_scale, batch_invariant=envs.VLLM_BATCH_INVARIANT, **options)

    def _bf16_flash_mla_kernel(
        self,
        q: Tensor,
        kv_c_and_k_pe_cache: Tensor,
        topk_indices: Tensor,
        topk_length: Tensor | None = None,
        actual_num_heads: int | None = None,
        out: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        cache, heads = kv_c_and_k_pe_cache, slice(actual_num_heads)
        rows = flat_kv_row_view(cache, cache.shape[1])[0] if cache.ndim == 3 else cache
        pool = KVPool(rows, topk_indices.view(len(q), -1), topk_length)
        return self._attend(q[:, heads], pool, out=None if out is None else out[:, heads], return_lse=True)

    def _fp8_flash_mla_kernel(
        self,
        q: Tensor,
        kv_c_and_k_pe_cache: Tensor,
        topk_indices: Tensor,
        kernel_metadata: Any,
        topk_length: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        pool = KVPool(kv_c_and_k_pe_cache.view(torch.uint8).unsqueeze(-2), topk_indices, topk_length, "v3.2")
        out, lse = self._attend(q, pool, return_lse=True)
        return out, lse.mT

    def _forward_fp8_kv_mixed_batch(
        self,
        q: Tensor,
        kv_c_and_k_pe_cache: Tensor,
        topk_indices: Tensor,
        attn_metadata: Any,
        kernel_metadata: Any = None,
    ) -> tuple[Tensor, Tensor | None]:
        step, cache = attn_metadata, kv_c_and_k_pe_cache
        if self.dcp_world_size > 1 or self.need_to_return_lse_for_decode:
            return super()._forward_fp8_kv_mixed_batch(q, cache, topk_indices, step, kernel_metadata)
        cache, out = cache.view(torch.uint8).unsqueeze(-2), q.new_empty(*q.shape[:2], caches.VALUE_DIM)

        def attend(rows: slice, source: widening.Source, first_request: int) -> None:
            requests = step.req_id_per_token[rows]
            selected = triton_convert_req_index_to_global_index(
                requests - first_request if first_request else requests,
                source.table,
                topk_indices[rows],
                BLOCK_SIZE=step.block_size,
                NUM_TOPK_TOKENS=topk_indices.shape[1],
                return_valid_counts=True,
            )
            self._attend(q[rows], KVPool(source.rows(cache), *selected), out=out[rows])

        if step.num_decode_tokens == step.num_actual_tokens == len(q):
            # Layers that share a selection then share its slots too.
            selected = self._convert_logical_to_physical_topk(
                topk_indices, step, block_stride_rows=None, return_valid_counts=True
            )
            return self._attend(q, KVPool(cache, *selected), out=out), None

        # The tokens before the runs are decoded, and those after them are padding. Short prefills are not in q.
        runs = [run for run in step.prefill_runs if run.tokens.stop <= len(q)]
        if first := runs[0].tokens.start if runs else len(q):
            attend(slice(first), widening.Source(step.block_table, None), 0)
        for run in runs:
            table = step.block_table[run.requests, : -(-run.longest // step.block_size)]
            attend(
                run.tokens,
                widening.Source.of(table, step.block_size, topk_indices[run.tokens].numel()),
                run.requests.start,
            )
        if runs:
            out[runs[-1].tokens.stop :].zero_()
        return out, None


class SparseBackend(FlashMLASparseBackend):
    """It keeps the engine's name for it, by which other parts of the engine choose the cache's format."""

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        """The engine has no sparse backend for 8.x."""
        return capability.major == 8 or super().supports_compute_capability(capability)

    @staticmethod
    def get_builder_cls() -> type:
        return MetadataBuilder

    @staticmethod
    def get_impl_cls() -> type:
        if not serves(VLLM):
            return FlashMLASparseImpl
        _take_over_the_selection()
        return SparseImpl


class SecondChoiceBackend(FlashAttnMLASparseBackend):
    """The engine's first choice for a bf16 cache on Hopper. It gives way to ours, unless the user has named it."""

    @classmethod
    def validate_configuration(cls, *args: Any, **kwargs: Any) -> list[str]:
        reasons, config = super().validate_configuration(*args, **kwargs), get_current_vllm_config_or_none()
        is_named = config is not None and config.attention_config.backend is not None
        if reasons or is_named or SparseBackend.validate_configuration(*args, **kwargs) or not serves(VLLM):
            return reasons
        return ["attn-kernels serves this in FLASHMLA_SPARSE's place"]


@functools.cache
def _take_over_the_selection() -> None:
    """The layer calls the indexer's function by name, with no hook."""
    theirs = attention.sparse_attn_indexer
    signature = inspect.signature(theirs)

    @functools.wraps(theirs)
    def select(*args: Any, **options: Any) -> Tensor:
        own = {"dense_mha_metadata_layer_name", "skip_topk_buffer_clear"}
        if any(selection.PLAIN.get(name, ...) != options[name] for name in options.keys() - own - _IDLE_OPTIONS):
            return theirs(*args, **options)
        given = dict(zip(signature.parameters, args, strict=False))
        selection.select(
            given["k_cache_prefix"],
            given["kv_cache"],
            given["q_quant"],
            given["weights"],
            given["topk_indices_buffer"][:, : given["topk_tokens"]],
            is_cleared=options.get("skip_topk_buffer_clear", False),
            dense_layer=options["dense_mha_metadata_layer_name"],
        )
        return given["topk_indices_buffer"]

    attention.sparse_attn_indexer = select
    if current_platform.is_device_capability_family(80):  # where DeepGEMM cannot plan the logits that we replace
        indexer.has_deep_gemm = lambda: False
