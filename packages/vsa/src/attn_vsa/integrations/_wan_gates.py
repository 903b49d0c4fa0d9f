"""The gate projections of a Wan transformer, under the names that FastVideo's checkpoints use."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

NAME = "to_gate_compress"
_KEY = re.compile(rf"(?:.*\.)?(blocks\.\d+\.{NAME}\.\w+)")

Source = str | os.PathLike[str] | Mapping[str, Tensor]


def key(block: int, parameter: str) -> str:
    return f"blocks.{block}.{NAME}.{parameter}"


def _read(path: Path) -> dict[str, Tensor]:
    folder = path / "transformer" if (path / "transformer").is_dir() else path
    files = [path] if path.is_file() else sorted(folder.glob("*.safetensors"))
    if not files:
        raise ValueError(f"gates is {str(path)!r}; it takes a safetensors file, a folder of them, or a state dict")
    found: dict[str, Tensor] = {}
    for file in files:
        try:
            with safe_open(file, framework="pt") as stored:
                found |= {name: stored.get_tensor(name) for name in filter(_KEY.fullmatch, stored.keys())}
        except SafetensorError as error:
            raise ValueError(f"gates has {file}, which cannot be read ({error}); it takes safetensors") from None
    return found


def checked_weights(source: Source, blocks: int, width: int) -> dict[str, Tensor]:
    """A weight and a bias for every block. The rest of the checkpoint is not read."""
    if not isinstance(source, (str, os.PathLike, Mapping)):
        raise TypeError(f"gates is {source!r}; it takes a safetensors file, a folder of them, or a state dict")
    stored = source if isinstance(source, Mapping) else _read(Path(source).expanduser())
    weights = {match[1]: value for name, value in stored.items() if (match := _KEY.fullmatch(name))}
    shapes = {
        key(block, name): shape
        for block in range(blocks)
        for name, shape in (("weight", (width, width)), ("bias", (width,)))
    }
    for name, shape in shapes.items():
        if name not in weights:
            raise ValueError(f"gates has no {name}; it takes a VSA checkpoint of this model, with all {blocks} blocks")
        if weights[name].shape != shape:
            raise ValueError(f"gates has {name} of shape {tuple(weights[name].shape)}; this model takes {shape}")
    if extra := sorted(weights.keys() - shapes.keys()):
        raise ValueError(f"gates has {extra[0]}; this model has {blocks} blocks, each with a weight and a bias")
    return weights


def projection(
    block: int, weights: Mapping[str, Tensor] | None, width: int, device: torch.device, dtype: torch.dtype
) -> nn.Linear:
    """One block's gate; without weights, zeros, so that the coarse output starts switched off."""
    linear = nn.Linear(width, width, device="meta", dtype=dtype).to_empty(device=device)
    with torch.no_grad():
        for name, parameter in linear.named_parameters():
            parameter.copy_(weights[key(block, name)] if weights else torch.zeros(()))
    return linear
