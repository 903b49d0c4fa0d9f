"""Our attention layer in transformers' DeepSeek-V4 models."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from attn_sparse_mla_v4.layer import snapshot
from attn_sparse_mla_v4.layer.config import CSA, SLIDING, Rope, V4Config
from attn_sparse_mla_v4.layer.pages import PAGE_TOKENS
from attn_sparse_mla_v4.layer.projections import FloatProjections, LayerWeights
from attn_sparse_mla_v4.layer.state import V4State, check_quantize
from attn_sparse_mla_v4.layer.steps import Step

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
        hidden_size=theirs.hidden_size, heads=theirs.num_attention_heads, q_rank=theirs.q_lora_rank,
        o_groups=theirs.o_groups, o_rank=theirs.o_lora_rank, head_dim=theirs.head_dim, rope_dim=theirs.qk_rope_head_dim,
        index_topk=theirs.index_topk, index_heads=theirs.index_n_heads, index_dim=theirs.index_head_dim,
        ratios=(theirs.compress_rates.get(module.layer_type, SLIDING),), window=theirs.sliding_window,
        eps=theirs.rms_norm_eps, sliding_rope=_rope(theirs.rope_parameters["main"]),
        compress_rope=_rope(theirs.rope_parameters["compress"]),
    )  # fmt: skip


def _weights(module: Any, ratio: int) -> LayerWeights:
    compressors = [module.compressor] if ratio else []
    compressors += [module.compressor.indexer] if ratio == CSA else []
    dense = [each for part in compressors for each in (part.kv_proj, part.gate_proj)]
    dense += [module.compressor.indexer.scorer.weights_proj] if ratio == CSA else []
    projections = FloatProjections(
        lambda x: (module.q_a_proj(x), module.kv_proj(x)), module.q_b_proj,
        lambda latent: module.compressor.indexer.q_b_proj(latent), module.o_a_proj, module.o_b_proj,
    )  # fmt: skip
    return LayerWeights(
        projections, lambda x: [each(x) for each in dense], module.q_a_norm.weight.float(),
        module.kv_norm.weight.float(), module.sinks.float(),
        [(part.position_bias.float(), part.kv_norm.weight.float()) for part in compressors],
    )  # fmt: skip


@dataclass(frozen=True)
class _Memory:
    state: V4State
    seen: int
    """Tokens of each row so far, padding included."""
    has_ended: Tensor
    """Whether padding has followed a row's real tokens."""


def _recall(cache: Any, layer: int, x: Tensor) -> _Memory | None:
    """Keeps the cache's own length, from which the model derives masks. Its keys only name the rows of the batch."""
    if cache is None:
        return None
    memory: _Memory | None = getattr(cache.layers[layer], _MEMORY, None)
    seen = int(cache.get_seq_length(layer))
    if seen and (memory is None or memory.seen != seen):
        raise ValueError(
            f"cache has {seen} tokens, of which enable_v4 saw {memory.seen if memory else 0}; "
            "it takes one that was neither cropped nor filled by another model"
        )
    rows = torch.arange(len(x), dtype=torch.float32, device=x.device)
    if seen and not torch.equal(cache.layers[layer].keys[:, 0, -1, 0], rows):
        raise ValueError("cache has had its rows reordered, as by beam search; enable_v4 takes num_beams=1")
    return memory if seen else None


def _with_room(memory: _Memory | None, config: V4Config, quantize: bool, x: Tensor) -> _Memory:
    rows, tokens, _ = x.shape
    length, batch = tokens + (memory.seen if memory else 0), min(rows * tokens, max(rows, _CHUNK))
    if memory and length <= memory.state.max_length and batch <= memory.state.max_batch:
        return memory
    pages = -(-length * 5 // 4 // PAGE_TOKENS)
    state = V4State(
        config, sequences=rows, pages=rows * pages, max_length=pages * PAGE_TOKENS, max_batch=batch, quantize=quantize,
        dtype=x.dtype, device=x.device,
    )  # fmt: skip
    if memory is None:
        return _Memory(state, 0, torch.zeros(rows, dtype=torch.bool))
    for row, kept in enumerate(memory.state.lengths):
        snapshot.restore(state, row, kept, snapshot.snapshot(memory.state, row))
    return replace(memory, state=state)


def _check_positions(is_real: Tensor, position_ids: Tensor, memory: _Memory, ratio: int) -> Tensor:
    """Returns `has_ended` after these tokens."""
    counts = torch.tensor(memory.state.lengths)[:, None] + is_real.cumsum(1)
    has_ended = memory.has_ended[:, None] | ((counts > 0) & ~is_real).cumsum(1).bool()
    if (gaps := (is_real & has_ended).nonzero()).numel():
        raise ValueError(
            f"attention_mask has padding between the tokens of row {gaps[0, 0]}; it takes it only at the ends"
        )
    # Without entries only distances matter, and the model may then count padding too.
    given, slots = position_ids.cpu().expand_as(counts), memory.seen + torch.arange(is_real.shape[1])
    if (wrong := (is_real & (given != counts - 1) & (bool(ratio) | (given != slots))).nonzero()).numel():
        row, token = wrong[0].tolist()
        raise ValueError(
            f"position_ids has {int(given[row, token])} at token {token} of row {row}; "
            f"it takes {int(counts[row, token] - 1)}, the number of tokens before it"
        )
    return has_ended[:, -1]


def _forward(
    module: Any, config: V4Config, quantize: bool, hidden_states: Tensor, position_embeddings: object,
    position_ids: Tensor, attention_mask: dict[str, Tensor], cache: Any = None, **_: object,
) -> tuple[Tensor, None]:  # fmt: skip
    if module.training and torch.is_grad_enabled():
        raise ValueError("the model is in training mode, but enable_v4 gives no gradients; call model.eval()")
    x, (rows, tokens, _size), (ratio,) = hidden_states, hidden_states.shape, config.ratios
    # A real token sees itself.
    is_real = (
        attention_mask["sliding_attention"][:, 0, :, -tokens:].diagonal(dim1=1, dim2=2).expand(rows, -1).cpu() == 0
    )
    memory = _with_room(_recall(cache, module.layer_idx, x), config, quantize, x)
    has_ended = _check_positions(is_real, position_ids, memory, ratio)

    out, weights, step = torch.zeros_like(x), _weights(module, ratio), max(1, _CHUNK // rows)
    for part in (slice(first, first + step) for first in range(0, tokens, step)):
        if chunks := {row: count for row, count in enumerate(is_real[:, part].sum(1).tolist()) if count}:
            where = is_real[:, part].nonzero().to(x.device).unbind(1)
            memory.state.advance(chunks)
            with torch.no_grad():
                out[:, part][where] = Step(memory.state, 0, weights).run(x[:, part][where])

    if cache is not None:
        names = torch.arange(rows, dtype=torch.float32, device=x.device).view(-1, 1, 1, 1).expand(-1, -1, tokens, -1)
        cache.update(names, names, module.layer_idx)
        setattr(cache.layers[module.layer_idx], _MEMORY, _Memory(memory.state, memory.seen + tokens, has_ended))
    return out, None
