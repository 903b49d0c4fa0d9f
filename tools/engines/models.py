"""Models of a few layers with the released attention sizes, and random weights under which attention matters."""

import json
import zlib
from pathlib import Path
from typing import Any

import torch

VOCABULARY, CONTEXT = 8192, 2**17 + 256
_CODES = 32.0  # the standard deviation of an FP8 weight's codes
_SHARED = {
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 2**18,
    "dtype": "bfloat16",
    "n_routed_experts": 16,
    "n_shared_experts": 1,
    "hidden_act": "silu",
    "norm_topk_prob": True,
    "topk_method": "noaux_tc",
    "qk_rope_head_dim": 64,
    "index_head_dim": 128,
    "num_nextn_predict_layers": 1,
    "tie_word_embeddings": False,
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "scale_fmt": "ue8m0",
        "weight_block_size": [128, 128],
    },
}


def config(model: str, heads: int, layers: int) -> dict[str, Any]:
    """V4-Flash or GLM-5, with 16 experts. With fewer than 64 heads it is one rank's share under tensor parallelism."""
    shared = {**_SHARED, "num_hidden_layers": layers, "num_attention_heads": heads, "moe_intermediate_size": 32 * heads}
    if model == "v4":
        yarn = {
            "type": "yarn",
            "factor": 16,
            "original_max_position_embeddings": 2**14,
            "beta_fast": 32,
            "beta_slow": 1,
        }
        return shared | {
            "architectures": ["DeepseekV4ForCausalLM"],
            "model_type": "deepseek_v4",
            "hidden_size": 4096,
            "head_dim": 512,
            "num_key_value_heads": 1,
            "q_lora_rank": 1024,
            "o_groups": heads // 8,
            "o_lora_rank": 1024,
            "index_n_heads": 64,
            "index_topk": 512,
            "sliding_window": 128,
            "compress_ratios": [0, *([4, 128] * layers)[: layers - 1], 0],
            "compress_rope_theta": 160000,
            "rope_theta": 10000,
            "rope_scaling": yarn,
            "num_hash_layers": 0,
            "num_experts_per_tok": 6,
            "scoring_func": "sqrtsoftplus",
            "routed_scaling_factor": 1.5,
            "swiglu_limit": 10.0,
            "expert_dtype": "fp8",
            "hc_mult": 4,
            "hc_sinkhorn_iters": 20,
            "hc_eps": 1e-6,
            "rms_norm_eps": 1e-6,
            "attention_bias": False,
        }
    return shared | {
        "architectures": ["GlmMoeDsaForCausalLM"],
        "model_type": "glm_moe_dsa",
        "hidden_size": 6144,
        "num_key_value_heads": heads,
        "q_lora_rank": 2048,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "index_n_heads": 32,
        "index_topk": 2048,
        "indexer_rope_interleave": True,
        "rope_interleave": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1000000},
        "intermediate_size": 192 * heads,
        "first_k_dense_replace": 1,
        "moe_layer_freq": 1,
        "num_experts_per_tok": 8,
        "n_group": 1,
        "topk_group": 1,
        "scoring_func": "sigmoid",
        "routed_scaling_factor": 2.5,
    }


def write_config(folder: Path, settings: dict[str, Any]) -> str:
    (folder / "config.json").write_text(json.dumps(settings))
    return str(folder)


def _is_output(name: str) -> bool:
    return ".wo_b." in name or ".o_proj." in name


@torch.no_grad()
def draw_weights(model: torch.nn.Module, attention_gain: float = 4) -> None:
    """The engines' dummy weights are so small that no layer changes the logits. These depend only on their names."""
    for name, weight in model.named_parameters():
        generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
        normal = torch.randn(weight.shape, generator=generator, device=weight.device)
        if "scale" in name and weight.ndim > 1:
            # A small change can route a token to another expert, which must not drown the attention's part.
            gain = attention_gain if _is_output(name) else 0.125 if "experts.w2" in name else 1
            weight.fill_(gain * 2.0 ** -((weight.shape[-1] * 128).bit_length() // 2) / _CODES)
        elif weight.dtype == torch.float8_e4m3fn:
            weight.copy_(normal * _CODES)
        elif weight.ndim > 1:
            weight.copy_(normal if "embed" in name else normal * weight.shape[-1] ** -0.5)
        else:
            weight.fill_(1 if "scale" in name or ("norm" in name and not name.endswith("bias")) else 0)


def zero_attention(model: torch.nn.Module) -> None:
    for name, weight in model.named_parameters():
        if _is_output(name) and weight.dtype == torch.float8_e4m3fn:
            weight.data.view(torch.uint8).zero_()
