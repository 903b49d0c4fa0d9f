"""The public functions."""

import torch
from torch import Tensor

from attn_core._ops import checks
from attn_sparse_mla_v4.stages.arguments import INTEGERS, Arguments
from attn_sparse_mla_v4.stages.compressor import reference
from attn_sparse_mla_v4.stages.compressor.memory import Compressor, Memory, checked_memory
from attn_sparse_mla_v4.stages.registration import Stage
from attn_sparse_mla_v4.stages.rows.insert import is_other_than_bf16

SAVE_STATE = Stage(
    "save_state", reference.save_state, writes=("state",), aligned=("state", "ape", "values", "gates"),
    dims={"channels": 512}, home=__name__,
)  # fmt: skip
COMPRESS = Stage(
    "compress", reference.compress, writes=("cache",),
    aligned=("state", "ape", "gain", "cache", "values", "gates", "cos_sin"), dims={"channels": 512, "rope_dim": 64},
    features=("plain_cache_not_bf16",), home=__name__,
)  # fmt: skip


def _checked(compressor: Compressor, positions: Tensor, slots: Tensor) -> tuple[Arguments, Memory, Tensor, Tensor]:
    checked = Arguments("positions", positions, (torch.int64,))
    positions = checked.packed("positions", positions, torch.int64, ("T",))
    slots = checked.packed("slots", slots, INTEGERS, (len(positions),))
    return checked, checked_memory(compressor, "positions", positions), positions, slots


def _check_projections(checked: Arguments, values: Tensor, gates: Tensor, shape: tuple[int, int]) -> None:
    checked.rows("values", values, checks.FLOATS, shape)
    checked.rows("gates", gates, values.dtype, shape)


def save_state(
    compressor: Compressor,
    values: Tensor,
    gates: Tensor,
    *,
    positions: Tensor,
    slots: Tensor,
    backend: str | None = None,
) -> None:
    """Keeps the tokens' values and gates, each [T, c n], for later entries.

    Slot s is row s % P of the state's page s // P. The slots are all different, and one out of range writes nothing.
    """
    checked, memory, positions, slots = _checked(compressor, positions, slots)
    _check_projections(checked, values, gates, (len(positions), memory.ape.shape[1]))
    forward = SAVE_STATE.resolve(values, backend, (len(memory.gain),))
    if len(positions):
        forward(memory.state, memory.ape, values, gates, positions, slots)


def compress(
    compressor: Compressor,
    values: Tensor | None = None,
    gates: Tensor | None = None,
    *,
    positions: Tensor,
    sequences: Tensor,
    slots: Tensor,
    cos_sin: Tensor,
    backend: str | None = None,
) -> None:
    """Pools, normalises, rotates and stores the entry of each token whose position + 1 is a multiple of the ratio.

    Args:
        compressor: Its cache is written. A token that its block table does not place in the state is left out.
        values: [T, c n]. With `gates`, a run of consecutive tokens of one sequence is read from here, and only
            earlier tokens from the state. That can then be a short ring, to which `save_state` adds afterwards.
        gates: Likewise, without `ape`.
        positions: int64 [T].
        sequences: int32 or int64 [T]: each token's row of the block table.
        slots: int32 or int64 [T]: where in the cache its entry goes. One out of range writes nothing.
        cos_sin: fp32 [positions, R]. An entry has the position of the first of its own `ratio` tokens.
        backend: Pins a backend by name.
    """
    checked, memory, positions, slots = _checked(compressor, positions, slots)
    if values is not None and gates is not None:
        _check_projections(checked, values, gates, (len(positions), memory.ape.shape[1]))
    elif values is not None or gates is not None:
        raise ValueError(f"{'values' if values is None else 'gates'} is None; values and gates go together")
    sequences = checked.packed("sequences", sequences, INTEGERS, (len(positions),))
    checked.rotation(positions, cos_sin, len(positions), len(memory.gain))
    first, dims = memory.state if values is None else values, (len(memory.gain), cos_sin.shape[1])
    forward = COMPRESS.resolve(first, backend, dims, (is_other_than_bf16(memory.cache),))
    if len(positions):
        forward(
            *memory, values, gates, positions, sequences, slots, cos_sin, float(compressor.eps), compressor.hadamard
        )
