"""Names our classes to vLLM, which imports them only when it builds such a model."""

from vllm import ModelRegistry
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend


def register() -> None:
    ModelRegistry.register_model("DeepseekV4ForCausalLM", f"{__package__}.v4_model:DeepseekV4ForCausalLM")
    register_backend(AttentionBackendEnum.FLASHMLA_SPARSE, f"{__package__}.dsa.SparseBackend")
    register_backend(AttentionBackendEnum.FLASH_ATTN_MLA_SPARSE, f"{__package__}.dsa.SecondChoiceBackend")
