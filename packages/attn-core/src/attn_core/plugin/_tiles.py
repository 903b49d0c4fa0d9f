"""The tiles of FlexAttention's block mask."""

from typing import NamedTuple

import torch
from torch import Tensor

TILE = 128


class Tiles(NamedTuple):
    """bool [B or 1, H or 1, query tiles, key tiles]. Both may err on the side of a partial tile."""

    touched: Tensor
    full: Tensor

    def __and__(self, other: "Tiles") -> "Tiles":
        return Tiles(self.touched & other.touched, self.full & other.full)


def tiled(count: int, device: torch.device) -> Tensor:
    """[tiles, TILE] indices, of which the last is repeated to fill its tile."""
    return torch.arange(-(-count // TILE) * TILE, device=device).clamp(max=count - 1).view(-1, TILE)
