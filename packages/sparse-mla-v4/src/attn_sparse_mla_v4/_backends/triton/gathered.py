"""What the portable backends for training share. Triton is imported at the first launch."""

from torch import Tensor

from attn_core.plugin import caches
from attn_sparse_mla_v4._backends import terms


def strided(x: Tensor | None) -> tuple[object, ...]:
    return (None, 0, 0) if x is None else (x, *x.stride()[:-1])


def head_tile(heads: int) -> int:
    return 16 if heads <= 16 else 32 if heads <= 32 else 64


def add_in_order(stored: Tensor, indices: Tensor, sums: Tensor) -> None:
    """Adds the term of each index to its row."""
    from attn_sparse_mla_v4._backends.triton.kernels import gathered

    rows, dim = sums.shape
    channels = min(dim, caches.VALUE_DIM)
    gathered.add_in_order[rows, -(-dim // channels)](
        stored, *terms.by_row(indices, rows), sums, DIM=dim, CHANNELS=channels, TERMS=8
    )
