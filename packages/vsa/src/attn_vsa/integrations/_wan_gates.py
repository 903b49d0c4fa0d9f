"""The gate projections of a Wan transformer, under the names that FastVideo's checkpoints use."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from attn_core.plugin import checks
from attn_vsa.integrations import _offloading, _wan_checkpoint
from attn_vsa.integrations._wan_checkpoint import Checkpoint

NAME = "to_gate_compress"
_KEY = re.compile(rf"(?:.*\.)?((?:vace_)?blocks\.\d+\.{NAME}\.\w+)")

Source = str | os.PathLike[str] | Mapping[str, Tensor]


def key(block: str, parameter: str) -> str:
    return f"{block}.{NAME}.{parameter}"


def _gates_in(checkpoint: Checkpoint) -> dict[str, Tensor]:
    return {match[1]: value for name, value in checkpoint.items() if (match := _KEY.fullmatch(name))}


def _own(model: nn.Module, found: Mapping[Path, Checkpoint], where: str) -> dict[str, Tensor]:
    """The gates of the checkpoint that has the model's other weights."""
    own = {path: _gates_in(each) for path, each in found.items() if _wan_checkpoint.is_of(model, each, but=NAME)}
    if (gates := list(own.values())) and all(_are_alike(gates[0], each) for each in gates[1:]):
        return gates[0]
    raise ValueError(
        f"{where}, where {'several checkpoints have' if own else 'no checkpoint has'} this model's weights; "
        f"gates takes one of the candidates, {checks.one_of(own or found)}, or False for no gates"
    )


def _are_alike(first: Checkpoint, second: Checkpoint) -> bool:
    """Variants of one checkpoint differ by their rounding."""
    return first.keys() == second.keys() and all(
        x.shape == second[name].shape and torch.allclose(x.float(), second[name].float(), rtol=2**-7, atol=2**-24)
        for name, x in first.items()
    )


def given(model: nn.Module, source: Source) -> dict[str, Tensor]:
    if isinstance(source, Mapping):
        return _gates_in(source)
    accepted = "it takes a safetensors file, a folder of them, a state dict, or False"
    if not isinstance(source, (str, os.PathLike)):
        raise TypeError(f"gates is {source!r}; {accepted}")
    if (path := Path(source).expanduser()).is_file():
        return _gates_in(_wan_checkpoint.read(path))
    found = _wan_checkpoint.candidates(_wan_checkpoint.origins(str(path)))
    if not found:
        raise ValueError(f"gates is {str(path)!r}; {accepted}")
    return _gates_in(*found.values()) if len(found) == 1 else _own(model, found, f"gates is {str(path)!r}")


def dropped_in_loading(model: Any) -> dict[str, Tensor] | None:
    """The gates of the checkpoint that the model came from, if that has any."""
    if not (name := model.config.get("_name_or_path")):
        return None
    found = _wan_checkpoint.candidates(_wan_checkpoint.origins(str(name)))
    where = f"gates is None, and the model was loaded from {str(name)!r}"
    if not found:
        raise ValueError(
            f"{where}, whose files cannot be found to see if it has gates; "
            "gates takes the checkpoint's folder, or False if it has none"
        )
    return (_own(model, found, where) or None) if any(map(_gates_in, found.values())) else None


def _check(weights: Mapping[str, Tensor], blocks: Collection[str], width: int) -> None:
    """It takes a weight and a bias for every block."""
    shapes = {
        key(block, name): shape for block in blocks for name, shape in (("weight", (width, width)), ("bias", (width,)))
    }
    for name, shape in shapes.items():
        if name not in weights:
            raise ValueError(
                f"gates has no {name}; it takes a VSA checkpoint of this model, with all {len(blocks)} blocks"
            )
        if weights[name].shape != shape:
            raise ValueError(f"gates has {name} of shape {tuple(weights[name].shape)}; this model takes {shape}")
    if extra := sorted(weights.keys() - shapes.keys()):
        raise ValueError(f"gates has {extra[0]}; this model has {len(blocks)} blocks, each with a weight and a bias")


def _projection(
    block: str, weights: Mapping[str, Tensor] | None, width: int, device: torch.device, dtype: torch.dtype
) -> nn.Linear:
    """One block's gate; without weights, zeros, so that the coarse output starts switched off."""
    linear = nn.Linear(width, width, device="meta", dtype=dtype).to_empty(device=device)
    with torch.no_grad():
        for name, parameter in linear.named_parameters():
            parameter.copy_(weights[key(block, name)] if weights else torch.zeros(()))
    return linear


def new(
    model: Any, blocks: dict[str, Any], weights: dict[str, Tensor] | None, is_trainable: bool
) -> dict[str, nn.Linear]:
    """From the checkpoint, and to train, zeros for the blocks that would have no gate."""
    width, loaded = model.config.num_attention_heads * model.config.attention_head_dim, []
    if weights is not None:  # VACE may take the gates of the model that it controls
        has_control = any(name.startswith("vace_") for name in weights)
        loaded = [name for name in blocks if has_control or not name.startswith("vace_")]
        _check(weights, loaded, width)
    wanted = {
        name: block for name, block in blocks.items() if name in loaded or (is_trainable and not hasattr(block, NAME))
    }
    if wanted and _offloading.is_on_disk(model):
        raise ValueError("transformer is offloaded to disk already; add gates first, so that they are stored with it")
    gates = {}
    for name, block in wanted.items():
        like = _offloading.stored(block.attn1.norm_q, "weight")  # a projection's own weight may be quantised
        if isinstance(like, DTensor):
            raise ValueError("transformer is sharded already; add gates first, so that they are sharded with it")
        if like.is_meta and name in loaded:
            raise ValueError("transformer is on the meta device, which would lose the gates; load its weights first")
        projected = _offloading.compute_dtype(block.attn1.to_q)
        dtype = projected if projected in checks.FLOATS else like.dtype
        gates[name] = _projection(name, weights if name in loaded else None, width, like.device, dtype)
    return gates
