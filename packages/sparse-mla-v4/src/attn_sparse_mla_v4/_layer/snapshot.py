"""One sequence's state as tensors in order of position, whatever the pages and rings that held it."""

import dataclasses
import hashlib
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

import safetensors.torch
import torch

from attn_core.plugin import checks
from attn_sparse_mla_v4._layer.config import groups_in_entry
from attn_sparse_mla_v4._layer.rows import Rows
from attn_sparse_mla_v4._layer.state import V4State, check_state

_FORMAT_KEY, _FORMATS = "attn_v4_state", ("1", "2")  # the first has no checksum


def _places(state: V4State, sequence: int, length: int) -> Iterator[tuple[str, Rows, torch.Tensor]]:
    """Each part's name, and where its rows are."""
    device = state._memory.block_table.device

    def latest(ring: Rows, count: int) -> tuple[Rows, torch.Tensor]:
        positions = torch.arange(max(0, length - count), length, device=device)
        return ring, sequence * ring.page_size + positions % ring.page_size

    for number, layer in enumerate(state._memory.layers):
        yield f"{number}.window", *latest(layer.window, state.config.window - 1)
        for name, compressed in zip(("compressor", "indexer"), layer.compressed, strict=False):
            unfinished = length % layer.ratio + (groups_in_entry(layer.ratio) - 1) * layer.ratio
            yield f"{number}.{name}.tail", *latest(compressed.tail, unfinished)
            slots = state._pages.slots(sequence, torch.arange(length // layer.ratio, device="cpu"), layer.ratio).to(
                device
            )
            yield f"{number}.{name}.entries", compressed.entries, slots


def snapshot(state: V4State, sequence: int) -> dict[str, torch.Tensor]:
    return {name: rows.stored(slots) for name, rows, slots in _places(state, sequence, state.lengths[sequence])}


def restore(state: V4State, sequence: int, length: int, tensors: Mapping[str, torch.Tensor]) -> None:
    """Into an empty sequence of a state of the same model."""
    state._extend({sequence: length}, revocable=0)
    for name, rows, slots in _places(state, sequence, length):
        rows.store(slots, tensors[name].to(slots.device))


def _checksum(length: str, tensors: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256(length.encode())
    for name in sorted(tensors):
        digest.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _identity(state: V4State, model: str) -> dict[str, str]:
    if not isinstance(model, str):
        raise TypeError(f"model is {model!r}; it takes a string that names the weights")
    config = json.dumps(dataclasses.asdict(state.config), sort_keys=True)
    kinds = [
        "fp8" if state._quantize else checks.short_name(state._dtype),
        *["mxfp4"] * state._mxfp4,
        *["hadamard"] * state._hadamard,
    ]
    return {"model": model, "config": config, "rows": ", ".join(kinds)}


def _is_same_config(stored: str, wanted: str) -> bool:
    """By value, so that 10000 is 10000.0."""
    try:
        return bool(json.loads(stored) == json.loads(wanted))
    except ValueError:
        return False


def save_sequence(state: V4State, sequence: int, path: str | os.PathLike[str], *, model: str) -> None:
    """Writes a safetensors file, whole or not at all. `model` names the weights, which the state cannot tell apart."""
    check_state(state)
    state._check_sequence("sequence", sequence)
    identity, length, path = _identity(state, model), str(state.lengths[sequence]), Path(path).expanduser()
    state._settle(sequence)
    if missed_by := state._missed_by[sequence]:
        raise ValueError(f"sequence is {sequence}, whose tokens the layers {sorted(missed_by)} have not all seen")
    tensors = {name: tensor.cpu() for name, tensor in snapshot(state, sequence).items()}
    metadata = {_FORMAT_KEY: _FORMATS[-1], "length": length, "sha256": _checksum(length, tensors), **identity}
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        # Not `save_file`, whose files only their owner can read, whatever the umask.
        with partial.open("wb") as file:
            file.write(safetensors.torch.save(tensors, metadata))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def load_sequence(state: V4State, sequence: int, path: str | os.PathLike[str], *, model: str) -> None:
    """Into an empty sequence. If it raises, nothing has changed."""
    check_state(state)
    state._check_sequence("sequence", sequence)
    if state.lengths[sequence]:
        raise ValueError(f"sequence is {sequence}, which has {state.lengths[sequence]} tokens; it takes an empty one")
    try:
        with safetensors.safe_open(Path(path).expanduser(), "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
    except safetensors.SafetensorError as error:
        raise ValueError(f"path {path} is truncated, or no safetensors file ({error})") from None

    if (version := metadata.get(_FORMAT_KEY)) not in _FORMATS:
        raise ValueError(f"path {path} has format {version!r}; this release reads {' and '.join(_FORMATS)}")
    for key, wanted in _identity(state, model).items():
        if not (_is_same_config(metadata.get(key, ""), wanted) if key == "config" else metadata.get(key) == wanted):
            raise ValueError(f"path {path} has the {key} {metadata.get(key)!r}; it takes {wanted!r}")
    length = metadata.get("length", "")
    if not length.isdecimal() or int(length) > state.max_length:
        raise ValueError(f"path {path} has the length {length!r}; it takes one of up to max_length, {state.max_length}")
    for name, rows, slots in _places(state, sequence, int(length)):
        empty = rows.stored(slots[:0])
        got = f"{tuple(tensors[name].shape)} {checks.short_name(tensors[name].dtype)}" if name in tensors else "nothing"
        if got != (wanted := f"{(len(slots), empty.shape[1])} {checks.short_name(empty.dtype)}"):
            raise ValueError(f"path {path} has {name} as {got}; it takes {wanted}")
    if version != "1" and metadata.get("sha256") != _checksum(length, tensors):
        raise ValueError(f"path {path} is damaged: its contents do not have the checksum that was saved with them")
    # A step still writes to the pages of a sequence that was freed during it.
    state._settle(*(each for each, tokens in enumerate(state.lengths) if not tokens))
    restore(state, sequence, int(length), tensors)
