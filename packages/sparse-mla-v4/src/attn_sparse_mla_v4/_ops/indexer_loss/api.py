"""The loss that teaches the indexer to score keys as attention weighs them."""

from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from attn_core import KVPool, sparse_mla
from attn_core.plugin import checks, resolve
from attn_core.plugin.softmax import working_dtype
from attn_sparse_mla_v4._ops import checker
from attn_sparse_mla_v4._ops.indexer_loss.args import SelectedArgs, SummedArgs
from attn_sparse_mla_v4._ops.slicing import slices

DENSE_CELLS = 2**25  # of queries x keys, that the dense form works on at once


def _target(args: SummedArgs, other_lse: Tensor | None, backend: str | None) -> Tensor:
    if other_lse is not None:
        # All heads of a query are lifted alike, so that their weights do not vanish beside the other keys'.
        total = torch.logaddexp(args.lse, other_lse)
        lift = (total - args.lse).nan_to_num(nan=torch.inf, posinf=torch.inf).amin(1, keepdim=True).nan_to_num(posinf=0)
        args = args._replace(lse=total - lift)
    weights = resolve(args, backend)(args._replace(lse=args.lse.contiguous()))
    return weights.div_(weights.sum(1, keepdim=True).clamp_(min=torch.finfo(weights.dtype).tiny))


def _divergences(logits: Tensor, target: Tensor) -> Tensor:
    return (target.xlogy(target).addcmul(target, logits.log_softmax(1), value=-1)).sum(1)


def listed(starts: Tensor, ends: Tensor, width: int) -> Tensor:
    """Each range as indices, padded with -1."""
    indices = starts[:, None] + torch.arange(width, dtype=torch.int32, device=starts.device)
    return indices.where(indices < ends[:, None], -1)


def indexer_loss(
    index_q: Tensor,
    index_keys: Tensor,
    weights: Tensor,
    q: Tensor,
    rows: Tensor,
    *,
    indices: Tensor | None = None,
    row_starts: Tensor | None = None,
    row_ends: Tensor | None = None,
    scale: float | None = None,
    lse: Tensor | None = None,
    other_lse: Tensor | None = None,
    deterministic: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Each query's KL divergence from attention's weights, summed over heads, to the softmax of the indexer's logits.

    A logit is the sum over the indexer's heads of weight x max(0, q . key). Only its operands get gradients.

    Args:
        index_q: [T, index heads, channels].
        index_keys: [N, channels].
        weights: [T, index heads], with any scale of the logits in them.
        q: attention's queries, [T, H, D].
        rows: attention's keys, [N, D].
        indices: int32 [T, M], each query's selection. One that is out of range is ignored. None gives the dense form
            of the warm-up, which takes each query's whole range and waits for the device.
        row_starts: int32 [T], the first key of that range; by default 0.
        row_ends: int32 [T], where it ends; by default N.
        scale: attention's; by default D ** -0.5.
        lse: fp32 [T, H], attention's lse over just these keys. It only saves the time to compute that.
        other_lse: fp32 [T, H], the same over all else in attention's softmax, such as V4's window and sink.
        deterministic: make the gradients repeat bit for bit, as PyTorch's deterministic mode also does.
        backend: the implementation to use; by default the best that accepts the call.

    Returns:
        fp32 [T]. A query without keys gives 0.
    """
    checked = checker.Arguments("index_q", index_q, checks.FLOATS)
    tokens, index_heads, channels = checked.rows("index_q", index_q, index_q.dtype, ("T", "heads", "channels")).shape
    keys = len(checked.rows("index_keys", index_keys, index_q.dtype, ("N", channels)))
    weights = (
        checked.tensor("weights", weights, checks.FLOATS, (tokens, index_heads)).to(working_dtype(index_q)).contiguous()
    )
    _, heads, dim = checked.rows("q", q, checks.FLOATS, (tokens, "H", "D")).shape
    checked.rows("rows", rows, q.dtype, (keys, dim))
    for name, each in (("lse", lse), ("other_lse", other_lse)):
        if each is not None:
            checked.tensor(name, each, torch.float32, (tokens, heads))
    checks.check_flag("deterministic", deterministic)
    starts, ends = checker.checked_bounds(row_starts, row_ends, (tokens,), keys, "index_q", index_q)
    if indices is not None:
        if starts is not None or ends is not None:
            raise ValueError(
                f"{'row_ends' if starts is None else 'row_starts'} is given with indices; it takes None then"
            )
        indices = checked.packed("indices", indices, torch.int32, (tokens, "M"))
        indices = indices.where(indices < keys, -1).clamp_(min=-1).contiguous()
    scale, deterministic = (
        checks.checked_scale(scale, dim),
        deterministic or torch.are_deterministic_algorithms_enabled(),
    )

    def of_part(part: slice, span: slice, ranges: Tensor | None, *operands: Tensor) -> Tensor:
        some_q, some_keys, some_weights = operands
        args = SelectedArgs(some_q, some_keys[span].to(some_q.dtype), some_weights, indices, ranges, deterministic)
        logits = resolve(args, backend)(args)
        with torch.no_grad():
            own, others = (x if x is None else x[part] for x in (lse, other_lse))
            if own is None:
                chosen = (
                    cast("Tensor", indices) if ranges is None else listed(ranges[:, 0], ranges[:, 1], len(args.keys))
                )
                own = sparse_mla(q[part], KVPool(rows[span], chosen), scale=scale, return_lse=True)[1]
            summed = SummedArgs(q[part], rows[span], indices, ranges, own.to(working_dtype(q)), scale)
            target = _target(summed, others, backend)
        return _divergences(logits, target)

    if not (index_q.numel() and keys and q.numel()) or (indices is not None and not indices.numel()):
        return sum((x[:0].sum() for x in (index_q, index_keys, weights)), weights.new_zeros(tokens))
    if indices is not None:
        return of_part(slice(None), slice(None), None, index_q, index_keys, weights)

    starts = weights.new_zeros(tokens, dtype=torch.int32) if starts is None else starts
    ranges = torch.stack([starts, torch.full_like(starts, keys) if ends is None else ends], 1).clamp(0, keys)
    # Every part but the last is computed again in the backward. The keys' gradient is summed in fp32.
    on_host, step, wide_keys = ranges.cpu(), max(1, DENSE_CELLS // keys), index_keys.to(weights.dtype)
    again, losses = partial(checkpoint, of_part, use_reentrant=False, preserve_rng_state=False), []
    for part, some_q, some_weights in zip(slices(tokens, step), index_q.split(step), weights.split(step), strict=True):
        first = min(int(on_host[part].min()), keys - 1)
        span, run = slice(first, max(int(on_host[part].max()), first + 1)), of_part if part.stop == tokens else again
        losses.append(run(part, span, ranges[part] - first, some_q, wide_keys, some_weights))
    return torch.cat(losses)
