"""The serving engines that this package plugs into, and the hooks that it needs of each."""

from attn_core.plugin.engines import Engine

_INDEXER, _MLA = "vllm.model_executor.layers.sparse_attn_indexer", "vllm.v1.attention.backends.mla"
_V4, _IMPL = "vllm.models.deepseek_v4", f"{_MLA}.flashmla_sparse:FlashMLASparseImpl"
_V4_LAYER = f"{_V4}.nvidia.flashmla:DeepseekV4FlashMLAAttention"

VLLM = Engine(
    name="vllm",
    tried=("0.36.0",),
    register="attn_sparse_mla_v4.integrations._vllm.registration:register",
    replaces=(
        "the sparse attention, indexer logits and top-k of DeepSeek-V4, V3.2 and GLM-5, "
        "and V4's q norm, rotations, window write and first output projection"
    ),
    hooks={
        "vllm.v1.attention.backends.registry:register_backend": "... backend class_path",
        f"{_V4}.nvidia.model:_select_dsv4_attn_cls": "vllm_config",
        f"{_V4_LAYER}.forward_mqa": "self q kv positions output",
        f"{_V4_LAYER}._fused_qnorm_rope_kv_insert": "self q kv positions attn_metadata",
        f"{_V4_LAYER}._alloc_attn_out": "self num_tokens hidden_states",
        f"{_V4_LAYER}._o_proj": "self o positions",
        f"{_V4_LAYER}._get_indexer_cls": "self vllm_config",
        f"{_V4}.attention:DeepseekV4Indexer._get_attn_cls": "self",
        f"{_V4}.common.ops:compute_global_topk_indices_and_lens": (
            "topk_indices token_to_req_indices block_table block_size is_valid_token"
        ),
        f"{_V4}.sparse_mla:DeepseekV4FlashMLAMetadata": (
            "... block_table block_size c128a_global_decode_topk_indices c128a_decode_topk_lens "
            "c128a_prefill_topk_indices"
        ),
        f"{_MLA}.sparse_swa:DeepseekSparseSWAMetadata": (
            "... block_table slot_mapping query_start_loc_cpu is_valid_token token_to_req_indices decode_swa_indices "
            "decode_swa_lens prefill_swa_indices prefill_swa_lens prefill_seq_lens_cpu"
        ),
        f"{_IMPL}._compute_fp8_mixed_batch": "self num_heads vllm_config sliding_window",
        f"{_IMPL}._forward_fp8_kv_mixed_batch": "self q kv_c_and_k_pe_cache topk_indices attn_metadata kernel_metadata",
        f"{_IMPL}._fp8_flash_mla_kernel": "self q kv_c_and_k_pe_cache topk_indices kernel_metadata topk_length",
        f"{_IMPL}._bf16_flash_mla_kernel": "self q kv_c_and_k_pe_cache topk_indices topk_length actual_num_heads out",
        f"{_MLA}.flashattn_mla_sparse:FlashAttnMLASparseBackend.validate_configuration": "... device_capability",
        f"{_INDEXER}:SparseAttnIndexer.forward_cuda": "self hidden_states q_quant k weights",
        f"{_INDEXER}:should_skip_indexer_scoring": "mla_metadata cudagraph_runtime_mode",
        "vllm.models.deepseek_v32.attention:sparse_attn_indexer": (
            "... k_cache_prefix kv_cache q_quant weights topk_tokens topk_indices_buffer"
        ),
        f"{_MLA}.indexer:DeepseekV32IndexerPrefillChunkMetadata": (
            "... block_table cu_seqlen_ks cu_seqlen_ke cu_seq_lens max_seqlen_k token_start token_end"
        ),
        f"{_MLA}.indexer:has_deep_gemm": "",
        f"{_MLA}.indexer:DeepseekV32IndexerPrefillMetadata": "... chunks shardq_gather_indices",
        f"{_MLA}.indexer:DeepSeekV32IndexerDecodeMetadata": "... block_table seq_lens decode_lens requires_padding",
    },
)

_KERNELS, _ATTENTION = "sglang.kernels.ops.attention", "sglang.srt.layers.attention"
_DSA = f"{_ATTENTION}.dsa_backend:DeepseekSparseAttnBackend"

SGLANG = Engine(
    name="sglang",
    tried=("1.0.1",),
    register="attn_sparse_mla_v4.integrations._sglang:register",
    replaces="the sparse attention, indexer logits and top-k of DeepSeek-V4, V3.2 and GLM-5",
    hooks={
        "sglang.srt.plugins.hook_registry:HookRegistry.register": "... target hook hook_type",
        f"{_KERNELS}.flash_mla_interface:flash_mla_sparse_fwd": (
            "q kv indices sm_scale d_v attn_sink topk_length use_legacy"
        ),
        f"{_KERNELS}.flash_mla_interface:flash_mla_with_kvcache": (
            "q k_cache block_table cache_seqlens head_dim_v tile_scheduler_metadata num_splits softmax_scale causal "
            "descale_q descale_k is_fp8_kvcache indices attn_sink extra_k_cache extra_indices_in_kvcache topk_length "
            "extra_topk_length kv_format use_legacy heads_per_group"
        ),
        "sglang.srt.models.deepseek_v4:MqaAttentionBase._kernel_num_heads": "self num_tokens",
        f"{_DSA}._flashmla_kv_q": "self q_nope q_rope",
        f"{_DSA}._forward_flashmla_kv": (
            "self q_all kv_cache v_head_dim sm_scale layer metadata page_table_1 forward_batch dcp_partial"
        ),
        f"{_DSA}._forward_flashmla_sparse": (
            "self q_all kv_cache v_head_dim page_table_1 sm_scale topk_length attn_sink allow_small_heads"
        ),
        f"{_DSA}._forward_fa3": (
            "self q_rope kv_cache v_head_dim q_nope page_table cache_seqlens cu_seqlens_q cu_seqlens_k max_seqlen_q "
            "sm_scale logit_cap page_size"
        ),
        f"{_KERNELS}.dsv4.topk:topk_transform_paged": (
            "scores seq_lens page_tables out_page_indices page_size out_raw_indices"
        ),
        f"{_KERNELS}.dsv4.topk:topk_transform_paged_v2": (
            "scores seq_lens page_tables out_page_indices page_size metadata out_raw_indices deterministic "
            "trigger_at_entry"
        ),
        f"{_KERNELS}.dsv4.topk:topk_transform_packed_v2": (
            "scores seq_lens page_tables out_page_indices page_size row_starts row_to_batch deterministic"
        ),
        f"{_ATTENTION}.mqa_logits_utils:mqa_logits_static_budget_bytes": "device_index",
        f"{_ATTENTION}.dsv4.metadata:PagedIndexerMetadata._mqa_logits_budget": "self num_rows",
    },
)
