"""The flex attention of the distribution nvidia-cudnn-frontend. Making its plan waits for the device."""

from typing import Any, NamedTuple, cast

import torch
from cudnn.flex_attention import create_mask_plan, flex_attn_func
from torch import Tensor
from torch.nn.functional import pad

from attn_backend_select._backends._layout import Results, in_pieces
from attn_core import AttentionArgs, masks


class _Planned(NamedTuple):
    copies: list[Tensor]
    """Of the mask's tensors, as they were planned."""
    bounds: Tensor
    plans: dict[tuple[object, ...], Any]
    """One for each piece of the call."""


def _bounds(args: AttentionArgs) -> Tensor:
    """The library's form of the mask and the window together: int32 [B or 1, H or 1, an odd number, Sq]."""
    (lows, highs), (left, right), keys = args.intervals(), args.band, args.k.shape[1]
    position = torch.arange(keys - args.q.shape[1], keys, device=lows.device)[:, None]
    first = (position - (keys if left < 0 else min(left, keys))).clamp(min=0)
    end = (position + 1 + (2**30 if right < 0 else min(right, 2**30))).clamp(0, keys)
    lows, highs = (x.clamp(first.minimum(end), end) for x in (lows, highs))
    # The empty intervals move to the end of their row, where as many as possible are cut off.
    is_empty = lows == highs
    count = int((~is_empty).sum(3).max())
    lows, highs = (x.masked_fill(is_empty, keys).sort().values[..., :count] for x in (lows, highs))
    return pad(torch.stack([lows, highs], 4).flatten(3), (1, 0)).mT.int()


def _planned(args: AttentionArgs, is_recorded: bool) -> _Planned:
    mask, is_capturing = cast(masks.Prepared, args.mask), torch.cuda.is_current_stream_capturing()

    def make() -> _Planned:
        if is_capturing:
            raise ValueError("mask has no plan for this call; make the call once before a CUDA graph captures it")
        return _Planned([x.clone() for x in mask.tensors()], _bounds(args), {})

    key = ("cudnn-flex", args.q.shape, args.k.shape, args.v.shape, args.q.dtype, args.band, is_recorded)
    planned = mask.plan(key, make, is_guarded=True)
    if mask.sees_writes():
        return planned
    is_current = torch.stack([(x == copy).all() for x, copy in zip(mask.tensors(), planned.copies, strict=True)]).all()
    if is_capturing:
        torch._assert_async(is_current, "a prepared mask has changed since the graph was captured; give the plain mask")
    elif not is_current:
        mask.forget()
        return mask.plan(key, make, is_guarded=True)
    return planned


def forward(args: AttentionArgs) -> Results:
    is_recorded = torch.is_grad_enabled() and any(x.requires_grad for x in (args.q, args.k, args.v))

    def piece(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor) -> Results:
        if (key := (bounds.storage_offset(), q.shape, k.shape)) not in planned.plans:
            table = bounds.expand(len(q), -1, -1, -1).permute(1, 2, 0, 3).flatten(2).contiguous()
            planned.plans[key] = create_mask_plan(table, q, k, v, build_backward=is_recorded)
        out, lse = flex_attn_func(
            q,
            k,
            v,
            mask_plan=planned.plans[key],
            softmax_scale=args.scale,
            deterministic=torch.are_deterministic_algorithms_enabled(),
            return_lse=True,
        )
        return out, lse.detach() if args.with_lse else None

    with torch.cuda.device_of(args.q):
        planned = _planned(args, is_recorded)
        out, lse = in_pieces(piece, args.q, args.k, args.v, planned.bounds)
    return out.contiguous(), None if lse is None else lse.mT.contiguous()
