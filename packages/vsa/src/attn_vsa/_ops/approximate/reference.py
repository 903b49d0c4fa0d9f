"""The steps in plain PyTorch and at least fp32, a head at a time. Nothing is quantised."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from attn_core import BlockSparseArgs
from attn_core.plugin import custom_op, resolve
from attn_vsa._ops.approximate import pipeline
from attn_vsa._ops.approximate.args import BLOCK, ApproximateArgs, Results
from attn_vsa._ops.approximate.exact import exact_on_copies
from attn_vsa._ops.approximate.steps import (
    CHANNEL_GROUPS,
    QUERY_SHARE,
    SAMPLES,
    Grouped,
    Moments,
    Pooled,
    Sample,
    Steps,
)


def moments_of(q: Tensor, k: Tensor) -> Moments:
    numbers, group = torch.arange(SAMPLES, device=k.device), q.shape[2] // k.shape[2]
    tokens = (numbers * 2654435769 % 2**32) * k.shape[1] >> 32  # in steps of the golden section
    queries = q.unflatten(2, (-1, group)).transpose(2, 3)[:, tokens, numbers % group].float().nan_to_num(0, 0, 0)
    (q_variance, q_mean), keys = torch.var_mean(queries, 1, correction=0), k[:, tokens].float().nan_to_num(0, 0, 0)
    return Moments(q_mean, q_variance, keys.mean(1), torch.ones_like(q_mean))


def _sorted(x: Tensor) -> Tensor:
    """Halves runs of blocks along their tokens' main direction, until each run is one block."""
    order, blocks, nodes = torch.arange(len(x), device=x.device), -(-len(x) // BLOCK), 1
    while nodes < blocks:
        bounds = (torch.arange(nodes + 1, device=x.device) * blocks // nodes * BLOCK).clamp(max=len(x))
        first, end = bounds[:-1, None], bounds[1:, None]
        sample = x[order[first + (end - first) * torch.arange(128, device=x.device) // 128]]
        sample -= sample.mean(1, keepdim=True)
        farthest = sample.square().sum(2, keepdim=True).argmax(1, keepdim=True)
        direction = sample.take_along_dim(farthest, 1).mT
        for _ in range(4):
            direction = sample.mT @ (sample @ direction).sign()
        slots = first + torch.arange(-(-blocks // nodes) * BLOCK, device=x.device)
        along = (x[order[slots.clamp(max=len(x) - 1)]] @ direction)[..., 0].nan_to_num()
        ranks = along.masked_fill(slots >= end, torch.inf).argsort(dim=1, stable=True)
        moved = order[(first + ranks).clamp(max=len(x) - 1)]
        order = pad(order, (0, 1)).index_put_((slots.where(slots < end, len(x)),), moved)[:-1]
        nodes *= 2
    return order.int()


def sort(q: Tensor, k: Tensor) -> Tensor:
    def features(x: Tensor, share: float) -> Tensor:
        return x.float() * (share * (x.float().var(0).sum() + 1e-30).rsqrt())

    heads = zip(q[0].unbind(1), k[0].unbind(1), strict=True)
    return torch.stack([_sorted(torch.cat([features(x, QUERY_SHARE), features(y, 1)], 1)) for x, y in heads])


def _blocks(grouped: Grouped, kv_head: int) -> tuple[Tensor, Tensor, Tensor]:
    """Centred keys and values, [key blocks, 64, D], and which of them exist."""
    slots = grouped.key_order[kv_head].view(-1, BLOCK)
    k, v = (x[0, slots.clamp(min=0), kv_head].float() for x in (grouped.k, grouped.v))
    k -= grouped.moments.k_mean[0, kv_head]
    return k.where(slots[..., None] >= 0, 0), v.where(slots[..., None] >= 0, 0), slots >= 0


def _pool(grouped: Grouped, kv_head: int) -> Pooled:
    (k, v, exists), moments, scale = _blocks(grouped, kv_head), grouped.moments, grouped.scale
    tilt = (k @ moments.q_mean[0, kv_head] * scale).masked_fill(~exists, -1e30)
    weights = tilt.softmax(1)[..., None]
    keys, values = (weights * k).sum(1), (weights * v).sum(1)
    k, v = k - keys[:, None], v - values[:, None]
    variance = (weights * k.square()).sum(1) @ moments.q_variance[0, kv_head] * scale**2
    # Normal logits would add half their variance. Among 64, the largest one soon decides.
    spread = torch.where(variance < 4, variance / 2, 2 * variance.sqrt() - 2)
    bias = (torch.special.entr(weights).sum((1, 2)) + 0.75 * spread).masked_fill(~exists[:, 0], -1e30)
    video = slice(grouped.text_blocks, None)
    damped = (weights * k * (1 + variance / 4).rsqrt()[:, None, None])[video]
    return Pooled(keys, values, bias, damped.flatten(0, 1).T @ v[video].flatten(0, 1) * (scale / len(damped)))


def pack(grouped: Grouped) -> Pooled:
    heads = [_pool(grouped, kv_head) for kv_head in range(grouped.k.shape[2])]
    return Pooled(*map(torch.stack, zip(*heads, strict=True)))


def _pooled_terms(grouped: Grouped, pooled: Pooled, head: int, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For these queries: their logits of the pooled blocks, those blocks' values, and how far the values move."""
    kv_head, q = head * grouped.k.shape[2] // grouped.q.shape[2], grouped.q[0, tokens, head].float()
    keys, values, bias, covariance = (x[kv_head] for x in pooled)
    return q @ keys.T * grouped.scale + bias, values, (q - grouped.moments.q_mean[0, kv_head]) @ covariance


def score(grouped: Grouped, pooled: Pooled) -> Tensor:
    """The log of the mean squared weight that a block's queries give to a pooled block."""
    (heads, tokens), device = grouped.query_order.shape, grouped.q.device
    rows, columns = (torch.arange(count, device=device) for count in (-(-tokens // BLOCK), pooled.bias.shape[1]))
    slots = rows[:, None] * BLOCK + torch.arange(BLOCK, device=device)
    exists, scores = (slots < tokens)[..., None], []
    for head in range(heads):
        logits = _pooled_terms(grouped, pooled, head, grouped.query_order[head, slots.clamp(max=tokens - 1)])[0]
        scores.append(((logits.softmax(2).square() * exists).sum(1) / exists.sum(1) + 1e-30).log2())
    tie_breaks = (rows[:, None] * 389 + columns * 633) % 1024 * 1e-5
    found = torch.stack(scores).masked_fill(rows[:, None] + grouped.text_blocks == columns, 1)
    return (found + tie_breaks).masked_fill(columns < grouped.text_blocks, torch.inf)


def measure(grouped: Grouped, pooled: Pooled, scores: Tensor, thresholds: Tensor, sample: Sample) -> Tensor:
    errors = []
    for head in range(len(scores)):
        k, v, exists = _blocks(grouped, head * grouped.k.shape[2] // len(scores))
        logits = (k @ grouped.q[0, sample.tokens, head].float().T * grouped.scale).mT.masked_fill(
            ~exists[:, None], -1e30
        )
        outputs, lse = (logits.softmax(2) @ v).transpose(0, 1), logits.logsumexp(2).T
        if_skipped, values, moves = _pooled_terms(grouped, pooled, head, sample.tokens)
        is_kept = scores[head, sample.slots[head, sample.tokens] // BLOCK, None] > thresholds[head, :, None]
        weights = torch.where(is_kept, lse[:, None], if_skipped[:, None]).softmax(2)
        kept, skipped = weights * is_kept, weights * ~is_kept
        out = kept @ outputs + skipped @ values + skipped.sum(2, keepdim=True) * moves[:, None]
        squares = (out - sample.exact[:, head, None]).square().tensor_split(CHANNEL_GROUPS)
        errors.append(torch.cat([rows.tensor_split(CHANNEL_GROUPS, 2)[i].sum(2) for i, rows in enumerate(squares)]))
    return torch.stack(errors)


def _block_sparse(args: BlockSparseArgs) -> tuple[Tensor, Tensor]:
    results: tuple[Tensor, Tensor] = resolve(args, None)(args)
    return results


def attend(grouped: Grouped, pooled: Pooled, scores: Tensor, thresholds: Tensor, out: Tensor) -> None:
    is_kept = scores > thresholds[..., None]
    lists, counts = is_kept.argsort(dim=2, descending=True, stable=True).int(), is_kept.sum(2, dtype=torch.int32)
    lse, limit = exact_on_copies(_block_sparse, grouped, lists[None], counts[None], out), torch.finfo(out.dtype).max
    slots = torch.arange(out.shape[1], device=out.device)
    for head, order in enumerate(grouped.query_order):
        tokens = order.where(order >= 0, slots)
        logits, values, moves = _pooled_terms(grouped, pooled, head, tokens)
        logits = logits.masked_fill(is_kept[head, slots // BLOCK], -torch.inf)
        weights, exact = torch.cat([lse[0, tokens, head, None].float(), logits], 1).softmax(1), out[0, tokens, head]
        joined = weights[:, :1] * exact + weights[:, 1:] @ values + weights[:, 1:].sum(1, keepdim=True) * moves
        out[0, tokens, head] = joined.to(out.dtype).clamp(-limit, limit).where(order[:, None] >= 0, exact)


STEPS = Steps(moments_of, sort, pack, score, measure, attend, _block_sparse)


@custom_op("attn_vsa::reference_approximate")
def forward(args: ApproximateArgs) -> Results:
    return pipeline.approximate(STEPS, args)
