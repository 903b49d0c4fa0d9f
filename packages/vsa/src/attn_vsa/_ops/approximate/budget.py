"""From scores to thresholds, and from each head's curve of errors to its density. Nothing waits for the device."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from attn_vsa._ops.approximate.args import LEVELS
from attn_vsa._ops.approximate.steps import CHANNEL_GROUPS, ROWS
from attn_vsa._ops.approximate.tokens import evenly_spread

_RANKED = 4096  # scores of a head, from which its thresholds are read
_LOWEST_ROOT = 0.15  # of a density. Below it, little time is left to gain.
_LEVELS_IN_A_ROOT = (LEVELS - 1) / (1 - _LOWEST_ROOT)
_AIM = 0.92  # of the budget. The rest is for what the sample misses.


def levels(device: torch.device) -> Tensor:
    """The densities of a curve, whose square roots are evenly spaced."""
    return torch.linspace(_LOWEST_ROOT, 1, LEVELS, dtype=torch.float32, device=device).square_()


def ranked(scores: Tensor, text_blocks: int) -> Tensor:
    """Falling thresholds for each head, from a sample of the video's pairs. The last keeps every pair."""
    blocks = scores.shape[1]
    pairs = evenly_spread(min(blocks * blocks, _RANKED), blocks * blocks, scores.device)
    if text_blocks:
        pairs += (pairs // blocks + 1) * text_blocks
    thresholds = scores.flatten(1).index_select(1, pairs).sort(descending=True).values
    thresholds[:, -1].fill_(-torch.inf)
    return thresholds


def ranks_of(densities: Tensor, thresholds: Tensor) -> Tensor:
    return (densities * (thresholds.shape[1] - 1)).round_().long()


def curves(squared_errors: Tensor, exact: Tensor) -> Tensor:
    """Relative errors, from those of `Steps.measure` and the sample's exact rows.

    Where a few rows hold most of the error, a sample mostly shows too little, so its standard error is added.
    """
    spread, mean = torch.std_mean(squared_errors, 1)
    sizes = torch.linalg.vector_norm(exact, dim=(0, 2)).clamp_(min=1e-15)[:, None]
    return mean.add_(spread, alpha=ROWS**-0.5).mul_(ROWS * CHANNEL_GROUPS).sqrt_().div_(sizes)


def needed_levels(curves: Tensor, max_error: float) -> Tensor:
    """The first level from which each curve stays within the budget. LEVELS means that the head must run dense."""
    return LEVELS - (curves <= _AIM * max_error).flip(-1).cumprod(-1).sum(-1)


def errors_at(curves: Tensor, densities: Tensor) -> Tensor:
    """Interpolates each curve at its density."""
    place = ((densities.sqrt() - _LOWEST_ROOT) * _LEVELS_IN_A_ROOT).clamp(0, LEVELS - 1)[..., None]
    below, above = (curves.gather(-1, level.long()) for level in (place.floor(), place.ceil()))
    return torch.lerp(below, above, place.frac())[..., 0]


def shared_out(curves: Tensor, density: float) -> Tensor:
    """The heads' densities, of this mean, with the least sum of squared errors."""
    # At any price for density, each head has a best level. Two neighbouring prices enclose the mean.
    choices, prices = levels(curves.device), torch.logspace(-6, 2, 65, dtype=torch.float32, device=curves.device)
    costs = torch.addcmul(curves.square().nan_to_num_(0), prices[:, None, None], choices)
    falling = pad(pad(choices[costs.argmin(2)], (0, 0, 1, 0), value=1), (0, 0, 0, 1))
    means = falling.mean(1)
    enclosing = (means >= density).sum() + torch.arange(-1, 1, device=curves.device)
    (denser, sparser), (above, below) = falling[enclosing], means[enclosing]
    return torch.lerp(sparser, denser, (density - below) / (above - below))
