"""Our sparse attention in transformers' DeepSeek-V4, DeepSeek-V3.2 and GLM-5 models."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from attn_core.plugin import caches, checks
from attn_sparse_mla_v4._layer.state import check_quantize
from attn_sparse_mla_v4.integrations import _dsa, _v4, _v4_inputs
from attn_sparse_mla_v4.integrations._indexer_losses import IndexerLosses

__all__ = ["enable_dsa", "enable_v4"]


def _layers(model: nn.Module, *kinds: type) -> list[Any]:
    names = " or ".join(kind.__name__ for kind in kinds)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model has type {type(model).__name__}; it takes a transformers model with a {names}")
    if not (layers := [module for module in model.modules() if isinstance(module, kinds)]):
        raise ValueError(f"model is a {type(model).__name__}, which has no {names}; it takes one that has")
    return layers


def _replace_forward(module: nn.Module, forward: Callable[..., Any], *arguments: object) -> None:
    """Where accelerate has wrapped the method to move tensors, its wrapper stays."""
    setattr(
        module, "_old_forward" if hasattr(module, "_old_forward") else "forward", partial(forward, module, *arguments)
    )


def enable_v4(
    model: nn.Module, *, quantize: bool = False, indexer_loss: str | None = None, indexer_loss_weight: float = 1.0
) -> None:
    """Makes every attention layer of the model run through our kernels. Its parameters stay as they are.

    Args:
        model: A transformers DeepSeek-V4 model, with or without a head.
        quantize: Keeps keys and entries in FP8 and scores them in FP8, as inference engines do. It takes the released
            models' head sizes. False keeps the model's dtype throughout. In training, only the scores are FP8.
        indexer_loss: In training mode, the output also has the indexers' `indexer_loss`: "sparse" over what each token
            selects, or "dense" over all that it sees.
        indexer_loss_weight: The factor with which that joins the output's `loss`, if there is one.
    """
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Attention, DeepseekV4Model

    layers = {module: _v4.config_of(module) for module in _layers(model, DeepseekV4Attention)}
    for config in layers.values():
        check_quantize(config, quantize)
    losses = IndexerLosses(indexer_loss, indexer_loss_weight)
    losses.attach(model)
    reading = _v4.Reading(any(config.ratios[0] for config in layers.values()), max(x.layer_idx for x in layers))
    for module, config in layers.items():
        _replace_forward(module, _v4.forward, config, quantize, reading, losses)
    for module in model.modules():
        is_hooked = _v4_inputs.keep_padding_flat in module._forward_pre_hooks.values()
        if isinstance(module, DeepseekV4Model) and not is_hooked:
            module.register_forward_pre_hook(_v4_inputs.keep_padding_flat, with_kwargs=True)


def enable_dsa(
    model: nn.Module, *, quantize: bool = False, indexer_loss: str | None = None, indexer_loss_weight: float = 1.0
) -> None:
    """Makes every attention layer of the model attend only to the latents that it selects.

    Its parameters and its cache stay as they are. Memory no longer grows with the square of the length.

    Args:
        model: A transformers `deepseek_v32` or `glm_moe_dsa` model, with or without a head.
        quantize: The indexer scores in FP8, as inference engines do. That is far faster on long inputs, and can change
            a selection near its cut-off.
        indexer_loss: In training mode, the output also has the indexers' `indexer_loss`: "sparse" over what each token
            selects, or "dense" over all that it sees.
        indexer_loss_weight: The factor with which that joins the output's `loss`, if there is one.
    """
    from transformers.models.deepseek_v32.modeling_deepseek_v32 import DeepseekV32Attention
    from transformers.models.glm_moe_dsa.modeling_glm_moe_dsa import GlmMoeDsaAttention

    layers = _layers(model, DeepseekV32Attention, GlmMoeDsaAttention)
    checks.check_flag("quantize", quantize)
    for module in layers:
        if module.kv_lora_rank > caches.VALUE_DIM:
            raise ValueError(f"the model's kv_lora_rank is {module.kv_lora_rank}; it takes up to {caches.VALUE_DIM}")
        if quantize and module.config.index_head_dim % 16:
            raise ValueError(
                f"quantize is True, which takes a multiple of 16 as index_head_dim, not {module.config.index_head_dim}"
            )
    losses = IndexerLosses(indexer_loss, indexer_loss_weight)
    losses.attach(model)
    for module in layers:
        family = _dsa.family_of(is_glm=isinstance(module, GlmMoeDsaAttention))
        _replace_forward(module, _dsa.forward, family, losses)
        if module.indexer is not None:
            _replace_forward(module.indexer, _dsa.index, family, quantize)
