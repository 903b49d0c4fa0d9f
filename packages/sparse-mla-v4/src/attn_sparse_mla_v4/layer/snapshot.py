"""One sequence's state as tensors in order of position, whatever the pages and rings that held it."""

import dataclasses
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from attn_core._errors import short_name
from attn_sparse_mla_v4.layer.config import groups_in_entry
from attn_sparse_mla_v4.layer.rows import Rows
from attn_sparse_mla_v4.layer.state import V4State, check_state

_FORMAT_KEY, _FORMAT = "attn_v4_state", "1"


def _places(state: V4State, sequence: int, length: int) -> Iterator[tuple[str, Rows, Tensor]]:
    """Each part's name, and where its rows are."""
    device = state._memory.block_table.device

    def latest(ring: Rows, count: int) -> tuple[Rows, Tensor]:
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


def snapshot(state: V4State, sequence: int) -> dict[str, Tensor]:
    return {name: rows.stored(slots) for name, rows, slots in _places(state, sequence, state.lengths[sequence])}


def restore(state: V4State, sequence: int, length: int, tensors: Mapping[str, Tensor]) -> None:
    """Into an empty sequence of a state of the same model."""
    state._extend({sequence: length}, revocable=0)
    for name, rows, slots in _places(state, sequence, length):
        rows.store(slots, tensors[name].to(slots.device))


def _identity(state: V4State, model: str) -> dict[str, str]:
    if not isinstance(model, str):
        raise TypeError(f"model is {model!r}; it takes a string that names the weights")
    config = json.dumps(dataclasses.asdict(state.config), sort_keys=True)
    kinds = [
        "fp8" if state._quantize else short_name(state._dtype),
        *["mxfp4"] * state._mxfp4,
        *["hadamard"] * state._hadamard,
    ]
    return {"model": model, "config": config, "rows": ", ".join(kinds)}


def save_sequence(state: V4State, sequence: int, path: str | os.PathLike[str], *, model: str) -> None:
    """Writes a safetensors file, whole or not at all. `model` names the weights, which the state cannot tell apart."""
    check_state(state)
    state._check_sequence("sequence", sequence)
    metadata = {_FORMAT_KEY: _FORMAT, "length": str(state.lengths[sequence]), **_identity(state, model)}
    partial = Path(path).with_name(f".{uuid.uuid4().hex}.partial")
    try:
        safetensors.torch.save_file(snapshot(state, sequence), partial, metadata)
        with partial.open("rb") as file:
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
        with safetensors.safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
    except safetensors.SafetensorError as error:
        raise ValueError(f"path {path} is truncated, or no safetensors file ({error})") from None

    if metadata.get(_FORMAT_KEY) != _FORMAT:
        raise ValueError(f"path {path} has format {metadata.get(_FORMAT_KEY)!r}; this release reads {_FORMAT}")
    for key, wanted in _identity(state, model).items():
        if metadata.get(key) != wanted:
            raise ValueError(f"path {path} has the {key} {metadata.get(key)!r}; it takes {wanted!r}")
    length = metadata.get("length", "")
    if not length.isdecimal() or int(length) > state.max_length:
        raise ValueError(f"path {path} has the length {length!r}; it takes one of up to max_length, {state.max_length}")
    for name, rows, slots in _places(state, sequence, int(length)):
        empty = rows.stored(slots[:0])
        got = f"{tuple(tensors[name].shape)} {short_name(tensors[name].dtype)}" if name in tensors else "nothing"
        if got != (wanted := f"{(len(slots), empty.shape[1])} {short_name(empty.dtype)}"):
            raise ValueError(f"path {path} has {name} as {got}; it takes {wanted}")
    restore(state, sequence, int(length), tensors)
