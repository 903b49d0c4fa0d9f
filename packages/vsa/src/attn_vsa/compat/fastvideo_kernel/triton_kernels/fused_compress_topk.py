"""The two steps of the coarse stage that FastVideo exposes."""

import torch

from attn_vsa._attention import checked_topk
from attn_vsa._ops import coarse
from attn_vsa.compat.fastvideo_kernel._conventions import block_sizes, checked

__all__ = ["fused_block_mean", "fused_topk_mask"]


def fused_block_mean(x: torch.Tensor, variable_block_sizes: torch.Tensor, block_elements: int) -> torch.Tensor:
    """Zero-padded [B, H, N x block_elements, D] to each block's mean, [B, H, N, D]. It is differentiable."""
    tiled = checked("x", x, 4).transpose(1, 2)
    sizes = block_sizes("variable_block_sizes", variable_block_sizes, tiled, block_elements)
    return coarse.block_means(tiled, sizes, block_elements).to(x.dtype).contiguous()


def fused_topk_mask(scores: torch.Tensor, topk: int) -> torch.Tensor:
    """True at exactly `topk` entries of each row of [B, H, Nq, Nk]: the largest, and of equal ones the first."""
    kept = coarse.top_blocks(scores, checked_topk(None, topk, checked("scores", scores, 4).shape[3]))
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(3, kept.long(), True)
