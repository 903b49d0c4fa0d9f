"""Our attention layer in transformers' DeepSeek-V4 models."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from attn_core.plugin import without_backward
from attn_sparse_mla_v4._layer import snapshot, steps
from attn_sparse_mla_v4._layer.config import CSA, SLIDING, Rope, V4Config
from attn_sparse_mla_v4._layer.pages import PAGE_TOKENS
from attn_sparse_mla_v4._layer.projections import FloatProjections, LayerWeights
from attn_sparse_mla_v4._layer.state import V4State, check_quantize
from attn_sparse_mla_v4._ops.gemm.stages import linear_in_fp32
from attn_sparse_mla_v4.integrations import _v4_inputs as inputs

__all__ = ["enable_v4"]

_MEMORY = "attn_v4_memory"  # an attribute of each of the cache's layers
_CHUNK = 8192  # the tokens of one step


def enable_v4(model: nn.Module, *, quantize: bool = False) -> None:
    """Makes every attention layer of the model run through our kernels, for inference. Its parameters stay as they are.

    Args:
        model: A transformers DeepSeek-V4 model, with or without a head.
        quantize: Keeps keys and entries in FP8 and scores them in FP8, as inference engines do. It takes the released
            models' head sizes. False keeps the model's dtype throughout.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model has type {type(model).__name__}; it takes a transformers DeepSeek-V4 model")
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Attention

    layers = {module: _config(module) for module in model.modules() if isinstance(module, DeepseekV4Attention)}
    if not layers:
        raise ValueError(f"model is a {type(model).__name__}, which has no DeepseekV4Attention; it takes one that has")
    for config in layers.values():
        check_quantize(config, quantize)
    for module, config in layers.items():
        # Where accelerate has wrapped the method to move tensors, its wrapper stays.
        name = "_old_forward" if hasattr(module, "_old_forward") else "forward"
        setattr(module, name, partial(_forward, module, config, quantize))


def _rope(parameters: dict[str, Any]) -> Rope:
    kind, theta = parameters["rope_type"], float(parameters["rope_theta"])
    if kind == "default":
        return Rope(theta)
    if kind != "yarn" or parameters.get("attention_factor") != 1:
        raise ValueError(
            f"the model's rope has {parameters}; it takes the type default, or yarn with an attention_factor of 1"
        )
    betas = parameters.get("beta_fast") or 32.0, parameters.get("beta_slow") or 1.0
    return Rope(theta, parameters["factor"], parameters["original_max_position_embeddings"], *betas)


def _config(module: Any) -> V4Config:
    """Of a model that has only this layer."""
    theirs = module.config
    return V4Config(
        hidden_size=theirs.hidden_size,
        heads=theirs.num_attention_heads,
        q_rank=theirs.q_lora_rank,
        o_groups=theirs.o_groups,
        o_rank=theirs.o_lora_rank,
        head_dim=theirs.head_dim,
        rope_dim=theirs.qk_rope_head_dim,
        index_topk=theirs.index_topk,
        index_heads=theirs.index_n_heads,
        index_dim=theirs.index_head_dim,
        ratios=(theirs.compress_rates.get(module.layer_type, SLIDING),),
        window=theirs.sliding_window,
        eps=theirs.rms_norm_eps,
        sliding_rope=_rope(theirs.rope_parameters["main"]),
        compress_rope=_rope(theirs.rope_parameters["compress"]),
    )


class _Unrounded(TorchFunctionMode):
    """Under it a projection returns fp32. It is still the model's own module, with its adapters and hooks."""

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        return (linear_in_fp32 if func is nn.functional.linear else func)(*args, **(kwargs or {}))


def _weights(module: Any, ratio: int, device_type: str) -> LayerWeights:
    """Of all the layer's work, only the model's own large projections follow autocast."""
    autocast = partial(
        torch.autocast, device_type, torch.get_autocast_dtype(device_type), torch.is_autocast_enabled(device_type)
    )
    compressors = [module.compressor] if ratio else []
    compressors += [module.compressor.indexer] if ratio == CSA else []
    small = [each for part in compressors for each in (part.kv_proj, part.gate_proj)]
    small += [module.compressor.indexer.scorer.weights_proj] if ratio == CSA else []

    def dense(x: Tensor) -> list[Tensor]:
        with _Unrounded():
            return [each(x).float() for each in small]

    def project(name: str, x: Tensor) -> Tensor:
        with autocast():
            return module.get_submodule(name)(x).to(x.dtype)

    projections = FloatProjections(
        lambda x: (project("q_a_proj", x), project("kv_proj", x)),
        *(partial(project, name) for name in ("q_b_proj", "compressor.indexer.q_b_proj", "o_a_proj", "o_b_proj")),
    )
    return LayerWeights(
        projections,
        dense,
        module.q_a_norm.weight.float(),
        module.kv_norm.weight.float(),
        module.sinks.float(),
        [(part.position_bias.float(), part.kv_norm.weight.float()) for part in compressors],
    )


class _Memory(NamedTuple):
    state: V4State
    is_real: Tensor
    """[rows, tokens so far] on the CPU: false for padding."""


def _row_names(layer: Any, x: Tensor) -> Tensor:
    """All that the cache's own keys hold. A static cache may have been given its shape already."""
    like = layer.keys if layer.is_initialized and layer.keys.ndim == 4 else x.new_empty(0, 1, 0, 1, dtype=torch.float32)
    names = torch.arange(len(x), device=x.device).to(like.dtype)
    return names.view(-1, 1, 1, 1).expand(-1, like.shape[1], x.shape[1], like.shape[3])


def _recall(cache: Any, number: int, x: Tensor) -> _Memory | None:
    """The cache keeps its own length, from which the model derives masks."""
    from transformers.cache_utils import DynamicSlidingWindowLayer, StaticSlidingWindowLayer

    layer = cache.layers[number] if number < len(cache.layers) else None
    if not isinstance(layer, (DynamicSlidingWindowLayer, StaticSlidingWindowLayer)):
        raise ValueError(
            f"cache is a {type(cache).__name__} whose layer {number} is {type(layer).__name__}; "
            "enable_v4 takes a DynamicCache or StaticCache that was made with the model's config"
        )
    memory: _Memory | None = getattr(layer, _MEMORY, None)
    if not (seen := int(cache.get_seq_length(number))):
        return None
    if memory is None or memory.is_real.shape[1] != seen:
        raise ValueError(
            f"cache has {seen} tokens, of which enable_v4 saw {memory.is_real.shape[1] if memory else 0}; "
            "it takes one that was neither cropped nor filled by another model"
        )
    names = layer.keys[:, 0, 0, 0].cpu()
    if len(memory.is_real) != len(x) or not torch.equal(names, _row_names(layer, x)[:, 0, 0, 0].cpu()):
        raise ValueError("cache has had its rows reordered, as by beam search; enable_v4 takes num_beams=1")
    if memory.state.lengths != memory.is_real.sum(1).tolist():
        raise ValueError("cache was changed by a call that failed, or through a shallow copy; it takes a new one")
    if memory.state._dtype != x.dtype:
        raise ValueError(f"hidden_states has dtype {x.dtype}; this cache takes {memory.state._dtype}, as before")
    return memory


def _with_room(memory: _Memory | None, config: V4Config, quantize: bool, x: Tensor, length: int) -> V4State:
    rows, tokens, _ = x.shape
    batch = min(rows * tokens, max(rows, _CHUNK))
    if memory and length <= memory.state.max_length and batch <= memory.state.max_batch:
        return memory.state
    pages = -(-length * 5 // 4 // PAGE_TOKENS)
    state = V4State(
        config,
        sequences=rows,
        pages=rows * pages,
        max_length=pages * PAGE_TOKENS,
        max_batch=batch,
        quantize=quantize,
        dtype=x.dtype,
        device=x.device,
    )
    if memory:
        for row, kept in enumerate(memory.state.lengths):
            snapshot.restore(state, row, kept, snapshot.snapshot(memory.state, row))
    return state


def _attend(state: V4State, weights: LayerWeights, x: Tensor, is_real: Tensor) -> Tensor:
    out, step = torch.zeros_like(x), max(1, _CHUNK // len(x))
    for part in (slice(first, first + step) for first in range(0, x.shape[1], step)):
        if chunks := {row: count for row, count in enumerate(is_real[:, part].sum(1).tolist()) if count}:
            where = is_real[:, part].nonzero().to(x.device).unbind(1)
            state.advance(chunks)
            try:
                out[:, part][where] = steps.Step(state, 0, weights).run(x[:, part][where])
            except BaseException:
                state.abandon()
                raise
    return out


@torch.compiler.disable  # it reads the masks, and a static cache makes `generate` compile the model
def _forward(
    module: Any,
    config: V4Config,
    quantize: bool,
    hidden_states: Tensor,
    position_embeddings: object,
    position_ids: Tensor,
    attention_mask: dict[str, Tensor],
    cache: Any = None,
    **options: object,
) -> tuple[Tensor, None]:
    inputs.check_options(module, options)
    x, (rows, tokens, _), (ratio,), number = hidden_states, hidden_states.shape, config.ratios, module.layer_idx
    memory = None if cache is None else _recall(cache, number, x)
    earlier = memory.is_real if memory else torch.zeros(rows, 0, dtype=torch.bool, device="cpu")
    first_key = 0 if cache is None else int(cache.get_mask_sizes(tokens, number)[1])
    is_real = inputs.real_tokens(
        attention_mask.get("sliding_attention"), rows, tokens, earlier, first_key, config.window
    )
    if ratio:
        inputs.check_compression(attention_mask.get("compression"), is_real, tokens)
    inputs.check_positions(position_ids, is_real, tokens, ratio)

    weights = _weights(module, ratio, x.device.type)
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        state = _with_room(memory, config, quantize, x, is_real.shape[1])
        out = _attend(state, weights, x, is_real[:, -tokens:])
    if cache is not None:
        names = _row_names(cache.layers[number], x)
        cache.update(names, names, number)
        setattr(cache.layers[number], _MEMORY, _Memory(state, is_real))
    return without_backward("a model under enable_v4", out, x, *module.parameters()), None
