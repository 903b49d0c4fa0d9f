"""`attention` with every option, in plain PyTorch and at least fp32. Autograd differentiates it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attn_core._masks.kinds import Mask, rows_of
from attn_core._ops import attention_reference, softmax
from attn_core._ops.sequences import Sequences, Tokens, tokens_of

Mod = Callable[..., Tensor]


def laid_out(
    q: Tensor, k: Tensor, v: Tensor, sequences: Sequences
) -> tuple[Tensor, Tensor, Tensor, Tokens, Tokens, Tensor]:
    """With one batch for all three, and zeros for the keys that are not used. The last result tells which are."""
    is_there = torch.ones(k.shape[:2], dtype=torch.bool, device=k.device)
    if (table := sequences.page_table) is not None:
        is_page = (table >= 0) & (table < len(k))
        k, v, is_there = (x[table * is_page].flatten(1, 2) for x in (k, v, is_there))
        is_there = is_there & is_page.repeat_interleave(k.shape[1] // table.shape[1], dim=1)
    queries = tokens_of(q, sequences.q_offsets, sequences.q_lengths, None)
    keys = tokens_of(k, sequences.k_offsets, sequences.k_lengths, sequences.k_starts)
    is_used = is_there & keys.is_used
    q, k, v = (x.where(used[..., None, None], 0) for x, used in ((q, queries.is_used), (k, is_used), (v, is_used)))
    if len(q) != len(k):
        q, k, v, is_used = (x.flatten(0, 1)[None] for x in (q, k, v, is_used))
        queries, keys = (Tokens(*(x.reshape(1, -1) for x in tokens)) for tokens in (queries, keys))
    return q, k, v, queries, keys, is_used


def _general(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask | None, right: int, left: int, scale: float, *,
    sequences: Sequences | None = None, softcap: float | None = None, sink: Tensor | None = None,
    alibi_slopes: Tensor | None = None, dropout: float = 0.0, score_mod: Mod | None = None, mask_mod: Mod | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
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
    q, k, v = (x.transpose(1, 2).unflatten(1, (k.shape[2], -1)).to(softmax.working_dtype(x)) for x in (q, k, v))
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
        scores = (q[..., run, :] @ k.mT).flatten(1, 2) * scale
        if softcap:
            scores = softcap * (scores / softcap).tanh()
        if alibi_slopes is not None:
            scores = scores - alibi_slopes[sequence, head] * ahead.abs()
        # An unused token's index may be out of range for the tensors that a mod reads.
        place = sequence, head, query * queries.is_used[:, None, run, None], key * keys.is_used[:, None, None]
        scores = scores if score_mod is None else score_mod(scores, *place)
        visible = visible if mask_mod is None else visible & mask_mod(*place)
        visible = visible if mask is None else visible & rows_of(mask, run, k.shape[3])
        scores = scores.where(visible, -torch.inf)
        extra = scores.new_full((), -torch.inf) if sink is None else sink[:, None, None].to(scores.dtype)
        top = scores.detach().amax(3, keepdim=True).maximum(extra.detach()).clamp(min=torch.finfo(scores.dtype).min)
        weights = (scores - top).exp()
        total = weights.sum(3, keepdim=True) + (extra - top).where(extra < torch.inf, 0).exp()
        # The largest weight is 1, so only a row that sees nothing has a total below 1.
        weights = torch.nn.functional.dropout(weights / total.where(total > 0, 1), dropout)
        results.append(((weights.unflatten(1, (k.shape[1], -1)) @ v).flatten(1, 2), (top + total.log()).detach()))
    out, lse = (torch.cat(parts, dim=2).transpose(1, 2).contiguous() for parts in zip(*results, strict=True))
    return out.view(*shape, -1).to(dtype), lse.view(shape).float()


def forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, left: int, right: int, scale: float,
    with_lse: bool, structure: Mask | None = None, **options: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The op's reference. Without the later options it is one whose backward needs no more memory than its forward."""
    if structure is None and not options:
        return attention_reference.forward(q, k, v, mask, causal, left, right, scale, with_lse)
    with softmax.full_precision(q):
        return _general(
            q, k, v, mask if structure is None else structure, 0 if causal else right, left, scale, **options
        )
