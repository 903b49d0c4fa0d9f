"""The loss that teaches the indexer to score keys as attention weighs them."""

from collections.abc import Callable
from functools import partial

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


def _target(
    q: Tensor,
    rows: Tensor,
    indices: Tensor,
    lse: Tensor | None,
    other_lse: Tensor | None,
    scale: float,
    backend: str | None,
) -> Tensor:
    if lse is None:
        lse = sparse_mla(q, KVPool(rows, indices), scale=scale, return_lse=True)[1]
    lse = lse.to(working_dtype(q))
    total = lse if other_lse is None else torch.logaddexp(lse, other_lse)
    # All heads of a query are lifted alike, so that their weights do not vanish beside the other keys'.
    lift = (total - lse).nan_to_num(nan=torch.inf, posinf=torch.inf).amin(1, keepdim=True).nan_to_num(posinf=0)
    args = SummedArgs(q, rows, indices, (total - lift).contiguous(), scale)
    weights = resolve(args, backend)(args)
    return weights / weights.sum(1, keepdim=True).clamp(min=torch.finfo(weights.dtype).tiny)


def _divergences(args: SelectedArgs, target: Callable[[Tensor], Tensor], backend: str | None) -> Tensor:
    logits = resolve(args, backend)(args)
    with torch.no_grad():
        wanted = target(args.indices)
    # A finite value for absent keys keeps a query without any from NaN.
    predicted = logits.masked_fill(args.indices < 0, torch.finfo(logits.dtype).min).log_softmax(1)
    return (wanted.xlogy(wanted) - wanted * predicted.masked_fill(args.indices < 0, 0)).sum(1)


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
        indices = indices.where((indices >= 0) & (indices < keys), -1)
    scale, deterministic = (
        checks.checked_scale(scale, dim),
        deterministic or torch.are_deterministic_algorithms_enabled(),
    )

    def target_of(part: slice) -> Callable[[Tensor], Tensor]:
        own, others = (x if x is None else x[part].detach() for x in (lse, other_lse))
        return partial(
            _target, q[part].detach(), rows.detach(), lse=own, other_lse=others, scale=scale, backend=backend
        )

    if not (index_q.numel() and keys and q.numel()) or (indices is not None and not indices.numel()):
        return sum((x[:0].sum() for x in (index_q, index_keys, weights)), weights.new_zeros(tokens))
    if indices is not None:
        return _divergences(
            SelectedArgs(index_q, index_keys, weights, indices, deterministic), target_of(slice(None)), backend
        )

    starts = weights.new_zeros(tokens, dtype=torch.int32) if starts is None else starts.clamp(0, keys)
    ends = torch.full_like(starts, keys) if ends is None else ends.clamp(0, keys)

    def of_part(part: slice, width: int, some_q: Tensor, wide_keys: Tensor, some_weights: Tensor) -> Tensor:
        chosen = listed(starts[part], ends[part], width)
        args = SelectedArgs(some_q, wide_keys.to(some_q.dtype), some_weights, chosen, deterministic)
        return _divergences(args, target_of(part), backend)

    # Each part is computed again in the backward. The keys' gradient is summed in fp32.
    sizes = (ends - starts).cpu().clamp(min=1)
    step, wide_keys = max(1, DENSE_CELLS // int(sizes.max())), index_keys.to(weights.dtype)
    parts = zip(slices(tokens, step), index_q.split(step), weights.split(step), strict=True)
    return torch.cat(
        [
            checkpoint(
                of_part,
                part,
                int(sizes[part].max()),
                some_q,
                wide_keys,
                some_weights,
                use_reentrant=False,
                preserve_rng_state=False,
            )
            for part, some_q, some_weights in parts
        ]
    )
