"""A compressor's parameters and memory."""

from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from attn_core._ops.sparse_mla.arguments import check_number, check_writable
from attn_sparse_mla_v4.stages.arguments import Arguments
from attn_sparse_mla_v4.stages.rows.insert import checked_cache
from attn_sparse_mla_v4.stages.rows.transform import check_hadamard


@dataclass(frozen=True)
class Compressor:
    """An entry of n channels pools `ratio` tokens, and with c = 2 also the `ratio` before them."""

    _: KW_ONLY
    ape: Tensor
    """fp32 [ratio, c n], which is added to the gates."""
    gain: Tensor
    """fp32 [n], of the entries' norm."""
    state: Tensor
    """fp32 [pages, P, 2 c n]: a token's values, and then its gates with `ape` added."""
    block_table: Tensor
    """int32 [sequences, M]. The token at position s is in row s % P of page block_table[sequence, s // P]."""
    cache: Tensor
    """The entries, in any cache that `insert_rows` takes."""
    eps: float = 1e-6
    hadamard: bool = False


class Memory(NamedTuple):
    """A checked compressor's tensors, in the launchers' order."""

    state: Tensor
    ape: Tensor
    gain: Tensor
    block_table: Tensor
    cache: Tensor


def checked_memory(compressor: Compressor, first_name: str, first: Tensor) -> Memory:
    if not isinstance(compressor, Compressor):
        raise TypeError(f"compressor has type {type(compressor).__name__}; it takes an attn_sparse_mla_v4.Compressor")
    checked = Arguments(first_name, first, (first.dtype,))
    cache, channels = checked_cache("compressor.cache", compressor.cache, first_name, first, plain=True)
    gain = checked.packed("compressor.gain", compressor.gain, torch.float32, (channels,))
    ape = checked.tensor("compressor.ape", compressor.ape, torch.float32, ("ratio", channels), ("ratio", 2 * channels))
    state = checked.rows("compressor.state", compressor.state, torch.float32, ("pages", "P", 2 * ape.shape[1]))
    check_writable("compressor.state", state)
    table = checked.tensor("compressor.block_table", compressor.block_table, torch.int32, ("sequences", "M"))
    for name, x in (("ape", ape), ("state", state), ("block_table", table)):
        if not x.numel():
            raise ValueError(f"compressor.{name} has shape {tuple(x.shape)}; it takes at least one element")
    check_number("compressor.eps", compressor.eps)
    check_hadamard("compressor.hadamard", compressor.hadamard, channels)
    return Memory(state, ape.contiguous(), gain, table, cache)
