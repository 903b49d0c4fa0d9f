"""The steps of `approximate_attention` in Triton. Other backends replace only the attention kernels."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from attn_core import BlockSparseArgs
from attn_core.plugin import custom_op
from attn_vsa._backends.layout import loadable
from attn_vsa._backends.triton import block_sparse, int8, tuning
from attn_vsa._backends.triton.arguments import grid
from attn_vsa._ops.approximate import pipeline
from attn_vsa._ops.approximate.args import BLOCK, LEVELS, ApproximateArgs, Results
from attn_vsa._ops.approximate.steps import CHANNEL_GROUPS, QUERY_SHARE, ROWS, Grouped, Pooled, Sample, Steps

_FEATURES = 16


class Packed(NamedTuple):
    int8: int8.Int8Keys
    pooled: Pooled


Exact = Callable[[Grouped, Packed, Tensor, Tensor, Tensor], Tensor]
"""From the lists and their counts. It writes the output, and returns the lse."""


def _heads(x: Tensor) -> tuple[Tensor, int, int]:
    """Of one sample."""
    return x, x.stride(1), x.stride(2)


def _order(order: Tensor) -> tuple[Tensor, int]:
    return order, order.stride(0)


def sort(q: Tensor, k: Tensor) -> Tensor:
    from attn_vsa._backends.triton.kernels import sorting

    (_, tokens, heads, dim), both = k.shape, (*_heads(q), *_heads(k))
    features = k.new_empty(heads, tokens, _FEATURES, dtype=tuning.pooled_dtype(k))
    bases, codes = features.new_empty(heads, _FEATURES + 1, 2 * dim), k.new_empty(heads, tokens, dtype=torch.int8)
    order, halved = (torch.empty_like(codes, dtype=torch.int32) for _ in range(2))
    sorting.find_basis[(heads,)](*both, bases, tokens, dim, _FEATURES, QUERY_SHARE, num_warps=8, num_stages=1)
    sorting.project[grid(k, BLOCK)](*both, bases, features, order, tokens, heads, dim, _FEATURES)
    for level in range(((tokens - 1) // BLOCK).bit_length()):
        config = tuning.halve(tokens >> level)
        sorting.halve[(heads << level,)](features, order, halved, codes, tokens, 1 << level, _FEATURES, **config)
        order, halved = halved, order
    return order


def pack(grouped: Grouped) -> Packed:
    pooling = grouped.text_blocks, grouped.scale
    return Packed._make(int8.pack(grouped.k, grouped.v, grouped.key_order, grouped.moments, True, pooling))


def score(grouped: Grouped, packed: Packed) -> Tensor:
    from attn_vsa._backends.triton.kernels import pooled as kernels

    (_, tokens, heads, _), pooled, (kv_heads, blocks, _) = grouped.q.shape, packed.pooled, packed.pooled.keys.shape
    scores = pooled.bias.new_empty(heads, -(-tokens // BLOCK), blocks, dtype=torch.float32)
    tensors = (*_heads(grouped.q), *_order(grouped.query_order), pooled.keys, pooled.bias, scores)
    config = tuning.score(grouped.q)
    kernels.score[grid(grouped.q, config["ROWS"])](
        *tensors, tokens, blocks, grouped.text_blocks, heads, kv_heads, **config
    )
    return scores


def measure(grouped: Grouped, packed: Packed, scores: Tensor, thresholds: Tensor, sample: Sample) -> Tensor:
    from attn_vsa._backends.triton.kernels import sampling

    (_, tokens, heads, dim), (keys, pooled), (kv_heads, blocks, _) = grouped.q.shape, packed, packed.pooled.keys.shape
    channels, config, rows = dim // CHANNEL_GROUPS, tuning.attend_each_block(), (*_heads(grouped.q), sample.tokens)
    outputs, lses = pooled.values.new_empty(heads, blocks, ROWS, channels), scores.new_empty(heads, blocks, ROWS)
    logits, moves, errors = (scores.new_empty(heads, ROWS, width) for width in (2 * blocks, dim, LEVELS))
    sizes = (blocks, heads, kv_heads)
    sampling.attend_each_block[(heads * CHANNEL_GROUPS * -(-blocks // config["RUN"]),)](
        *(*_heads(grouped.q), *_heads(grouped.v), sample.tokens, *_order(grouped.key_order), grouped.lengths),
        *(keys.keys, keys.scales, keys.moments.balance, outputs, lses, grouped.k.shape[1], *sizes, grouped.scale),
        *(dim, ROWS, channels),
        **config,
    )
    sampling.pool_each_block[(heads * CHANNEL_GROUPS * -(-blocks // 64),)](
        *(*rows, pooled.keys, pooled.bias, pooled.covariance, keys.moments.q_mean, lses, logits, moves),
        *(*sizes, dim, ROWS),
    )
    sampling.mix_levels[(heads * ROWS,)](
        *(outputs, logits, moves, pooled.values, scores, thresholds, *sample, errors),
        *(tokens, *sizes, dim, ROWS, channels, LEVELS),
        **tuning.mix_levels(),
    )
    return errors


def attend(exact: Exact, grouped: Grouped, packed: Packed, scores: Tensor, thresholds: Tensor, out: Tensor) -> None:
    from attn_vsa._backends.triton.kernels import pooled as kernels

    q, pooled, config = grouped.q, packed.pooled, tuning.add_skipped(grouped.q)
    sizes = (q.shape[1], scores.shape[2], q.shape[2], len(pooled.keys))
    lists, counts = (scores.new_empty(1, *shape, dtype=torch.int32) for shape in (scores.shape, scores.shape[:2]))
    biases = pooled.bias.new_empty(*scores.shape[:2], pooled.bias.shape[1])
    kernels.list_blocks[grid(q, BLOCK)](scores, thresholds, pooled.bias, lists, counts, biases, *sizes, 512)
    lse = exact(grouped, packed, lists, counts, out)
    kernels.add_skipped[grid(q, config["ROWS"])](
        *(*_heads(q), *_heads(out), lse, *_order(grouped.query_order), *pooled._replace(bias=biases)),
        *(grouped.moments.q_mean, thresholds, *sizes, torch.finfo(out.dtype).max),
        **config,
    )


def exact_in_int8(
    launch: int8.Forward, grouped: Grouped, packed: Packed, lists: Tensor, counts: Tensor, out: Tensor
) -> Tensor:
    q, keys, lse = grouped.q, packed.int8, out.new_empty(out.shape[:3], dtype=torch.float32)
    args = BlockSparseArgs(q, keys.keys, keys.values, lists, counts, grouped.lengths, BLOCK, grouped.scale)
    launch(args, keys, grouped.query_order, out, lse)
    return lse


STEPS = Steps(
    int8.moments_of,
    sort,
    pack,
    score,
    measure,
    partial(attend, partial(exact_in_int8, int8.forward)),
    block_sparse.forward,
)


def run(steps: Steps[Packed], args: ApproximateArgs) -> Results:
    return pipeline.approximate(steps, args._replace(q=loadable(args.q), k=loadable(args.k), v=loadable(args.v)))


@custom_op("attn_vsa::triton_approximate")
def forward(args: ApproximateArgs) -> Results:
    return run(STEPS, args)
