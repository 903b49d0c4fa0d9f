"""What the kernels descended from FlashAttention-2 need: padded widths, clamped offsets and our kind of lse."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from attn_backend_select._backends._layout import Results, in_pieces
from attn_core import AttentionArgs
from attn_core.plugin.softmax import join_sink


class Packing(NamedTuple):
    """In the order in which the libraries' functions take them."""

    q_offsets: Tensor
    k_offsets: Tensor
    most_queries: int
    most_keys: int


class Piece(NamedTuple):
    """One call of a library's kernel. It returns out and, if asked, an lse of [.., H, S]."""

    q: Tensor
    k: Tensor
    v: Tensor
    slopes: Tensor | None
    packing: Packing | None
    window: tuple[int, int]
    causal: bool
    with_lse: bool


def _spoilt(q_offsets: Tensor, k_offsets: Tensor, queries: int, keys: int, longest: int) -> Tensor:
    """bool [queries]: the rows that the kernels would get wrong, because the offsets break their promises."""
    bounds = torch.stack([q_offsets.clamp(0, queries), k_offsets.clamp(0, keys)])
    lengths, tokens = bounds.diff(), torch.arange(queries, dtype=torch.int32, device=bounds.device)
    is_bad = (lengths > longest).any(0) | (lengths < 0).any() | bounds[:, 0].any()
    # The tokens after the last sequence are sound. Inductor cannot search a slice, such as one of `bounds`.
    return pad(is_bad, (0, 1))[torch.searchsorted(q_offsets[1:].clamp(0, queries), tokens, right=True)]


def _packing(q_offsets: Tensor, k_offsets: Tensor, queries: int, keys: int, longest: int) -> Packing:
    """The kernels leave unwritten what lies after the last sequence. Here it forms sequences that see nothing."""
    count = (max(queries, keys) + longest - 1) // longest
    steps = torch.arange(1, count + 1, dtype=torch.int32, device=q_offsets.device) * longest
    q_offsets, k_offsets = q_offsets.clamp(0, queries).cummax(0).values, k_offsets.clamp(0, keys).cummax(0).values
    q_tail, k_tail = (q_offsets[-1] + steps).clamp(max=queries), (k_offsets[-1] + steps).clamp(max=keys)
    q_offsets = torch.cat([q_offsets, q_tail, q_tail[-1:].expand(count)])
    k_offsets = torch.cat([k_offsets, k_offsets[-1:].expand(count), k_tail])
    # At 1 they take every sequence to have one query. They also take most_keys for an open side of a window.
    most_queries = max(2, min(longest, queries))
    return Packing(q_offsets, k_offsets, most_queries, max(2, longest))


def _documents(offsets: Tensor, batch: int, tokens: int) -> Packing:
    """Of all sequences end to end. Tokens outside the documents form sequences with only queries or only keys."""
    offsets = pad(offsets.clamp(0, tokens), (2, 1), value=0)
    q_offsets, k_offsets = both = offsets.repeat(2, 1)
    q_offsets[1], k_offsets[-1] = offsets[2], offsets[-2]
    q_offsets[-1:].fill_(tokens)
    starts = torch.arange(batch, dtype=torch.int32, device=offsets.device)[:, None] * tokens
    both = pad((both[:, None] + starts).flatten(1), (0, 1), value=batch * tokens)
    return Packing(both[0].clone(), both[1].clone(), max(2, tokens), max(2, tokens))


def attend(
    kernel: Callable[[Piece], Results], args: AttentionArgs, *, takes_pair: bool = False, multiple: int = 8
) -> Results:
    """Unless the kernel `takes_pair` of unlike widths, both are padded to the larger, and then to the `multiple`."""
    q, k, v, sequences, sink, slopes = args.q, args.k, args.v, args.sequences, args.sink, args.alibi_slopes
    (left, right), shape, packing, spoilt = args.band, q.shape[:3], None, None
    if args.mask is not None:
        offsets, is_causal = args.documents()
        packing = args.planned(("documents", shape[:2]), lambda: _documents(offsets, *shape[:2]))
        (q, k, v), right = (x.flatten(0, 1)[None] for x in (q, k, v)), 0 if is_causal else right
    causal = right == 0
    (_, queries, _, width), keys, value_width = q.shape, k.shape[1], v.shape[3]
    widths = (width, width, value_width) if takes_pair else (max(width, value_width),) * 3
    q, k, v = (
        x if size == x.shape[3] and not size % multiple else pad(x, (0, size + -size % multiple - x.shape[3]))
        for x, size in zip((q, k, v), widths, strict=True)
    )
    left = min(left, 2**30)
    window = (-1, -1) if causal and left < 0 else (left, min(right, 2**30))

    if sequences is not None and sequences.q_offsets is not None and sequences.k_offsets is not None:
        longest = (
            max(queries, keys) if sequences.longest is None else max(1, min(sequences.longest, max(queries, keys)))
        )
        packing = _packing(sequences.q_offsets, sequences.k_offsets, queries, keys, longest)
        spoilt = _spoilt(sequences.q_offsets, sequences.k_offsets, queries, keys, longest)[:, None]
        # A sequence's slopes stay together when the heads are cut. Those that see nothing need some too.
        slopes = None if slopes is None else pad(slopes, (0, 0, 0, len(packing.q_offsets) - 1 - len(slopes))).T[None]

    def piece(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor | None) -> Results:
        own, needs_lse = packing, args.with_lse or sink is not None
        slopes = slopes if slopes is None or packing is None else slopes[0].T
        if own is None and not causal and max(window) >= 0 and queries > keys:
            # With dense tensors they take a right side of Sk keys for an open one, which it is not if Sq is larger.
            steps = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
            own = Packing(steps * queries, steps * keys, queries, queries)
        if own is None:
            return kernel(Piece(q, k, v, slopes, None, window, causal, needs_lse))
        out, lse = kernel(
            Piece(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), slopes, own, window, causal, needs_lse)
        )
        return out.unflatten(0, q.shape[:2]), None if lse is None else lse.unflatten(1, q.shape[:2]).transpose(0, 1)

    out, lse = in_pieces(piece, q, k, v, slopes)
    out = out[..., :value_width]
    if lse is not None:  # a row that sees nothing has +inf or -inf
        lse = lse.detach().mT
        lse = lse.where(lse < torch.inf, -torch.inf).contiguous()
        if sink is not None:
            share, lse = join_sink(lse, sink)
            out.mul_(share)
    if spoilt is not None:  # as a factor, so that the gradients are NaN too
        out = out * torch.where(spoilt[..., None], torch.nan, 1).to(out.dtype)
        lse = None if lse is None else lse.masked_fill(spoilt, torch.nan)
    return out.contiguous().view(*shape, value_width), None if lse is None else lse.view(shape)
