"""transformers' architectures, shrunk to a few thousand parameters."""

import torch
import transformers

_SIZES = {
    ("vocab_size", "vocab_size_per_layer_input"): 99,
    ("hidden_size", "d_model", "n_embd", "embed_dim", "dim", "word_embed_proj_dim", "embedding_size", "hidden_dim"): 32,
    (
        "intermediate_size",
        "ffn_dim",
        "d_ff",
        "n_inner",
        "moe_intermediate_size",
        "shared_expert_intermediate_size",
        "encoder_ffn_dim",
        "decoder_ffn_dim",
        "ffn_hidden_size",
        "intermediate_size_mlp",
        "shared_intermediate_size",
        "dense_intermediate_size",
        "expert_ffn_hidden_size",
    ): 32,
    (
        "num_attention_heads",
        "n_head",
        "n_heads",
        "num_heads",
        "encoder_attention_heads",
        "decoder_attention_heads",
        "num_key_value_heads",
        "num_kv_heads",
        "index_n_heads",
        "linear_num_key_heads",
        "linear_num_value_heads",
        "num_experts",
        "num_local_experts",
        "n_routed_experts",
        "moe_num_experts",
        "swa_num_attention_heads",
        "swa_num_key_value_heads",
        "num_global_key_value_heads",
    ): 4,
    (
        "num_hidden_layers",
        "n_layer",
        "n_layers",
        "num_layers",
        "encoder_layers",
        "decoder_layers",
        "num_decoder_layers",
        "depth",
    ): 4,
    (
        "head_dim",
        "d_kv",
        "v_head_dim",
        "qk_nope_head_dim",
        "qk_rope_head_dim",
        "rotary_dim",
        "swa_head_dim",
        "linear_key_head_dim",
        "linear_value_head_dim",
        "global_head_dim",
        "hidden_size_per_layer_input",
    ): 8,
    ("kv_lora_rank", "q_lora_rank", "o_lora_rank", "index_head_dim", "mamba_d_state", "mamba_chunk_size"): 16,
    ("num_experts_per_tok", "moe_topk", "o_groups", "moe_k", "num_experts_per_token"): 2,
    ("n_group", "topk_group", "first_k_dense_replace"): 1,
    ("sliding_window", "attention_chunk_size", "local_attention", "index_topk"): 6,
    ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"): 0,
}
_SMALL = {name: size for names, size in _SIZES.items() for name in names}
_OFTEN_UNSET = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")


def _shrunk(kind, settings):
    changes = {name: size for name, size in _SMALL.items() if type(settings.get(name)) is int and settings[name]}
    changes |= {name: _SMALL[name] for name in _OFTEN_UNSET if settings.get(name, 0) is None}
    for name, inner in getattr(kind, "sub_configs", {}).items():
        if isinstance(settings.get(name), dict):
            own = (
                transformers.CONFIG_MAPPING[settings[name]["model_type"]] if inner is transformers.AutoConfig else inner
            )
            changes[name] = _shrunk(own, settings[name])
    if isinstance(kinds := settings.get("layer_types"), list):
        changes["layer_types"] = (list(dict.fromkeys(kinds)) * 4)[:4]
    if "qk_rope_head_dim" in changes:
        changes.pop("head_dim", None)
    return changes | ({"model_type": settings["model_type"]} if settings.get("model_type") else {})


def tiny_model(model_type, auto_class, implementation):
    """The same weights for any implementation, large enough that attention matters."""
    kind = transformers.CONFIG_MAPPING[model_type]
    config = kind(**{name: x for name, x in _shrunk(kind, kind().to_dict()).items() if name != "model_type"})
    with torch.device("meta"):
        if (count := auto_class.from_config(config, attn_implementation="eager").num_parameters()) > 2e7:
            raise MemoryError(f"{model_type} still has {count} parameters")
    torch.manual_seed(0)
    model = auto_class.from_config(config, attn_implementation=implementation, dtype=torch.float32).eval()
    for parameter in model.parameters():
        if parameter.ndim == 2 and parameter.is_floating_point():
            parameter.data.normal_(std=parameter.shape[1] ** -0.5)
    return model


def logits(model):
    """Of real tokens: with no mask, and with padding on the right and on the left."""
    ids = torch.randint(3, 90, (2, 19), generator=torch.Generator().manual_seed(0))
    has_decoder = model.config.is_encoder_decoder
    results = []
    for is_real in (None, torch.arange(19) < torch.tensor([[19], [12]]), torch.arange(19) >= torch.tensor([[0], [5]])):
        given = {} if is_real is None else {"attention_mask": is_real.long()}
        given |= {"decoder_input_ids": ids[:, :7]} if has_decoder else {}
        with torch.no_grad():
            out = model(input_ids=ids, **given).logits
        results.append(out if is_real is None or has_decoder else out[is_real])
    return results


def generated(model):
    ids = torch.randint(3, 90, (2, 11), generator=torch.Generator().manual_seed(0))
    return model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=3,
        min_new_tokens=3,
        do_sample=False,
        num_beams=1,
        output_logits=True,
        return_dict_in_generate=True,
        pad_token_id=0,
        decoder_start_token_id=0,
    ).logits
