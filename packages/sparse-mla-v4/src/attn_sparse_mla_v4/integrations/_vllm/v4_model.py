"""vLLM's V4, built with our attention layer. Draft models are built after it, and so get that layer too."""

from vllm.config import VllmConfig
from vllm.models import deepseek_v4
from vllm.platforms import current_platform


class DeepseekV4ForCausalLM(deepseek_v4.DeepseekV4ForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        if current_platform.is_cuda():  # the other platforms have models of their own
            from attn_sparse_mla_v4.integrations._vllm import v4

            v4.install()
        super().__init__(vllm_config=vllm_config, prefix=prefix)
