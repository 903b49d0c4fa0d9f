"""The attention layers of transformers' DeepSeek-V4, as `enable_v4` leaves them."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from attn_core.plugin import without_backward
from attn_sparse_mla_v4._layer import steps
from attn_sparse_mla_v4._layer.config import CSA, SLIDING, Rope, V4Config
from attn_sparse_mla_v4._layer.plan import sent
from attn_sparse_mla_v4._layer.projections import FloatProjections, LayerWeights
from attn_sparse_mla_v4._ops.gemm.stages import linear_in_fp32
from attn_sparse_mla_v4._ops.slicing import slices
from attn_sparse_mla_v4.integrations import _v4_cache, _v4_training
from attn_sparse_mla_v4.integrations import _v4_inputs as inputs
from attn_sparse_mla_v4.integrations._indexer_losses import IndexerLosses
from attn_sparse_mla_v4.integrations._options import PACKING, check_options

_UNFILLED = "attn_kernels_trained_layers"  # an attribute of a cache
_read: WeakIdKeyDictionary = WeakIdKeyDictionary()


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


def config_of(module: Any) -> V4Config:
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


def _attend(memory: _v4_cache.Memory, weights: LayerWeights, x: Tensor) -> Tensor:
    state, is_real = memory.state, memory.is_real[:, -x.shape[1] :]
    out, step = torch.zeros_like(x), max(1, _v4_cache.CHUNK // len(x))
    for part in slices(x.shape[1], step):
        counts = zip(memory.sequences, is_real[:, part].sum(1).tolist(), strict=True)
        if chunks := {sequence: count for sequence, count in counts if count}:
            where = sent(is_real[:, part].nonzero(), x.device).unbind(1)
            state.advance(chunks)
            try:
                out[:, part][where] = steps.Step(state, 0, weights).run(x[:, part][where])
            except BaseException:
                state.abandon()
                raise
    return out


@dataclass
class Reading:
    """What the first layer of a call has learnt from the device, for the later ones."""

    has_entries: bool
    last_layer: int
    layer: int = 0
    """The latest to have used it."""
    sources: tuple[object, ...] = ()
    is_real: Tensor | None = None

    def real_tokens(
        self, number: int, x: Tensor, window: int, masks: dict[str, Tensor], position_ids: Tensor, cache: Any
    ) -> Tensor:
        """[rows, tokens so far] on the CPU, with those of x."""
        sources, is_real = (masks, position_ids, cache), self.is_real
        if is_real is None or number <= self.layer or list(map(id, sources)) != list(map(id, self.sources)):
            is_real = self._read(number, x, window, *sources)
        is_kept = number != self.last_layer
        self.layer, self.sources, self.is_real = number, sources * is_kept, is_real if is_kept else None
        return is_real

    def _read(
        self, number: int, x: Tensor, window: int, masks: dict[str, Tensor], position_ids: Tensor, cache: Any
    ) -> Tensor:
        (rows, tokens, _), first_key, memory = x.shape, 0, None
        if cache is not None:
            _v4_cache.follow(cache)
            memory = _v4_cache.recall(cache, number, x)
            first_key = int(cache.get_mask_sizes(tokens, number)[1])
        earlier = memory.is_real if memory else torch.zeros(rows, 0, dtype=torch.bool, device="cpu")
        is_real = inputs.real_tokens(masks.get("sliding_attention"), rows, tokens, earlier, first_key, window)
        if self.has_entries:
            inputs.check_compression(masks.get("compression"), is_real, tokens)
        inputs.check_positions(position_ids, is_real, tokens, self.has_entries)
        return is_real


def _tokens(module: Any, x: Tensor, mask: Any, position_ids: Tensor, has_entries: bool) -> _v4_training.Tokens:
    """Read once for all layers of a call, and for their recomputation, which get the same mask."""
    versions = [each._version for each in (mask, position_ids) if isinstance(each, Tensor) and not each.is_inference()]
    key = id(position_ids), versions, x.device
    if not isinstance(mask, Tensor) or _read.get(mask, (None,))[0] != key:
        ratios = module.config.compress_rates.values() if has_entries else ()
        tokens = inputs.packed_tokens(mask, position_ids, x, module.sliding_window, ratios)
        _read[mask] = key, tokens, position_ids
    return _read[mask][1]


@torch.compiler.disable  # it reads the masks, and a static cache makes `generate` compile the model
def forward(
    module: Any,
    config: V4Config,
    quantize: bool,
    reading: Reading,
    losses: IndexerLosses,
    hidden_states: Tensor,
    position_embeddings: dict[str, tuple[Tensor, Tensor]],
    position_ids: Tensor,
    attention_mask: dict[str, Tensor],
    cache: Any = None,
    **options: object,
) -> tuple[Tensor, None]:
    x, number = hidden_states, module.layer_idx
    if number in getattr(cache, _UNFILLED, ()):
        raise ValueError("cache comes from a call with gradients, which stores nothing in it; it takes a new one")
    if module.training and (cache is None or torch.is_grad_enabled()):
        check_options("enable_v4", module, {x: y for x, y in options.items() if x not in (*PACKING, "seq_idx")})
        if cache is not None:
            if cache.get_seq_length(number):
                raise ValueError("cache has earlier tokens; in training mode enable_v4 takes an empty one, or None")
            vars(cache).setdefault(_UNFILLED, set()).add(number)
        tokens = _tokens(module, x, attention_mask.get("sliding_attention"), position_ids, reading.has_entries)
        inputs.check_offsets(options.get("cu_seq_lens_q"), tokens)
        return _v4_training.attend(
            module, x, tokens, position_embeddings[module.rope_layer_type], quantize, losses
        ), None

    check_options("enable_v4", module, options)
    is_real = reading.real_tokens(number, x, config.window, attention_mask, position_ids, cache)
    memory = None if cache is None else _v4_cache.recall(cache, number, x)
    if (memory.is_real.shape[1] if memory else 0) + x.shape[1] != is_real.shape[1]:
        raise ValueError("cache was changed by a call that failed, so that its layers differ; it takes a new one")

    weights = _weights(module, config.ratios[0], x.device.type)
    records_past = cache is not None and getattr(cache.layers[number], "record_past", False)
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        memory = _v4_cache.with_room(memory, config, quantize, x, is_real, records_past=records_past)
        out = _attend(memory, weights, x)
    if cache is not None:
        _v4_cache.remember(cache, number, memory, x)
    return without_backward("in evaluation mode, a model under enable_v4", out, x, *module.parameters()), None
