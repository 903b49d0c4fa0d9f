"""VSA's coarse stage: attention between block means, which also chooses the blocks for the fine stage."""

import math

from torch import Tensor

from attn_core._ops.softmax import full_precision, working_dtype


def topk_for(sparsity: float, blocks: int) -> int:
    # Exactly this form, in doubles, is what checkpoints were trained with: 0.7 of 1440 keeps 433.
    return max(1, min(blocks, math.ceil((1 - sparsity) * blocks)))


def block_means(tiled: Tensor, lengths: Tensor, block_size: int) -> Tensor:
    """[B, H, blocks, D] in at least fp32. Padding must be zero; an empty block's mean is 0."""
    sums = tiled.unflatten(1, (lengths.shape[0], block_size)).sum(2, dtype=working_dtype(tiled))
    return sums.transpose(1, 2) / lengths.clamp(min=1)[:, None]


def _per_query_head(means: Tensor, heads: int) -> Tensor:
    return means if means.shape[1] == heads else means.repeat_interleave(heads // means.shape[1], dim=1)


def block_scores(q_means: Tensor, k_means: Tensor, scale: float) -> Tensor:
    """[B, H, Nq, Nk]."""
    with full_precision(q_means):
        return (q_means * scale) @ _per_query_head(k_means, q_means.shape[1]).mT


def top_blocks(scores: Tensor, count: int) -> Tensor:
    """Exactly `count` blocks a row, ascending, as int32. Of equal scores the lowest index wins."""
    ranking = scores.detach().argsort(dim=-1, descending=True, stable=True)
    return ranking[..., :count].int().sort(dim=-1).values


def coarse_output(scores: Tensor, v_means: Tensor) -> Tensor:
    """[B, Nq, H, D]: a softmax over all blocks, whatever their lengths."""
    with full_precision(scores):
        return (scores.softmax(-1) @ _per_query_head(v_means, scores.shape[1])).transpose(1, 2)
