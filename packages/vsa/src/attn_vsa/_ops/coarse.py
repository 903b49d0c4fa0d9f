"""VSA's coarse stage: attention between block means, which also chooses the blocks for the fine stage."""

import math
from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor

from attn_core.plugin.softmax import full_precision, working_dtype

# The scores of this many query blocks take about a third of q's memory, however long the sequence is.
_ROWS_AT_ONCE = 1024


def row_chunks(first: int, last: int) -> Iterator[tuple[int, int]]:
    return ((start, min(start + _ROWS_AT_ONCE, last)) for start in range(first, last, _ROWS_AT_ONCE))


def topk_for(sparsity: float, blocks: int) -> int:
    # Exactly this form, in doubles, is what checkpoints were trained with: 0.7 of 1440 keeps 433.
    if torch.compiler.is_dynamo_compiling() and not torch.fx.experimental.symbolic_shapes.has_static_value(sparsity):
        return _traced_topk_for(sparsity, blocks)
    return min(blocks, max(1, math.ceil((1 - sparsity) * blocks)))


def _traced_topk_for(sparsity: float, blocks: int) -> int:
    """torch.compile recompiles for each new value of a float, unless that only enters a tensor's arithmetic."""
    kept = 1 - torch.ones((), dtype=torch.float64, device="cpu") * sparsity
    count = (kept * blocks).ceil().clamp(1, blocks).long().item()
    torch._check(count >= 1)
    torch._check(count <= blocks)
    return cast(int, count)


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
    rankings = (rows.argsort(dim=-1, descending=True, stable=True) for rows in scores.detach().split(_ROWS_AT_ONCE, -2))
    return torch.cat([each.narrow(-1, 0, count).int().sort(dim=-1).values for each in rankings], dim=-2)


def coarse_output(scores: Tensor, v_means: Tensor) -> Tensor:
    """[B, H, Nq, D]: a softmax over all blocks, whatever their lengths."""
    with full_precision(scores):
        return scores.softmax(-1) @ _per_query_head(v_means, scores.shape[1])


def coarse_gradients(
    grad: Tensor, output: Tensor, q_means: Tensor, k_means: Tensor, v_means: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the three means from that of `coarse_output`, without keeping all the scores."""
    batch, kv_heads = k_means.shape[:2]
    keys, values = (_per_query_head(x, q_means.shape[1]).flatten(0, 1) for x in (k_means, v_means))
    queries, grad, delta = q_means.flatten(0, 1), grad.flatten(0, 1), (grad * output).sum(3, keepdim=True).flatten(0, 1)
    grad_q, grad_k, grad_v = torch.empty_like(queries), torch.zeros_like(keys), torch.zeros_like(values)
    with full_precision(grad):
        for first, last in row_chunks(0, queries.shape[1]):
            rows = slice(first, last)
            scaled = queries[:, rows] * scale
            weights = (scaled @ keys.mT).softmax(2)
            grad_v.baddbmm_(weights.mT, grad[:, rows])
            grad_scores = weights.mul_((grad[:, rows] @ values.mT).sub_(delta[:, rows]))
            grad_k.baddbmm_(grad_scores.mT, scaled)
            torch.mul(grad_scores @ keys, scale, out=grad_q[:, rows])
    grad_k, grad_v = (x.unflatten(0, (batch, kv_heads, -1)).sum(2) for x in (grad_k, grad_v))
    return grad_q.view_as(q_means), grad_k, grad_v
