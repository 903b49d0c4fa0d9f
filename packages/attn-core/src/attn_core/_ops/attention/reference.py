"""`attention` with every option, in plain PyTorch and at least fp32. Autograd differentiates it."""

import torch

from attn_core._ops import softmax
from attn_core._ops.attention import lean_reference, masks
from attn_core._ops.attention.args import AttentionArgs
from attn_core._ops.attention.sequences import Sequences, laid_out
from attn_core.plugin.softmax import full_precision, working_dtype


def _general(args: AttentionArgs) -> tuple[torch.Tensor, torch.Tensor]:
    q, k, v, sequences, sink, (left, right) = args.q, args.k, args.v, args.sequences, args.sink, args.band
    shape, dtype, heads = q.shape[:3], q.dtype, q.shape[2]
    if (
        not q.numel()
        or not k.numel()
        or (sequences and sequences.page_table is not None and not sequences.page_table.numel())
    ):
        out, lse = softmax.nothing_seen(q, v)
        return out + (q[..., :0].sum() + k[..., :0].sum() + v[..., :0].sum()), lse if sink is None else lse.maximum(
            sink.detach()
        )
    q, k, v, queries, keys, is_used = laid_out(q, k, v, sequences or Sequences())
    q, k, v = (x.transpose(1, 2).unflatten(1, (k.shape[2], -1)).to(working_dtype(x)) for x in (q, k, v))
    head, (of_key, key, key_count) = (
        torch.arange(heads, device=q.device)[:, None, None],
        (x[:, None, None] for x in keys),
    )
    results = []
    for run in softmax.chunks(q.shape[3], len(q) * heads * k.shape[3]):
        sequence, query, count = (x[:, None, run, None] for x in queries)
        ahead = key - (query + key_count - count)
        visible = (sequence == of_key) & is_used[:, None, None] & queries.is_used[:, None, run, None]
        visible = visible & ((ahead <= right) | (right < 0)) & ((ahead >= -left) | (left < 0))
        scores = (q[..., run, :] @ k.mT).flatten(1, 2) * args.scale
        if args.softcap:
            scores = args.softcap * (scores / args.softcap).tanh()
        if args.alibi_slopes is not None:
            scores = scores - args.alibi_slopes[sequence, head] * ahead.abs()
        # An unused token's index may be out of range for the tensors that a mod reads.
        place = sequence, head, query * queries.is_used[:, None, run, None], key * keys.is_used[:, None, None]
        scores = scores if args.score_mod is None else args.score_mod(scores, *place)
        visible = visible if args.mask_mod is None else visible & args.mask_mod(*place)
        visible = visible if args.mask is None else visible & masks.rows_of(args.mask, run, k.shape[3])
        scores = scores.where(visible, -torch.inf)
        extra = scores.new_full((), -torch.inf) if sink is None else sink[:, None, None].to(scores.dtype)
        top = scores.detach().amax(3, keepdim=True).maximum(extra.detach()).clamp(min=torch.finfo(scores.dtype).min)
        weights = (scores - top).exp()
        total = weights.sum(3, keepdim=True) + (extra - top).where(extra < torch.inf, 0).exp()
        # The largest weight is 1, so only a row that sees nothing has a total below 1.
        weights = torch.nn.functional.dropout(weights / total.where(total > 0, 1), args.dropout)
        results.append(((weights.unflatten(1, (k.shape[1], -1)) @ v).flatten(1, 2), (top + total.log()).detach()))
    out, lse = (torch.cat(parts, dim=2).transpose(1, 2).contiguous() for parts in zip(*results, strict=True))
    return out.view(*shape, -1).to(dtype), lse.view(shape).float()


def forward(args: AttentionArgs) -> tuple[torch.Tensor, torch.Tensor]:
    """A call with no more than a band and a bool mask gets a backward that needs no more memory than its forward."""
    later = (args.sequences, args.softcap, args.sink, args.alibi_slopes, args.score_mod, args.mask_mod)
    if (
        (args.mask is None or isinstance(args.mask, torch.Tensor))
        and all(x is None for x in later)
        and not args.dropout
    ):
        return lean_reference.forward(lean_reference.Masked(args.q, args.k, args.v, args.mask, *args.band, args.scale))
    with full_precision(args.q):
        return _general(args)
