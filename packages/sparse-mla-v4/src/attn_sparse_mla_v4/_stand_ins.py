"""The libraries that this package can stand in for."""

from attn_core.plugin.stand_ins import Module, StandIn

_OURS = "attn_sparse_mla_v4.compat.flash_mla"
# The library's metadata stays, since its dense decode needs that and ours does not read it.
_SPARSE = ("flash_mla_sparse_fwd", "flash_mla_with_kvcache")
_DENSE = ("flash_attn_varlen_func", "flash_attn_varlen_qkvpacked_func", "flash_attn_varlen_kvpacked_func")

FLASH_MLA = StandIn(
    name="flash_mla",
    distribution=("flash-mla", "1.0.0"),
    modules=(
        Module("flash_mla", _OURS, replaces=_SPARSE, lacks=_DENSE),
        Module(
            "flash_mla.flash_mla_interface",
            _OURS,
            replaces=_SPARSE,
            lacks=_DENSE,
            copy="vllm.third_party.flashmla.flash_mla_interface",
        ),
        Module("flash_mla.fused_norm_rope_attn_rope_cast", lacks=("prefill", "decode")),
    ),
)

DEEP_GEMM = StandIn(
    name="deep_gemm",
    distribution=("deep-gemm", "2.9.4"),
    modules=(
        Module("deep_gemm", "attn_sparse_mla_v4.compat.deep_gemm", copy="vllm.third_party.deep_gemm", hides_copy=True),
    ),
)
