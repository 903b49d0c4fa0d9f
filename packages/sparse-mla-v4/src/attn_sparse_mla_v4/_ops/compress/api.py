"""`compress` and `save_state`: the compressor."""

import torch
from torch import Tensor

from attn_core.plugin import checks
from attn_sparse_mla_v4._ops.checker import Arguments, run
from attn_sparse_mla_v4._ops.compress.args import CompressArgs, Compressor, Memory, SaveArgs, checked_memory


def _checked(compressor: Compressor, positions: Tensor, slots: Tensor) -> tuple[Arguments, Memory, Tensor, Tensor]:
    checked = Arguments("positions", positions, (torch.int64,))
    positions = checked.packed("positions", positions, torch.int64, ("T",))
    slots = checked.packed("slots", slots, checks.INTEGERS, (len(positions),))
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
    run(SaveArgs(memory.state, memory.ape, values, gates, positions, slots, len(memory.gain)), backend, len(positions))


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
    sequences = checked.packed("sequences", sequences, checks.INTEGERS, (len(positions),))
    checked.rotation(positions, cos_sin, len(positions), len(memory.gain))
    run(
        CompressArgs(
            memory, values, gates, positions, sequences, slots, cos_sin, float(compressor.eps), compressor.hadamard
        ),
        backend,
        len(positions),
    )
