"""The declarations of core's own ops."""

from attn_core._dispatch.declarations import API_VERSION, Op, Plugin

_ATTENTION = Op(
    name="attention",
    dims={"head_dim": 128},
    features=(
        *("gqa", "lse", "causal", "window", "dense_mask", "value_dim", "structured_mask", "sequences"),
        *("softcap", "sink", "alibi", "dropout", "score_mod", "mask_mod"),
    ),
    reference="attn_core._ops.attention.reference:forward",
    cases="attn_core._ops.attention.cases:SCENARIOS",
)
_BLOCK_SPARSE = Op(
    name="block_sparse_attention",
    dims={"head_dim": 128, "block_size": 64},
    features=("gqa", "lse", "deterministic", "int8"),
    reference="attn_core._ops.block_sparse.reference:forward",
    cases="attn_core._ops.block_sparse.cases:SCENARIOS",
)
_SPARSE_MLA = Op(
    name="sparse_mla",
    dims={"d_qk": 512, "rope_dim": 64},
    occasional_dims=("waiting_sms",),
    features=(
        "fp8_cache",
        "v41_cache",
        "no_rope_cache",
        "extra_pool",
        "q_rope",
        "q_rope_without_norm",
        "fp8_out",
        "fp8_out_block_32",
        "signals",
        "max_sms",
        "batch_invariant",
    ),
    reference="attn_core._ops.sparse_mla.reference:forward",
    cases="attn_core._ops.sparse_mla.cases:SCENARIOS",
    differentiable=False,
    backward="sparse_mla_backward",
)
_SPARSE_MLA_BACKWARD = Op(
    name="sparse_mla_backward",
    dims={"d_qk": 512},
    features=("deterministic",),
    reference="attn_core._ops.sparse_mla.backward_reference:backward",
    cases="attn_core._ops.sparse_mla.backward_cases:SCENARIOS",
    differentiable=False,
    auxiliary=True,
)
CORE = Plugin(api_version=API_VERSION, ops=(_ATTENTION, _BLOCK_SPARSE, _SPARSE_MLA, _SPARSE_MLA_BACKWARD))
