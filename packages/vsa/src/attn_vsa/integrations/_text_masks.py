"""Reads a model's attention mask as the lengths of its text, where it is no more than that."""

from typing import NamedTuple

import torch
from torch import Tensor

_ROWS_AT_ONCE = 4096
_HIDING = -1e4  # An additive mask hides a key from here down. Models use this, the lowest number, or -inf.


class Lengths(NamedTuple):
    prefix_lengths: Tensor | None = None
    suffix_lengths: Tensor | None = None


def _shows(mask: Tensor, is_key: Tensor) -> Tensor:
    """Whether each row is `is_key`."""
    if mask.dtype == torch.bool:
        return (mask == is_key).all(3)
    return torch.where(is_key, mask == 0, mask <= mask.new_tensor(_HIDING)).all(3)


def lengths_of(mask: Tensor, batch: int, tokens: int, prefix: int, suffix: int) -> Lengths | None:
    """None unless it hides only the ends of the prefix and of the suffix. It waits for the device.

    The mask broadcasts to [B, H, L, L]. Rows of hidden tokens may hold anything, since no other token reads them.
    """
    mask = mask[(None,) * (4 - mask.ndim)].expand(batch, -1, -1, tokens)
    row = mask[:, 0, min(prefix, mask.shape[2] - 1)]
    is_shown, token = row if row.dtype == torch.bool else row == 0, torch.arange(tokens, device=mask.device)
    before, after = is_shown[:, :prefix].sum(1), is_shown[:, tokens - suffix :].sum(1)
    is_key = (token < before[:, None]) | (token >= prefix) & (token < tokens - suffix + after[:, None])
    matches = torch.cat([_shows(rows, is_key[:, None, None]) for rows in mask.split(_ROWS_AT_ONCE, 2)], 2)
    if not (matches | ~is_key[:, None]).all():
        return None
    return Lengths(before if prefix else None, after if suffix else None)
