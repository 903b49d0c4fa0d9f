"""Small transformers models, with every parameter that their initialisation leaves trivial drawn at random."""

from dataclasses import replace

import torch
from transformers import AutoConfig, AutoModelForCausalLM, DeepseekV4Config, DeepseekV4ForCausalLM

from attn_sparse_mla_v4.integrations import _v4

REAL_HEADS = {"head_dim": 512, "qk_rope_head_dim": 64, "index_head_dim": 128, "index_n_heads": 64}


def small_model(**changes):
    torch.manual_seed(0)
    yarn = {
        "rope_type": "yarn",
        "factor": 16.0,
        "original_max_position_embeddings": 65536,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
    }
    sizes = {
        "vocab_size": 64,
        "hidden_size": 64,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "head_dim": 32,
        "qk_rope_head_dim": 8,
        "q_lora_rank": 24,
        "o_groups": 2,
        "o_lora_rank": 16,
        "index_n_heads": 32,
        "index_head_dim": 16,
        "index_topk": 6,
        "sliding_window": 8,
        "compress_ratios": [0, 4, 128],
        "moe_intermediate_size": 16,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "num_hash_layers": 0,
    }
    return _drawn(DeepseekV4ForCausalLM(DeepseekV4Config(**{**sizes, "rope_parameters": yarn, **changes})))


def _drawn(model):
    for name, parameter in model.named_parameters():
        if "self_attn" in name:
            noise = torch.randn_like(parameter)
            is_matrix = parameter.ndim > 1 and "position_bias" not in name
            parameter.data = (
                noise / parameter.shape[1] ** 0.5 if is_matrix else (not name.endswith(".bias")) + noise / 2
            )
    return model.eval()


def prompts(tokens, *padding):
    ids = torch.randint(3, 64, (len(padding), tokens))
    return {"input_ids": ids, "attention_mask": (torch.arange(tokens) >= torch.tensor(padding)[:, None]).long()}


def config_of(model):
    return replace(_v4.config_of(model.model.layers[0].self_attn), ratios=(0, 4, 128))


def checkpoint_of(model):
    """The attention layers' tensors under their released names."""
    renames = {
        "model.": "",
        "self_attn": "attn",
        "compressor.indexer": "indexer.compressor",
        "indexer.compressor.q_b_proj": "indexer.wq_b",
        "compressor.scorer.": "",
        "compressor.kv_norm": "compressor.norm",
        "q_a_proj": "wq_a",
        "q_a_norm": "q_norm",
        "q_b_proj": "wq_b",
        "kv_proj": "wkv",
        "gate_proj": "wgate",
        "position_bias": "ape",
        "sinks": "attn_sink",
        "o_a_proj": "wo_a",
        "o_b_proj": "wo_b",
    }
    tensors = {name: x for name, x in model.state_dict().items() if "self_attn" in name}
    for old, new in renames.items():
        tensors = {name.replace(old, new): x for name, x in tensors.items()}
    return tensors


REAL_LATENTS = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128}


def small_dsa_model(family, **changes):
    """`family` is "deepseek_v32" or "glm_moe_dsa". The second shares its first layer's selection."""
    torch.manual_seed(0)
    sizes = {
        "vocab_size": 64,
        "hidden_size": 64,
        "intermediate_size": 32,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "q_lora_rank": 24,
        "kv_lora_rank": 32,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 24,
        "index_n_heads": 32,
        "index_head_dim": 16,
        "index_topk": 12,
        "mlp_layer_types": ["dense"] * 3,
        **({"indexer_types": ["full", "shared", "full"]} if family == "glm_moe_dsa" else {}),
    }
    return _drawn(AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | changes)))
