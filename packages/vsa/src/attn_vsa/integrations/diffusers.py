"""VSA for diffusers' Wan transformer. See docs/integrations/diffusers.md."""

from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from attn_core import use_backend
from attn_core.plugin import checks
from attn_vsa._attention import checked_sparsity, checked_tile
from attn_vsa._ops.tiling import Triple
from attn_vsa.integrations import _wan_gates
from attn_vsa.integrations._wan_processor import Step, WanVsaProcessor

__all__ = ["VsaControl", "disable_vsa", "enable_vsa"]

_ATTRIBUTE = "_attn_vsa_control"

Gates = _wan_gates.Source | Literal[False] | None


class VsaControl:
    """What `enable_vsa` returns. Set `sparsity` between steps; the next forward pass uses it."""

    def __init__(self, transformer: Any, sparsity: float, tile: Triple, backend: str | None) -> None:
        self._patch = tuple(transformer.config.patch_size)
        self._sparsity, self._tile, self._backend = sparsity, tile, backend
        self._hook = transformer.rope.register_forward_hook(self._attach_step)

    @property
    def sparsity(self) -> float:
        return self._sparsity

    @sparsity.setter
    def sparsity(self, value: float) -> None:
        self._sparsity = checked_sparsity(value)

    def _attach_step(self, _rope: nn.Module, inputs: tuple[Tensor], tables: Sequence[Tensor]) -> tuple[object, ...]:
        frames, height, width = (side // patch for side, patch in zip(inputs[0].shape[2:], self._patch, strict=True))
        return *tables, Step((frames, height, width), self._sparsity, self._tile, self._backend)


def _blocks(transformer: Any) -> list[Any]:
    from diffusers.models.transformers.transformer_wan import WanTransformer3DModel, WanTransformerBlock

    if not isinstance(transformer, WanTransformer3DModel):
        raise TypeError(
            f"transformer has type {type(transformer).__name__}; it takes diffusers' WanTransformer3DModel, "
            "such as a Wan pipeline's `transformer`"
        )
    return [module for module in transformer.blocks.modules() if isinstance(module, WanTransformerBlock)]


def _gate_weights(transformer: Any, blocks: list[Any], source: Gates) -> dict[str, Tensor] | None:
    if source is None:
        is_settled = hasattr(transformer, _ATTRIBUTE) or all(hasattr(block, _wan_gates.NAME) for block in blocks)
        return None if is_settled else _wan_gates.dropped_in_loading(transformer)
    return None if source is False else _wan_gates.given(transformer, source)


def _new_gates(transformer: Any, blocks: list[Any], weights: dict[str, Tensor] | None) -> dict[nn.Module, nn.Linear]:
    """From the checkpoint for every block, or else zeros for those that have no gate."""
    width = transformer.config.num_attention_heads * transformer.config.attention_head_dim
    if weights is not None:
        _wan_gates.check(weights, len(blocks), width)
    gates = {}
    for number, block in enumerate(blocks):
        if weights or not hasattr(block, _wan_gates.NAME):
            like = block.attn1.norm_q.weight  # a projection's own weight may be quantised
            if isinstance(like, DTensor):
                raise ValueError("transformer is sharded already; add gates first, so that they are sharded with it")
            projected = block.attn1.to_q.weight
            dtype = projected.dtype if projected.dtype in checks.FLOATS else like.dtype
            gates[block] = _wan_gates.projection(number, weights, width, like.device, dtype)
    return gates


def enable_vsa(
    transformer: nn.Module,
    *,
    sparsity: float,
    gates: Gates = None,
    trainable_gates: bool = False,
    tile: Sequence[int] = (4, 4, 4),
    backend: str | None = None,
) -> VsaControl:
    """Replace the self-attention of every block by VSA, in place. If this raises, the model is unchanged.

    Calling it again changes the settings, and keeps the gates unless new ones are given.

    Args:
        transformer: a WanTransformer3DModel.
        sparsity: the share of tiles to drop, in [0, 1).
        gates: a FastVideo checkpoint to take the gate weights from: a safetensors file, the transformer's or the
            pipeline's folder, or a state dict. By default those of the checkpoint that the model was loaded from, if
            it has any. False loads none. Without gates there is no coarse output.
        trainable_gates: let the gates learn, and create them as zeros where there are none. Otherwise loaded gates
            are frozen.
        tile: as for `video_sparse_attention`.
        backend: as for `video_sparse_attention`.
    """
    blocks = _blocks(transformer)
    sparsity, tile = checked_sparsity(sparsity), checked_tile("tile", tile)
    checks.check_flag("trainable_gates", trainable_gates)
    if backend is not None:
        with use_backend(backend):  # raises for an unknown name
            pass
    weights = _gate_weights(transformer, blocks, gates)
    new_gates = _new_gates(transformer, blocks, weights) if weights is not None or trainable_gates else {}

    for block in blocks:
        if block in new_gates:
            setattr(block, _wan_gates.NAME, new_gates[block].requires_grad_(False))
        if trainable_gates:
            getattr(block, _wan_gates.NAME).requires_grad_()
        if not isinstance(block.attn1.processor, WanVsaProcessor):
            block.attn1.set_processor(WanVsaProcessor(block))
    if control := getattr(transformer, _ATTRIBUTE, None):
        control._sparsity, control._tile, control._backend = sparsity, tile, backend
    else:
        setattr(transformer, _ATTRIBUTE, control := VsaControl(transformer, sparsity, tile, backend))
    return control


def disable_vsa(transformer: nn.Module) -> dict[str, Tensor]:
    """Undo `enable_vsa`. Returns the weights of the gates that it removes, which `gates=` takes back."""
    blocks = _blocks(transformer)
    removed: dict[str, Tensor] = {}
    if (control := getattr(transformer, _ATTRIBUTE, None)) is None:
        return {}
    control._hook.remove()
    delattr(transformer, _ATTRIBUTE)
    for number, block in enumerate(blocks):
        if isinstance(processor := block.attn1.processor, WanVsaProcessor):
            if hasattr(processor.replaced, "_parallel_config"):
                processor.replaced._parallel_config = processor._parallel_config
            block.attn1.set_processor(processor.replaced)
        if gate := getattr(block, _wan_gates.NAME, None):
            removed |= {_wan_gates.key(number, name): value for name, value in gate.state_dict().items()}
            delattr(block, _wan_gates.NAME)
    return removed
