"""`approximate_attention` on any backend's steps: group, measure, share out the density, and attend."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_vsa._ops.approximate import budget, dense, tokens
from attn_vsa._ops.approximate.args import BLOCK, LEVELS, ApproximateArgs, Results
from attn_vsa._ops.approximate.steps import ROWS, Grouped, Moments, Sample, Steps

# A part of the heads has about so many query blocks. They fill a GPU, and the copies of one part stay small.
_BLOCKS_OF_A_PART = 8192


class _Part(NamedTuple):
    """Some heads of one sample."""

    args: ApproximateArgs
    moments: Moments
    heads: slice
    text: Tensor | None
    lengths: Tensor
    pairs: Tensor
    """Those whose scores are ranked."""

    def grouped(self, query_order: Tensor, key_order: Tensor) -> Grouped:
        args, text_blocks = self.args, 0 if self.text is None else len(self.text) // BLOCK
        keys = tokens.key_slots(self.text, args.prefix, key_order), self.lengths, text_blocks
        return Grouped(args.video(args.q), args.k, args.v, query_order, *keys, self.moments, args.scale)


class _Grouping(NamedTuple):
    query_order: Tensor
    key_order: Tensor
    curves: Tensor
    scores: Tensor | None = None
    ranked: Tensor | None = None


def _parts(steps: Steps[Any], args: ApproximateArgs) -> Iterator[_Part]:
    heads, kv_heads, blocks = args.q.shape[2], args.k.shape[2], -(-args.video_tokens // BLOCK)
    count = min(kv_heads, max(1, heads * blocks // _BLOCKS_OF_A_PART))
    moments, text = steps.moments(args.video(args.q), args.video(args.k)), tokens.text_slots(args)
    lengths = tokens.block_lengths(text, args.video_tokens, args.q.device)
    common = text, lengths, budget.ranked_pairs(blocks, len(lengths) - blocks, args.q.device)
    if count == 1:
        yield _Part(args, moments, slice(0, heads), *common)
        return
    for number in range(count):
        of_k = slice(number * kv_heads // count, (number + 1) * kv_heads // count)
        of_q = slice(of_k.start * heads // kv_heads, of_k.stop * heads // kv_heads)
        own: Any = {"q": args.q[:, :, of_q], "k": args.k[:, :, of_k], "v": args.v[:, :, of_k]}
        for name, part in (("query_order", of_q), ("key_order", of_k), ("curves", of_q)):
            own[name] = None if (x := getattr(args, name)) is None else x[:, part]
        yield _Part(args._replace(**own), Moments(*(x[:, of_k] for x in moments)), of_q, *common)


def _measured(steps: Steps[Any], part: _Part, candidates: list[tuple[Tensor, Tensor]]) -> list[_Grouping]:
    """Each pair of orders with its heads' errors at every level."""
    args, device = part.args, part.args.q.device
    rows = tokens.evenly_spread(ROWS, args.video_tokens, device)
    exact, heads = dense.exact_rows(steps, args, rows), args.q.shape[2]
    sizes = torch.linalg.vector_norm(exact, dim=(0, 2)).clamp_(min=1e-15)[:, None]
    ranks = budget.ranks_of(budget.levels(device), len(part.pairs))
    block_of_slot = (torch.arange(args.video_tokens, dtype=torch.int32, device=device) // BLOCK).expand(heads, -1)

    def measure(query_order: Tensor, key_order: Tensor) -> _Grouping:
        grouped = part.grouped(query_order, key_order)
        packed = steps.pack(grouped, False)
        scores = steps.score(grouped, packed)
        ranked, blocks = budget.ranked(scores, part.pairs), block_of_slot.scatter(1, query_order, block_of_slot)
        errors = steps.measure(grouped, packed, scores, ranked.index_select(1, ranks), Sample(rows, blocks, exact))
        return _Grouping(query_order, key_order, budget.curves(errors, sizes), scores, ranked)

    return [measure(*orders) for orders in candidates]


def _grouping(steps: Steps[Any], part: _Part) -> _Grouping:
    """The carried one; or for each KV head, the better of neighbours in space and of similar tokens."""
    args, heads, kv_heads = part.args, part.args.q.shape[2], part.args.k.shape[2]
    if args.query_order is not None and args.key_order is not None and args.curves is not None:
        carried = args.query_order[0].clamp(0, args.video_tokens - 1), args.key_order[0].clamp(0, args.video_tokens - 1)
        is_measured = args.max_error is not None or args.with_state
        return _measured(steps, part, [carried])[0] if is_measured else _Grouping(*carried, args.curves[0])

    by_value = steps.sort([args.video(args.q), args.video(args.k)])
    in_space = tokens.spatial_order(args.grid, args.video_tokens, args.q.device).repeat(heads, 1)
    both = _measured(steps, part, [(by_value[:heads], by_value[heads:]), (in_space, in_space[:kv_heads])])
    curves = torch.stack([each.curves for each in both]).unflatten(1, (kv_heads, -1))
    if args.density is None:
        costs = budget.needed_levels(curves, args.max_error or 0).sum(2)
    else:
        costs = curves[..., budget.level_of(args.density)].square().sum(2)
    is_first = (costs[0] < costs[1])[:, None]
    pairs: Any = zip(*both, strict=True)
    return _Grouping(*(a.view(kv_heads, -1).where(is_first, b.view(kv_heads, -1)).view_as(a) for a, b in pairs))


def _joined(pieces: list[Tensor] | tuple[Tensor, ...]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def _densities(args: ApproximateArgs, curves: Tensor) -> tuple[Tensor, Tensor]:
    """Of one sample's heads, and which of them run dense."""
    if args.density is None:
        needed = budget.needed_levels(curves, args.max_error or 0)
        return budget.levels(curves.device)[needed.clamp(max=LEVELS - 1)], needed == LEVELS
    is_dense = curves.new_full(curves.shape[:1], args.density == 1, dtype=torch.bool)
    return budget.shared_out(curves, args.density), is_dense


def _attend(
    steps: Steps[Any], part: _Part, grouping: _Grouping, densities: Tensor, is_dense: Tensor, out: Tensor
) -> Tensor:
    """Writes the video's rows of the heads that are not dense. Returns, if asked, the densities that resulted."""
    grouped = part.grouped(grouping.query_order.masked_fill(is_dense[:, None], -1), grouping.key_order)
    packed = steps.pack(grouped, True)
    scores = steps.score(grouped, packed) if grouping.scores is None else grouping.scores
    ranked = budget.ranked(scores, part.pairs) if grouping.ranked is None else grouping.ranked
    thresholds = ranked.gather(1, budget.ranks_of(densities, len(part.pairs))[:, None])
    steps.attend(grouped, packed, scores, thresholds.masked_fill_(is_dense[:, None], torch.inf), part.args.video(out))
    if not part.args.with_state:
        return densities
    is_kept = scores[..., grouped.text_blocks :] > thresholds[..., None]
    return is_kept.mean((1, 2), dtype=torch.float32).masked_fill_(is_dense, 1)


def approximate(steps: Steps[Any], args: ApproximateArgs) -> Results:
    q, state = args.q, args.empty_state()
    if not q.numel() or not args.video_tokens or (args.density == 1 and not args.with_state):
        all_heads = q.new_ones(len(q), q.shape[2], dtype=torch.bool)
        out = dense.dense_rows(steps, args, all_heads) if q.numel() else q.new_empty(q.shape)
        return out, state[0].fill_(1), state[1].zero_(), state[2].zero_(), state[3].zero_(), state[4].zero_()

    parts = [list(_parts(steps, args.sample(number))) for number in range(len(q))]
    groupings = [[_grouping(steps, part) for part in own] for own in parts]
    curves = [_joined([each.curves for each in own]) for own in groupings]
    densities, is_dense = zip(*(_densities(args, each) for each in curves), strict=True)
    has_dense_rows = args.density in (None, 1) or args.prefix or args.suffix
    out = dense.dense_rows(steps, args, torch.stack(is_dense)) if has_dense_rows else q.new_empty(q.shape)

    for number, own in enumerate(parts):
        reached = [
            _attend(
                steps,
                part,
                grouping,
                densities[number][part.heads],
                is_dense[number][part.heads],
                out[number : number + 1, :, part.heads],
            )
            for part, grouping in zip(own, groupings[number], strict=True)
        ]
        if args.with_state:
            errors = budget.errors_at(curves[number], densities[number]).masked_fill_(is_dense[number], 0)
            for field, pieces in zip(state, (reached, [errors], *zip(*groupings[number], strict=True)), strict=False):
                torch.cat(pieces, out=field[number])
    return out, state[0], state[1], state[2], state[3], state[4]
