"""What else about a call the choice of a backend may depend on."""

import operator
from typing import NamedTuple

import torch


class Details(NamedTuple):
    """Later releases may add fields, so read them by name."""

    batch: int
    """This and the next four are rounded down to a power of two, or 0 if torch.compile leaves them open."""
    heads: int
    kv_heads: int
    queries: int
    """Of one sequence; a mean if they are packed."""
    keys: int
    """In the sparse ops, those that one query can list."""
    is_square: bool
    """The queries are known to number as many as the keys."""
    value_dim: int
    dropout: float = 0.0
    layout: str = "dense"
    """Or "packed" if `sequences` has both offsets and no more, "paged" with a page table, else "padded"."""
    learns_bias: bool = False
    """The sink or the ALiBi slopes need gradients."""
    deterministic: bool = False
    """PyTorch's deterministic mode is on."""
    traced: bool = False
    """By torch.compile."""
    mask: str = ""
    """The name of its type, or "documents" if `masks.documents` has made it."""
    is_prepared: bool = False
    """The mask is a `masks.Prepared`."""
    lengths_recur: bool = True
    """These exact lengths are likely to come often enough to repay a plan that serves no others."""


def coarse(size: int) -> int:
    return 1 << size.bit_length() >> 1


def sizes_of(batch: int, heads: int, kv_heads: int, queries: int, keys: int) -> tuple[int, int, int, int, int, bool]:
    """The first fields of Details. Symbolic sizes get no guard, so that other lengths need no other graph."""
    if not torch.compiler.is_compiling() and type(batch + heads + kv_heads + queries + keys) is int:
        return coarse(batch), coarse(heads), coarse(kv_heads), coarse(queries), coarse(keys), queries == keys
    from torch.fx.experimental.symbolic_shapes import has_static_value, statically_known_true

    def known(size: int) -> int:
        return coarse(operator.index(size)) if has_static_value(size) else 0

    is_square = statically_known_true(queries == keys)
    return known(batch), known(heads), known(kv_heads), known(queries), known(keys), is_square


def constant(number: float) -> float:
    """torch.compile makes a symbol of a number that has changed."""
    if not torch.compiler.is_compiling():
        return number
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(number)
