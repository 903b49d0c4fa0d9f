"""Joins attention results over disjoint sets of keys, by their lse."""

import torch
from torch import Tensor


def merge_weights(lses: Tensor, sink: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """From the parts' lse, [parts, ..., H]: the factor of each part's output, and the lse of the whole.

    The parts must have been computed without the sink, which enters the factors once.
    """
    lse = lses.logsumexp(0)
    denominator = lse if sink is None else torch.logaddexp(lse, sink)
    return (lses - denominator).exp().where(lses != -torch.inf, 0), lse


def join_sink(lse: Tensor, sink: Tensor) -> tuple[Tensor, Tensor]:
    """For a result computed without the sink: its output's factor, and the lse that includes the sink."""
    return (lse.where(lse > -torch.inf, 0) - sink).sigmoid()[..., None], torch.logaddexp(lse, sink)
