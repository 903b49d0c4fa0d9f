"""FastVideo's names for its Blackwell forward. Here they run the best backend of any device."""

import torch
from torch import Tensor

from attn_core import block_sparse_attention, explain
from attn_core.plugin import checks
from attn_vsa.compat.fastvideo_kernel._conventions import checked, fine_stage, fine_stage_from_map

__all__ = ["_HAS_VSA_SM100A", "block_sparse_attn_sm100a", "block_sparse_attn_sm100a_from_mask", "is_supported"]

_HAS_VSA_SM100A = True
"""FastVideo reads this to learn whether the functions below can be called."""


def _block_size(x: Tensor, sizes: Tensor) -> int | None:
    blocks = checked("variable_block_sizes", sizes, 1).shape[0]
    return next((size for size in checks.BLOCK_SIZES if size * blocks == x.shape[2]), None)


def implied_block_size(k: Tensor, variable_block_sizes: Tensor) -> int:
    block_size = _block_size(checked("k", k, 4), variable_block_sizes)
    if block_size is None:
        raise ValueError(
            f"variable_block_sizes has {len(variable_block_sizes)} entries for {k.shape[2]} keys; "
            "it takes one for each block of 64, 128 or 256"
        )
    return block_size


def is_supported(q: Tensor, variable_block_sizes: Tensor) -> bool:
    """Whether a GPU kernel, not the reference, would serve self-attention on this [B, H, S, D] tensor."""
    block_size = _block_size(q, variable_block_sizes) if q.ndim == 4 and q.is_cuda and q.is_floating_point() else None
    if block_size is None:
        return False
    x, indices = q.new_empty(1, block_size, 1, q.shape[3]), q.new_empty(1, 1, 1, 1, dtype=torch.int32)
    return explain(lambda: block_sparse_attention(x, x, x, indices.zero_(), block_size=block_size)).selected not in (
        None,
        "reference",
    )


def block_sparse_attn_sm100a(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q2k_idx: Tensor,
    q2k_num: Tensor,
    variable_block_sizes: Tensor,
    need_lse: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """`block_sparse_attn_from_indices` at the block size that k's length and the number of sizes imply."""
    block_size = implied_block_size(k, variable_block_sizes)
    out, lse = fine_stage(q, k, v, q2k_idx, q2k_num, variable_block_sizes, block_size, heads_first=True)
    return out, lse if need_lse else None


def block_sparse_attn_sm100a_from_mask(
    q: Tensor, k: Tensor, v: Tensor, block_map: Tensor, variable_block_sizes: Tensor
) -> tuple[Tensor, None]:
    """The same without the lse, for the non-zero entries of `block_map`, which is [B, H, Nq, Nk]."""
    block_size = implied_block_size(k, variable_block_sizes)
    return fine_stage_from_map(q, k, v, block_map, variable_block_sizes, block_size, heads_first=True)[0], None
