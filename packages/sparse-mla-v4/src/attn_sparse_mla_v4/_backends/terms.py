"""A deterministic backward stores a term for each selected row, and then adds the terms in a fixed order."""

import torch
from torch import Tensor

from attn_sparse_mla_v4._ops.slicing import slices

WORKSPACE = 2**30  # bytes


def runs(queries: int, elements: int, wave: int = 1) -> list[slice]:
    """That fit into the workspace, in whole waves if they can. A query takes so many elements of two bytes."""
    most = max(1, WORKSPACE // (2 * elements))
    return slices(queries, most // wave * wave or most)


def by_row(indices: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """The places of the flattened indices in order of their rows, and where each row's begin and the last one's end."""
    slots, order = indices.flatten().sort(stable=True)
    return order, torch.searchsorted(slots, torch.arange(rows + 1, dtype=slots.dtype, device=slots.device))
