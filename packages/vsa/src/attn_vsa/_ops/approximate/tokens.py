"""Orders of tokens that do not depend on their values."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from attn_vsa._ops.approximate.args import BLOCK, ApproximateArgs


def _cuts(x: Tensor, axis: int, edge: int) -> list[Tensor]:
    """The whole tiles along an axis, and the clipped one. Each has an axis more, within the tile."""
    whole, rest = divmod(x.shape[axis], edge)
    parts = zip(x.split([whole * edge, rest], axis), (edge, rest), strict=True)
    return [part.unflatten(axis, (-1, size)) for part, size in parts if part.shape[axis]]


def spatial_order(grid: Sequence[int] | None, tokens: int, device: torch.device) -> Tensor:
    """int32 [tokens]. It runs along the width through columns of frames x height, so any 64 in a row form a box."""
    raster = torch.arange(tokens, dtype=torch.int32, device=device)
    if grid is None:
        return raster
    frames, height = (4, 4) if grid[0] >= 3 else (grid[0], 8)
    parts = [part for slab in _cuts(raster.view(*grid), 0, frames) for part in _cuts(slab, 2, height)]
    return torch.cat([part.permute(0, 2, 4, 1, 3).flatten() for part in parts])


def text_lengths(args: ApproximateArgs) -> list[Tensor | int]:
    """Of one sample's prefix and suffix."""
    pairs = ((args.prefix_lengths, args.prefix), (args.suffix_lengths, args.suffix))
    return [room if lengths is None else lengths.clamp(0, room) for lengths, room in pairs]


def text_slots(args: ApproximateArgs) -> Tensor | None:
    """The start of one sample's `Grouped.key_order`: the seen tokens of the prefix and suffix, in whole blocks."""
    if not (blocks := -(-(args.prefix + args.suffix) // BLOCK)):
        return None
    (prefix, suffix), slot = text_lengths(args), torch.arange(blocks * BLOCK, device=args.q.device)
    return (
        slot.where(slot < prefix, slot - prefix + args.prefix + args.video_tokens)
        .where(slot < prefix + suffix, -1)
        .int()
    )


def key_slots(text: Tensor | None, prefix: int, order: Tensor) -> Tensor:
    """`Grouped.key_order`, from the order within the video."""
    video = pad(order + prefix if prefix else order, (0, -order.shape[1] % BLOCK), value=-1)
    return video if text is None else torch.cat([text.expand(len(order), -1), video], 1)


def block_lengths(text: Tensor | None, tokens: int, device: torch.device) -> Tensor:
    of_video = torch.arange(tokens, 0, -BLOCK, dtype=torch.int32, device=device).clamp_(max=BLOCK)
    return of_video if text is None else torch.cat([(text >= 0).view(-1, BLOCK).sum(1, dtype=torch.int32), of_video])


def evenly_spread(count: int, total: int, device: torch.device) -> Tensor:
    """int64 [count], below `total`, in steps of its golden section. So any run of them is evenly spread too."""
    step = round(total * 0.6180339887) or 1
    while math.gcd(step, total) > 1:
        step += 1
    return torch.arange(0, count * step, step, device=device).remainder_(total)
