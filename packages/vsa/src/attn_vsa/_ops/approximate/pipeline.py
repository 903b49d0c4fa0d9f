"""`approximate_attention` on any backend's steps: group, pool, score, measure, and attend."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from attn_vsa._ops.approximate import budget, dense, tokens
from attn_vsa._ops.approximate.args import BLOCK, LEVELS, ApproximateArgs, Approximation, Results
from attn_vsa._ops.approximate.grouping import grouping
from attn_vsa._ops.approximate.steps import ROWS, Grouped, Sample, Steps

# A part of the heads has about so many query blocks. They fill a GPU, and the copies of one part stay small.
_BLOCKS_OF_A_PART = 8192


def _parts(args: ApproximateArgs) -> Iterator[tuple[int, slice, slice, ApproximateArgs]]:
    """Each has one sample, some of its heads, and their KV heads."""
    heads, kv_heads = args.q.shape[2], args.k.shape[2]
    count = min(kv_heads, max(1, heads * args.video_tokens // BLOCK // _BLOCKS_OF_A_PART))
    for sample, number in itertools.product(range(len(args.q)), range(count)):
        of_k = slice(number * kv_heads // count, (number + 1) * kv_heads // count)
        of_q = slice(of_k.start * heads // kv_heads, of_k.stop * heads // kv_heads)
        yield sample, of_q, of_k, args.sample(sample) if count == 1 else args.sample(sample).heads(of_q, of_k)


def _grouped(steps: Steps[Any], args: ApproximateArgs, order: Tensor) -> Grouped:
    q, text = args.video(args.q), tokens.text_slots(args)
    keys = tokens.key_slots(text, args.prefix, order), tokens.block_lengths(text, q.shape[1], q.device)
    text_blocks, moments = 0 if text is None else len(text) // BLOCK, steps.moments(q, args.video(args.k))
    query_order = order[:, None].expand(-1, q.shape[2] // len(order), -1).flatten(0, 1)
    return Grouped(q, args.k, args.v, query_order, *keys, text_blocks, moments, args.scale)


def _sample(steps: Steps[Any], args: ApproximateArgs, rows: Tensor, query_order: Tensor) -> Sample:
    slots = torch.arange(args.video_tokens, dtype=torch.int32, device=rows.device).expand_as(query_order)
    return Sample(rows, slots.scatter(1, query_order, slots), dense.exact_rows(steps, args, rows))


def _densities(args: ApproximateArgs, curves: Tensor) -> tuple[Tensor, Tensor | None]:
    """Of each head; and which of them run dense, if any may."""
    if args.density is None:
        needed = budget.needed_levels(curves, args.max_error or 0)
        return budget.levels(curves.device)[needed.clamp(max=LEVELS - 1)], needed == LEVELS
    densities = budget.shared_out(curves, args.density)
    return densities, torch.ones_like(densities, dtype=torch.bool) if args.density == 1 else None


def _part(steps: Steps[Any], args: ApproximateArgs, out: Tensor | None) -> tuple[Tensor, Approximation | None]:
    """The output, which need not be `out`; and if asked, the state without its batch axis."""
    q, last, curves = args.q, args.video_tokens - 1, None if args.curves is None else args.curves[0]
    rows = tokens.evenly_spread(ROWS, args.video_tokens, q.device)
    order = grouping(steps, args, rows) if args.order is None else args.order[0].clamp(0, last)

    # Score every pair of blocks, and find each head's error at every level of density.
    grouped = _grouped(steps, args, order)
    packed = steps.pack(grouped)
    scores = steps.score(grouped, packed)
    ranked = budget.ranked(scores, grouped.text_blocks)
    if curves is None or args.max_error is not None or args.with_state:
        sample = _sample(steps, args, rows, grouped.query_order)
        thresholds = ranked.index_select(1, budget.ranks_of(budget.levels(q.device), ranked))
        curves = budget.curves(steps.measure(grouped, packed, scores, thresholds, sample), sample.exact)
    densities, is_dense = _densities(args, curves)
    thresholds = ranked.gather(1, budget.ranks_of(densities, ranked)[:, None])

    # The dense rows come first, and the others are then written beside them.
    if is_dense is not None or args.prefix or args.suffix:
        out = dense.dense_rows(steps, args, is_dense)
    elif out is None:
        out = q.new_empty(q.shape)
    if is_dense is not None:
        thresholds.masked_fill_(is_dense[:, None], torch.inf)
        grouped = grouped._replace(query_order=grouped.query_order.masked_fill(is_dense[:, None], -1))
    steps.attend(grouped, packed, scores, thresholds, args.video(out))
    if not args.with_state:
        return out, None

    reached = (scores[..., grouped.text_blocks :] > thresholds[..., None]).mean((1, 2), dtype=torch.float32)
    errors = budget.errors_at(curves, densities)
    if is_dense is not None:
        reached, errors = reached.masked_fill_(is_dense, 1), errors.masked_fill_(is_dense, 0)
    return out, Approximation(reached, errors, order, curves)


def approximate(steps: Steps[Any], args: ApproximateArgs) -> Results:
    q, state = args.q, Approximation(*args.empty_state())
    if not q.numel() or not args.video_tokens or (args.density == 1 and not args.with_state):
        out = dense.every_row(steps, args) if q.numel() else q.new_empty(q.shape)
        return out, *Approximation(state.density.fill_(1), *(x.zero_() for x in state[1:]))

    # The output of an only part is allocated late, when the sample's memory is free again.
    parts = list(_parts(args))
    whole = q.new_empty(q.shape) if len(parts) > 1 else None
    for sample, of_q, of_k, part in parts:
        place = None if whole is None else whole[sample : sample + 1, :, of_q]
        out, chosen = _part(steps, part, place)
        if place is not None and out is not place:
            out = place.copy_(out)
        for name, field, found in zip(state._fields, state, chosen or (), strict=False):
            field[sample, of_k if name == "order" else of_q] = found
    return out if whole is None else whole, *state
