"""Between block maps and block lists."""

import torch
from torch import Tensor

from attn_vsa.compat.fastvideo_kernel._conventions import checked, lists_of

__all__ = ["invert_indices", "map_to_index", "topk_index_to_map"]


def map_to_index(block_map: Tensor) -> tuple[Tensor, Tensor]:
    """[B, H, Nq, Nk] to ascending lists of that shape, filled up with -1, and their lengths."""
    return lists_of(checked("block_map", block_map, 4))


def topk_index_to_map(index: Tensor, num_kv_blocks: int, transpose_map: bool = False) -> Tensor:
    """Lists [B, H, Nq, M] to a bool map [B, H, Nq, Nk], or [B, H, Nk, Nq]. Entries out of range are ignored."""
    columns = checked("index", index, 4).long()
    columns = columns.where((columns >= 0) & (columns < num_kv_blocks), num_kv_blocks)
    marked = columns.new_zeros(*columns.shape[:3], num_kv_blocks + 1, dtype=torch.bool).scatter_(3, columns, True)
    return (marked[..., :-1].mT if transpose_map else marked[..., :-1]).contiguous()


def invert_indices(q2k_idx: Tensor, q2k_num: Tensor, num_kv_blocks: int) -> tuple[Tensor, Tensor]:
    """Each key block's query blocks, [B, H, Nk, Nq], and their number. A repeated entry appears once."""
    if checked("q2k_num", q2k_num, 3).shape != checked("q2k_idx", q2k_idx, 4).shape[:3]:
        raise ValueError(f"q2k_num has shape {tuple(q2k_num.shape)}; it takes {tuple(q2k_idx.shape[:3])}")
    used = torch.arange(q2k_idx.shape[3], device=q2k_idx.device) < q2k_num[..., None]
    return lists_of(topk_index_to_map(q2k_idx.where(used, -1), num_kv_blocks, transpose_map=True))
