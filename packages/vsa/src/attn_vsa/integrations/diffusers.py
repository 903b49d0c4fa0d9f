"""Approximate attention for diffusers' video models, and VSA for Wan. See docs/integrations/diffusers.md."""

from collections.abc import Collection, Sequence
from typing import Any, Literal

from torch import Tensor, nn

from attn_core import use_backend
from attn_core.plugin import checks
from attn_vsa._attention import checked_sparsity, checked_tile
from attn_vsa._ops.coarse import topk_for
from attn_vsa._ops.tiling import Triple, count_blocks
from attn_vsa.integrations import _offloading, _wan_adapters, _wan_gates, _wan_layers
from attn_vsa.integrations._diffusers_approximation import (
    ApproximationControl,
    disable_approximate_attention,
    enable_approximate_attention,
)
from attn_vsa.integrations._report import Entry, Report
from attn_vsa.integrations._wan_processor import Step, WanVsaProcessor, hide_step, restore_processor

__all__ = [
    "ApproximationControl",
    "Entry",
    "Report",
    "VsaControl",
    "disable_approximate_attention",
    "disable_vsa",
    "enable_approximate_attention",
    "enable_vsa",
]

_ATTRIBUTE = "_attn_vsa_control"

Gates = _wan_gates.Source | Literal[False] | None


class VsaControl:
    """What `enable_vsa` returns. Set `sparsity` between steps; the next forward pass uses it."""

    def __init__(self, model: Any, sparsity: float, tile: Triple, backend: str | None) -> None:
        self._model, self._patch = model, tuple(model.config.patch_size)
        self._sparsity, self._tile, self._backend = sparsity, tile, backend
        self._lacks_gates = True  # and nobody has asked for that
        self._hooks = [model.rope.register_forward_hook(self._attach_step)]
        self._hooks += [
            block.attn1.register_forward_pre_hook(hide_step) for block in _wan_layers.blocks(model).values()
        ]

    @property
    def sparsity(self) -> float:
        return self._sparsity

    @sparsity.setter
    def sparsity(self, value: float) -> None:
        self._sparsity = checked_sparsity(value)

    def _attach_step(self, _rope: nn.Module, inputs: tuple[Tensor], tables: Sequence[Tensor]) -> tuple[object, ...]:
        if self._lacks_gates and (names := _wan_adapters.with_gates(self._model)):
            raise ValueError(
                f"gates is None, and the adapter {names[0]!r} has gates that were dropped in loading it; "
                "call enable_vsa with the adapter's file as gates, or with False for no gates"
            )
        frames, height, width = (side // patch for side, patch in zip(inputs[0].shape[2:], self._patch, strict=True))
        grid = frames, height, width
        topk = topk_for(self._sparsity, count_blocks((), grid, self._tile)[1])
        return *tables, Step(grid, topk, self._tile, self._backend)

    def _freeze_unused_gates(self) -> None:
        """Those of dense layers, for which DistributedDataParallel would wait."""
        for block in _wan_layers.blocks(self._model).values():
            if hasattr(block, _wan_gates.NAME) and not isinstance(block.attn1.processor, WanVsaProcessor):
                getattr(block, _wan_gates.NAME).requires_grad_(False)


def _gate_weights(model: Any, blocks: dict[str, Any], source: Gates) -> dict[str, Tensor] | None:
    if source is None:
        is_settled = hasattr(model, _ATTRIBUTE) or hasattr(blocks["blocks.0"], _wan_gates.NAME)
        return None if is_settled else _wan_gates.dropped_in_loading(model)
    return None if source is False else _wan_gates.given(model, source)


def enable_vsa(
    transformer: nn.Module,
    *,
    sparsity: float,
    gates: Gates = None,
    trainable_gates: bool = False,
    dense_layers: int | Collection[int] = 0,
    tile: Sequence[int] = (4, 4, 4),
    backend: str | None = None,
) -> VsaControl:
    """Replace the self-attention of every block by VSA, in place. If this raises, the model is unchanged.

    Calling it again changes the settings, and keeps the gates unless new ones are given.

    Args:
        transformer: diffusers' Wan, Wan VACE or Wan Animate transformer. It may be compiled, or wrapped by PEFT.
        sparsity: the share of tiles to drop, in [0, 1).
        gates: a FastVideo checkpoint to take the gate weights from: a safetensors file, the transformer's or the
            pipeline's folder, or a state dict. By default those of the checkpoint that the model was loaded from, if
            it has any. False loads none. Without gates there is no coarse output.
        trainable_gates: let the gates learn, and create them as zeros where there are none. Otherwise loaded gates
            are frozen.
        dense_layers: the number of first layers, or the indices of the layers, that keep their own attention.
        tile: as for `video_sparse_attention`.
        backend: as for `video_sparse_attention`.
    """
    model = _wan_layers.unwrapped(transformer)
    blocks, dense = _wan_layers.blocks(model), _wan_layers.dense_blocks(model, dense_layers)
    sparsity, tile = checked_sparsity(sparsity), checked_tile("tile", tile)
    checks.check_flag("trainable_gates", trainable_gates)
    if backend is not None:
        with use_backend(backend):  # raises for an unknown name
            pass
    new_gates = _wan_gates.new(model, blocks, _gate_weights(model, blocks, gates), trainable_gates)

    for name, block in blocks.items():
        if name in new_gates:
            setattr(block, _wan_gates.NAME, new_gates[name].requires_grad_(False))
            _offloading.offload_like(new_gates[name], block.attn1.norm_q)
        if name in dense:
            restore_processor(block)
        elif not isinstance(block.attn1.processor, WanVsaProcessor):
            block.attn1.set_processor(WanVsaProcessor(block))
    if control := getattr(model, _ATTRIBUTE, None):
        control._sparsity, control._tile, control._backend = sparsity, tile, backend
    else:
        setattr(model, _ATTRIBUTE, control := VsaControl(model, sparsity, tile, backend))
    control._lacks_gates &= gates is None and not hasattr(blocks["blocks.0"], _wan_gates.NAME)
    if trainable_gates:
        _wan_adapters.include_gates(model, getattr(blocks["blocks.0"], _wan_gates.NAME), control._freeze_unused_gates)
        for block in blocks.values():
            _wan_adapters.in_use(getattr(block, _wan_gates.NAME)).requires_grad_()
    control._freeze_unused_gates()
    _offloading.regroup(model)
    return control


def disable_vsa(transformer: nn.Module) -> dict[str, Tensor]:
    """Undo `enable_vsa`. Returns the weights of the gates that it removes, which `gates=` takes back."""
    model = _wan_layers.unwrapped(transformer)
    removed: dict[str, Tensor] = {}
    if (control := getattr(model, _ATTRIBUTE, None)) is None:
        return {}
    for hook in control._hooks:
        hook.remove()
    delattr(model, _ATTRIBUTE)
    for name, block in _wan_layers.blocks(model).items():
        restore_processor(block)
        if gate := getattr(block, _wan_gates.NAME, None):
            weights = _offloading.weights_of(_wan_adapters.in_use(gate), block)
            removed |= {_wan_gates.key(name, part): value for part, value in weights.items()}
            delattr(block, _wan_gates.NAME)
    _wan_adapters.exclude_gates(model)
    _offloading.regroup(model)
    return removed
