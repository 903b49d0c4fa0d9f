"""A compressor's parameters and memory, and what the implementations of its two ops receive."""

from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from attn_core.plugin import Description, OutRows, Rows, checks
from attn_sparse_mla_v4._ops import checker, transform
from attn_sparse_mla_v4._ops.cache.args import INDEX_LAYOUTS, checked_cache, is_other_than_bf16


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

    state: Rows
    ape: Rows
    gain: Rows
    block_table: Tensor
    cache: OutRows


def checked_memory(compressor: Compressor, first_name: str, first: Tensor) -> Memory:
    checks.check_type("compressor", compressor, Compressor)
    checked = checker.Arguments(first_name, first, (first.dtype,))
    layouts = ("v4", *INDEX_LAYOUTS)
    cache, channels, _ = checked_cache("compressor.cache", compressor.cache, first_name, first, layouts, plain=True)
    gain = checked.packed("compressor.gain", compressor.gain, torch.float32, (channels,))
    ape = checked.tensor("compressor.ape", compressor.ape, torch.float32, ("ratio", channels), ("ratio", 2 * channels))
    state = checked.rows("compressor.state", compressor.state, torch.float32, ("pages", "P", 2 * ape.shape[1]))
    checks.check_writable("compressor.state", state)
    table = checked.tensor("compressor.block_table", compressor.block_table, torch.int32, ("sequences", "M"))
    for name, x in (("ape", ape), ("state", state), ("block_table", table)):
        if not x.numel():
            raise ValueError(f"compressor.{name} has shape {tuple(x.shape)}; it takes at least one element")
    checks.check_number("compressor.eps", compressor.eps)
    transform.check_hadamard("compressor.hadamard", compressor.hadamard, channels)
    return Memory(state, ape.contiguous(), gain, table, cache)


class SaveArgs(NamedTuple):
    state: OutRows
    ape: Rows
    values: Rows
    gates: Rows
    positions: Tensor
    slots: Tensor
    channels: int

    def describe(self) -> Description:
        return Description("save_state", (self.values,), {"channels": self.channels})


class CompressArgs(NamedTuple):
    memory: Memory
    values: Rows | None
    gates: Rows | None
    positions: Tensor
    sequences: Tensor
    slots: Tensor
    cos_sin: Rows
    eps: float
    hadamard: bool

    def describe(self) -> Description:
        first = self.memory.state if self.values is None else self.values
        dims = {"channels": self.memory.gain.shape[0], "rope_dim": self.cos_sin.shape[1]}
        return Description("compress", (first,), dims, {"plain_cache_not_bf16": is_other_than_bf16(self.memory.cache)})
