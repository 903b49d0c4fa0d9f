"""Our state inside a transformers cache, which `generate` reorders, crops and copies without telling us.

The cache's own keys hold only each row's number. They keep its length, and show where its rows have gone.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_sparse_mla_v4._layer import snapshot
from attn_sparse_mla_v4._layer.config import V4Config
from attn_sparse_mla_v4._layer.pages import PAGE_TOKENS
from attn_sparse_mla_v4._layer.state import V4State

CHUNK = 8192  # the tokens of one step
_FEWEST_DRAFTS, _MOST_DRAFTS = 64, 512  # that can be cropped from a cache that records its past
_MEMORY = "attn_v4_memory"  # an attribute of each of the cache's layers
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Memory(NamedTuple):
    state: V4State
    sequences: tuple[int, ...]
    """Each row's in the state."""
    is_real: Tensor
    """[rows, tokens so far] on the CPU: false for padding."""


def _numbers(keys: Tensor) -> Tensor:
    """As bits, since bf16 cannot count beyond 256."""
    return keys.view(_INTEGERS[keys.itemsize])


def _keep(layer: Any, memory: Memory) -> None:
    numbers = _numbers(layer.keys)
    numbers.copy_(torch.arange(len(numbers), device=numbers.device).view(-1, 1, 1, 1))
    setattr(layer, _MEMORY, memory)


def remember(cache: Any, number: int, memory: Memory, x: Tensor) -> None:
    """After the layer has served x. A static cache may have been given its shape already."""
    layer = cache.layers[number]
    like = layer.keys if layer.is_initialized and layer.keys.ndim == 4 else x.new_empty(0, 1, 0, 1, dtype=torch.float32)
    blank = like.new_zeros(len(x), like.shape[1], x.shape[1], like.shape[3])
    cache.update(blank, blank, number)
    _keep(layer, memory)


def recall(cache: Any, number: int, x: Tensor) -> Memory | None:
    """The layer's memory, which `follow` has brought up to date."""
    from transformers.cache_utils import DynamicSlidingWindowLayer, StaticSlidingWindowLayer

    layer = cache.layers[number] if number < len(cache.layers) else None
    if not isinstance(layer, (DynamicSlidingWindowLayer, StaticSlidingWindowLayer)):
        raise ValueError(
            f"cache is a {type(cache).__name__} whose layer {number} is {type(layer).__name__}; "
            "enable_v4 takes a DynamicCache or StaticCache that was made with the model's config"
        )
    memory: Memory | None = getattr(layer, _MEMORY, None)
    if not (seen := int(cache.get_seq_length(number))):
        return None
    if memory is None or memory.is_real.shape[1] != seen:
        raise ValueError(
            f"cache has {seen} tokens, of which enable_v4 saw {memory.is_real.shape[1] if memory else 0}; "
            "it takes one that no other model has filled"
        )
    if len(memory.sequences) != len(x):
        raise ValueError(f"hidden_states has {len(x)} rows; this cache takes {len(memory.sequences)}")
    if memory.state._dtype != x.dtype:
        raise ValueError(f"hidden_states has dtype {x.dtype}; this cache takes {memory.state._dtype}, as before")
    return memory


def follow(cache: Any) -> None:
    """Repeats on every layer's state what has been done to the cache since the last call. It reads the device once."""
    layers = [layer for layer in cache.layers if hasattr(layer, _MEMORY) and layer.get_seq_length()]
    rows = _numbers(layers[0].keys)[:, 0, 0, 0].tolist() if layers else []
    for layer in layers:
        memory: Memory = getattr(layer, _MEMORY)
        lengths, seen = memory.state.lengths, int(layer.get_seq_length())
        if [lengths[sequence] for sequence in memory.sequences] != memory.is_real.sum(1).tolist():
            raise ValueError("cache was changed by a call that failed, or through a shallow copy; it takes a new one")
        if seen < memory.is_real.shape[1]:
            setattr(layer, _MEMORY, memory := _cropped(memory, seen))
        if seen == memory.is_real.shape[1] and rows != list(range(len(memory.sequences))):
            _keep(layer, _reordered(memory, rows))


def _cropped(memory: Memory, seen: int) -> Memory:
    state, lengths = memory.state, memory.is_real[:, :seen].sum(1).tolist()
    if any(0 < length < state._floors[sequence] for sequence, length in zip(memory.sequences, lengths, strict=True)):
        raise ValueError(
            f"cache was cropped from {memory.is_real.shape[1]} tokens to {seen}; enable_v4 can forget up to "
            f"{state._drafts}. A cache that records its past, as in assisted decoding, allows at least {_FEWEST_DRAFTS}"
        )
    for sequence, length in zip(memory.sequences, lengths, strict=True):
        state.roll_back(sequence, length)
    return memory._replace(is_real=memory.is_real[:, :seen])


def _reordered(memory: Memory, rows: list[int]) -> Memory:
    """The first row to continue a sequence keeps it. Each other gets a fork, in place of one that was dropped."""
    state, sources = memory.state, [memory.sequences[row] for row in rows]
    if len(rows) > len(state.lengths):
        state = _moved(
            state, _sized(state, len(rows), state.max_length, max(state.max_batch, len(rows)), state._drafts)
        )
    spare, sequences = sorted(set(range(len(state.lengths))) - set(sources)), list[int]()
    for source in sources:
        sequences.append(spare.pop() if source in sequences else source)
        state.fork(source, sequences[-1])
    for sequence in spare:
        state.roll_back(sequence, 0)
    return Memory(state, tuple(sequences), memory.is_real[rows])


def _allocated(config: V4Config, rows: int, length: int, batch: int, **options: Any) -> V4State:
    pages = -(-length // PAGE_TOKENS)
    return V4State(
        config, sequences=rows, pages=rows * pages, max_length=pages * PAGE_TOKENS, max_batch=batch, **options
    )


def _sized(like: V4State, rows: int, length: int, batch: int, drafts: int) -> V4State:
    options = {"quantize": like._quantize, "dtype": like._dtype, "device": like._memory.block_table.device}
    return _allocated(like.config, rows, length, batch, drafts=drafts, **options)


def _moved(old: V4State, new: V4State) -> V4State:
    """With equal rings, the tokens that could be rolled back still can."""
    for sequence, length in enumerate(old.lengths):
        snapshot.restore(new, sequence, length, snapshot.snapshot(old, sequence))
    if old._drafts == new._drafts:
        count = len(old.lengths)
        for source, target in zip(old._calls[0].rings, new._calls[0].rings, strict=True):
            target[:count] = source[:count]
        new._floors[:count] = old._floors
    return new


def with_room(
    memory: Memory | None, config: V4Config, quantize: bool, x: Tensor, is_real: Tensor, *, records_past: bool
) -> Memory:
    """A memory whose state can take x, after which its rows are as `is_real` says."""
    (rows, tokens, _), length = x.shape, is_real.shape[1]
    batch, drafts = min(rows * tokens, max(rows, CHUNK)), min(max(tokens, _FEWEST_DRAFTS), _MOST_DRAFTS) * records_past
    if memory is None:
        options = {"drafts": drafts, "quantize": quantize, "dtype": x.dtype, "device": x.device}
        return Memory(_allocated(config, rows, length * 5 // 4, batch, **options), tuple(range(rows)), is_real)
    state = memory.state
    if length > state.max_length or batch > state.max_batch or drafts > state._drafts:
        state = _moved(state, _sized(state, len(state.lengths), length * 5 // 4, batch, max(drafts, state._drafts)))
    return Memory(state, memory.sequences, is_real)
