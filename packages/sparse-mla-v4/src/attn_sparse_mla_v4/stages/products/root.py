"""ROOT fusion: the work of a CSA layer that needs only its input."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from attn_sparse_mla_v4.stages.arguments import INTEGERS, parts_of
from attn_sparse_mla_v4.stages.compressor import reference
from attn_sparse_mla_v4.stages.compressor.memory import Compressor, checked_memory
from attn_sparse_mla_v4.stages.products import stem
from attn_sparse_mla_v4.stages.quantized import Quantized
from attn_sparse_mla_v4.stages.registration import Stage
from attn_sparse_mla_v4.stages.rows.insert import is_other_than_bf16


def _reference(
    x: Tensor, weight: Tensor, weight_scales: Tensor, q_gain: Tensor, kv_gain: Tensor, positions: Tensor,
    cos_sin: Tensor, latent: Tensor, latent_scales: Tensor, keys: Tensor, eps: float, unquantized: Tensor,
    index_weight: Tensor, index_rows: Tensor, unrounded_rows: Tensor, state: Tensor, ape: Tensor, gain: Tensor,
    block_table: Tensor, cache: Tensor, sequences: Tensor, entry_slots: Tensor, state_slots: Tensor, index_eps: float,
    hadamard: bool,
) -> None:  # fmt: skip
    first = stem.Stem(x, weight, weight_scales, q_gain, kv_gain, positions, cos_sin, latent, latent_scales, keys, eps)
    first.reference(unquantized)
    index_rows.copy_(unrounded_rows.copy_(x.float() @ index_weight.float().T))
    values, gates = unrounded_rows[:, : 2 * ape.shape[1]].chunk(2, dim=1)
    reference.compress(
        state, ape, gain, block_table, cache, values, gates, positions, sequences, entry_slots, cos_sin, index_eps,
        hadamard,
    )  # fmt: skip
    reference.save_state(state, ape, values, gates, positions, state_slots)


ROOT_FUSION = Stage(
    "root_fusion", _reference, writes=(*stem.WRITTEN, "unquantized", "index_rows", "unrounded_rows", "state", "cache"),
    aligned=(*stem.ALIGNED, "unquantized", "index_weight", "index_rows", "unrounded_rows", "state", "ape", "gain",
             "cache"),
    dims={**stem.DIMS, "index_dim": 128}, features=(*stem.FEATURES, "plain_cache_not_bf16"),
    kernel=partial(stem.launch, "root"),
)  # fmt: skip


def root_fusion(
    x: Tensor,
    stacked: Quantized,
    index_weight: Tensor,
    compressor: Compressor,
    *,
    q_gain: Tensor,
    kv_gain: Tensor,
    positions: Tensor,
    sequences: Tensor,
    entry_slots: Tensor,
    state_slots: Tensor,
    cos_sin: Tensor,
    eps: float = 1e-6,
    out: tuple[Quantized, Tensor, Tensor, Tensor] | None = None,
    backend: str | None = None,
) -> tuple[Quantized, Tensor, Tensor, Tensor]:
    """`frontend` without wq_b, beside the indexer's projections, `compress` and `save_state`, in one launch.

    The arguments that are not listed are those of `frontend` and `compress`.

    Args:
        index_weight: In x's dtype, [2 c n + Hi, D]: the indexer's compressor's wkv and wgate, and then weights_proj.
            Hi is a multiple of 8.
        compressor: The indexer's. Its cache and state are written.
        entry_slots: The `slots` of `compress`.
        state_slots: The `slots` of `save_state`.

    Returns:
        The normalised latent, the normalised and rotated keys, the latent before quantising, and x times
        `index_weight`, whose last Hi columns are the raw weights of `index_queries`. That product has x's dtype, unless
        `out[3]` is fp32. The compressor takes it unrounded in either case.
    """
    buffers: tuple[Any, ...] = parts_of("out", out, 4)
    checked, first = stem.checked_stem(x, stacked, q_gain, kv_gain, positions, cos_sin, eps, *buffers[:2])
    memory = checked_memory(compressor, "x", x)
    checked.rotation(positions, cos_sin, len(x), len(memory.gain))
    columns, least = len(checked.rows("index_weight", index_weight, x.dtype, ("N", x.shape[1]))), memory.state.shape[2]
    if columns < least or columns % 8:
        raise ValueError(f"index_weight has {columns} rows; it takes a multiple of 8 from {least}")
    named = {"sequences": sequences, "entry_slots": entry_slots, "state_slots": state_slots}
    lists = [checked.packed(name, each, INTEGERS, (len(x),)) for name, each in named.items()]
    unquantized = checked.out("out[2]", buffers[2], x.dtype, (len(x), len(q_gain)))
    index_rows = checked.out("out[3]", buffers[3], (x.dtype, torch.float32), (len(x), columns))
    if index_rows.dtype == x.dtype:
        rows = index_rows, x.new_empty(len(x), columns, dtype=torch.float32)
    else:
        rows = x.new_empty(len(x), columns), index_rows
    used = first.is_wide, is_other_than_bf16(memory.cache)
    forward = ROOT_FUSION.resolve(x, backend, (*first.dims, len(memory.gain)), used)
    if len(x):
        forward(*first, unquantized, index_weight, *rows, *memory, *lists, float(compressor.eps), compressor.hadamard)
    return Quantized(first.latent, first.latent_scales), first.keys, unquantized, index_rows
