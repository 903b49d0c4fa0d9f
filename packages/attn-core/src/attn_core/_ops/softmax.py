"""Masked softmax attention on batches of matrices: the arithmetic of both references."""

from collections.abc import Iterator

import torch
from torch import Tensor

CHUNK_ELEMENTS = 2**22


def chunks(rows: int, elements_per_row: int) -> Iterator[slice]:
    """Runs of rows whose temporaries stay near CHUNK_ELEMENTS, however long the sequences are."""
    step = max(1, CHUNK_ELEMENTS // max(1, elements_per_row))
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def _probabilities(q: Tensor, k: Tensor, visible: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    scores = (q @ k.mT).mul_(scale)
    if visible is not None:
        scores.masked_fill_(~visible, -torch.inf)
    top = scores.amax(-1, keepdim=True).clamp_(min=torch.finfo(scores.dtype).min)
    weights = scores.sub_(top).exp_()
    total = weights.sum(-1, keepdim=True)
    # The largest weight is 1, so only a row that sees nothing has a total below 1.
    return weights.div_(total.clamp(min=1)), (top + total.log()).squeeze(-1)


def attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    """out and lse. There must be at least one key; a row that sees none gives 0 and -inf."""
    probabilities, lse = _probabilities(q, k, visible, scale)
    return probabilities @ v, lse


def attend_backward(
    grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    probabilities, _ = _probabilities(q, k, visible, scale)
    grad_scores = grad_out @ v.mT
    grad_scores.sub_((probabilities * grad_scores).sum(-1, keepdim=True)).mul_(probabilities).mul_(scale)
    return grad_scores @ k, grad_scores.mT @ q, probabilities.mT @ grad_out


def nothing_seen(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The results before any key is visited."""
    return q.new_zeros(*q.shape[:3], v.shape[3]), q.new_full(q.shape[:3], -torch.inf, dtype=torch.float32)
