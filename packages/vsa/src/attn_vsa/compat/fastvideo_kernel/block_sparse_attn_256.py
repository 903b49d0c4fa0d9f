"""`block_sparse_attn` at blocks of 128 and 256. The `_bshd` forms have q, k, v and out as [B, S, H, D]."""

from torch import Tensor

from attn_vsa.compat.fastvideo_kernel._conventions import fine_stage_from_map

__all__ = ["block_sparse_attn_128", "block_sparse_attn_128_bshd", "block_sparse_attn_256", "block_sparse_attn_256_bshd"]


def block_sparse_attn_128(
    q: Tensor, k: Tensor, v: Tensor, logical_block_map_128: Tensor, logical_variable_block_sizes_128: Tensor
) -> tuple[Tensor, Tensor]:
    return fine_stage_from_map(q, k, v, logical_block_map_128, logical_variable_block_sizes_128, 128, heads_first=True)


def block_sparse_attn_128_bshd(
    q: Tensor, k: Tensor, v: Tensor, logical_block_map_128: Tensor, logical_variable_block_sizes_128: Tensor
) -> tuple[Tensor, Tensor]:
    return fine_stage_from_map(q, k, v, logical_block_map_128, logical_variable_block_sizes_128, 128, heads_first=False)


def block_sparse_attn_256(
    q: Tensor, k: Tensor, v: Tensor, logical_block_map_256: Tensor, logical_variable_block_sizes_256: Tensor
) -> tuple[Tensor, Tensor]:
    return fine_stage_from_map(q, k, v, logical_block_map_256, logical_variable_block_sizes_256, 256, heads_first=True)


def block_sparse_attn_256_bshd(
    q: Tensor, k: Tensor, v: Tensor, logical_block_map_256: Tensor, logical_variable_block_sizes_256: Tensor
) -> tuple[Tensor, Tensor]:
    return fine_stage_from_map(q, k, v, logical_block_map_256, logical_variable_block_sizes_256, 256, heads_first=False)
