"""The fine stage at blocks of 64, on [B, H, S, D]. Both functions return out and a base-2 lse of [B, H, Sq]."""

from torch import Tensor

from attn_vsa.compat.fastvideo_kernel._conventions import fine_stage, fine_stage_from_map

__all__ = ["block_sparse_attn", "block_sparse_attn_from_indices"]


def block_sparse_attn_from_indices(
    q: Tensor, k: Tensor, v: Tensor, q2k_idx: Tensor, q2k_num: Tensor, variable_block_sizes: Tensor
) -> tuple[Tensor, Tensor]:
    """The first `q2k_num` [B, H, Nq] entries of `q2k_idx` [B, H, Nq, M] are each query block's key blocks."""
    return fine_stage(q, k, v, q2k_idx, q2k_num, variable_block_sizes, 64, heads_first=True)


def block_sparse_attn(
    q: Tensor, k: Tensor, v: Tensor, block_map: Tensor, variable_block_sizes: Tensor
) -> tuple[Tensor, Tensor]:
    """`block_map` is [B, H, Nq, Nk], or [H, Nq, Nk] for a batch of one; non-zero entries are attended."""
    return fine_stage_from_map(q, k, v, block_map, variable_block_sizes, 64, heads_first=True)
