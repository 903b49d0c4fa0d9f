"""Means and spreads of the channels of q and k, from a sample of the tokens."""

from typing import NamedTuple

import torch
from torch import Tensor

_SAMPLES = 512


class Moments(NamedTuple):
    """Each is contiguous fp32 [B, Hkv, D]. The queries of a group count together."""

    q_mean: Tensor
    q_variance: Tensor
    k_mean: Tensor
    """Softmax does not change if every key loses it, and the rest takes fewer bits."""
    balance: Tensor
    """q is multiplied and k divided by it before they are quantised, so that both share a large channel's burden."""


def thinned(x: Tensor, axis: int = 1) -> Tensor:
    """The step is odd, and so seldom divides a side of a video."""
    return x[(slice(None),) * axis + (slice(None, None, x.shape[axis] // _SAMPLES | 1),)]


def moments_of(q: Tensor, k: Tensor) -> Moments:
    """Both are samples. Values that are not finite count as 0, so they spoil only the rows that they belong to."""
    q_variance, q_mean = torch.var_mean(
        q.float().nan_to_num(0, 0, 0).unflatten(2, (k.shape[2], -1)), (1, 3), correction=0
    )
    k_variance, k_mean = torch.var_mean(k.float().nan_to_num(0, 0, 0), 1, correction=0)
    sizes = torch.stack([k_variance, q_variance.addcmul(q_mean, q_mean)]).sqrt_()
    # A channel that is flat in the sample need not be so elsewhere.
    sizes.add_(sizes.mean(3, keepdim=True), alpha=0.1)
    balance = (sizes[0] / sizes[1]).sqrt_().nan_to_num_(1, 1, 1).clamp_(1e-6, 1e6)
    return Moments(q_mean.contiguous(), q_variance.contiguous(), k_mean.contiguous(), balance.contiguous())
