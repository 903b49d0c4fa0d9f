"""Cuts a raster-order token grid into 3-D tiles, one block each."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

Triple = tuple[int, int, int]


@dataclass(frozen=True)
class Tiling:
    """A tile at the grid's edge is clipped. Its tokens stay in raster order at the front of its block."""

    counts: Triple
    """Tiles along each axis; blocks are numbered in raster order of these."""
    block_size: int
    block_lengths: Tensor
    """int32 [blocks]: the tokens in each."""
    slots: Tensor
    """int64 [tokens]: where each raster token lies in the padded sequence of blocks."""

    @staticmethod
    def of(grid: Triple, tile: Triple, device: torch.device) -> "Tiling":
        counts = [(side + edge - 1) // edge for side, edge in zip(grid, tile, strict=True)]
        block_size = math.prod(tile)
        block = offset = torch.zeros((), dtype=torch.int64, device=device)
        lengths = block + 1
        for side, edge, count in zip(grid, tile, counts, strict=True):
            position = torch.arange(side, device=device)
            extents = (side - edge * torch.arange(count, device=device)).clamp(max=edge)
            block = block[..., None] * count + position // edge
            offset = offset[..., None] * extents[position // edge] + position % edge
            lengths = lengths[..., None] * extents
        slots = (block * block_size + offset).flatten()
        return Tiling((counts[0], counts[1], counts[2]), block_size, lengths.flatten().int(), slots)

    def tile(self, x: Tensor) -> Tensor:
        """Raster [B, L, H, D] to [B, blocks x block_size, H, D], padded with zeros."""
        padded = x.new_zeros(x.shape[0], self.block_lengths.shape[0] * self.block_size, *x.shape[2:])
        return padded.index_copy_(1, self.slots, x)

    def untile(self, x: Tensor) -> Tensor:
        return x.index_select(1, self.slots)
