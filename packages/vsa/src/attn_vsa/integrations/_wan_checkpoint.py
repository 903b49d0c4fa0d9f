"""Finds a Wan transformer's own checkpoint among those of a folder, or in the place that it was loaded from."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from attn_core.plugin import checks
from attn_vsa.integrations import _offloading

Checkpoint = Mapping[str, Tensor]

_CLASS = re.compile(rb"Wan\w*Transformer3D")
_SHARD = re.compile(r"-\d+-of-\d+")


def read(file: Path) -> Checkpoint:
    """The tensors are mapped, and read only when they are used."""
    if file.suffix == ".bin":
        return torch.load(file, map_location="cpu", mmap=True, weights_only=True)
    try:
        return load_file(file)
    except (SafetensorError, OSError) as error:
        raise ValueError(f"gates has {file}, which cannot be read ({error}); it takes safetensors") from None


def _variants(folder: Path) -> dict[Path, Checkpoint]:
    files = sorted(folder.glob("[!.]*.safetensors")) or sorted(folder.glob("diffusion_pytorch_model*.bin"))
    variants: dict[Path, dict[str, Tensor]] = defaultdict(dict)
    for file in files:
        variants[folder / _SHARD.sub("", file.name)] |= read(file)
    together = {name: value for variant in variants.values() for name, value in variant.items()}
    if together and len(together) == sum(map(len, variants.values())):  # parts of one checkpoint
        return {folder: together}
    return dict(variants)


def _holds_a_transformer(folder: Path) -> bool:
    config = folder / "config.json"
    return folder.name.startswith("transformer") or (config.is_file() and bool(_CLASS.search(config.read_bytes())))


def candidates(folders: Iterable[Path]) -> dict[Path, Checkpoint]:
    """Each is a transformer's folder, or holds such folders, as a pipeline's does."""
    found: dict[Path, Checkpoint] = {}
    for folder in folders:
        inner = sorted(each for each in (*folder.glob("*"), *folder.glob("*/*")) if _holds_a_transformer(each))
        for each in [folder] * (not inner or _holds_a_transformer(folder)) + inner:
            found |= _variants(each)
    return found


def origins(name: str) -> list[Path]:
    """Where `from_pretrained(name)` may have read. A model records neither its subfolder nor its revision."""
    from huggingface_hub import constants

    if Path(name).expanduser().is_dir():
        return [Path(name).expanduser()]
    return sorted(Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots").glob("*"))


def is_of(model: nn.Module, checkpoint: Checkpoint, but: str) -> bool:
    """Whether it has the model's weights, judged by the first row of each that is neither quantised nor sharded."""
    compared = 0
    for name, parameter in model.named_parameters():
        stored: Any = checkpoint.get(name)
        if stored is None or type(parameter) is not nn.Parameter or parameter.dtype not in checks.FLOATS or but in name:
            continue
        owner, _, attribute = name.rpartition(".")
        if (value := _offloading.stored(model.get_submodule(owner), attribute)).is_meta:
            continue
        ours, theirs = (x[0] if x.ndim > 1 else x for x in (value.detach(), stored))
        if not torch.equal(ours.cpu(), theirs.to(ours.dtype)):
            return False
        compared += 1
    return compared > 0
