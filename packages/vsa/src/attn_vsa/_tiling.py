"""Cuts a sequence into blocks: each segment of its prefix into runs, then its raster-order grid into 3-D tiles."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Triple = tuple[int, int, int]


def count_blocks(prefix: Sequence[int], grid: Sequence[int], tile: Sequence[int]) -> tuple[int, int]:
    """How many blocks the prefix has, and how many the video."""
    size, video_blocks = math.prod(tile), 1
    for side, edge in zip(grid, tile, strict=True):
        video_blocks *= (side + edge - 1) // edge
    return sum((tokens + size - 1) // size for tokens in prefix), video_blocks


@dataclass(frozen=True)
class Tiling:
    """A tile at the grid's edge is clipped. Its tokens stay in raster order at the front of its block."""

    counts: Triple
    """Tiles along each axis; the video's blocks are numbered in raster order of these."""
    block_size: int
    block_lengths: Tensor
    """int32 [blocks]: the tokens in each."""
    slots: Tensor
    """int64 [tokens]: where each token lies in the padded sequence of blocks."""

    @staticmethod
    def of(grid: Triple, tile: Triple, device: torch.device, prefix: Sequence[int] = ()) -> "Tiling":
        block_size = math.prod(tile)
        all_slots, all_lengths, first_slot = [], [], 0
        for tokens in prefix:
            all_slots.append(first_slot + torch.arange(tokens, device=device))
            whole, rest = tokens // block_size, tokens % block_size
            all_lengths += [
                torch.full((n,), size, device=device) for n, size in ((whole, block_size), (1, rest)) if size
            ]
            first_slot += (whole + (rest > 0)) * block_size

        counts = [(side + edge - 1) // edge for side, edge in zip(grid, tile, strict=True)]
        block = offset = torch.zeros((), dtype=torch.int64, device=device)
        lengths = block + 1
        for side, edge, count in zip(grid, tile, counts, strict=True):
            position = torch.arange(side, device=device)
            extents = (side - edge * torch.arange(count, device=device)).clamp(max=edge)
            block = block[..., None] * count + position // edge
            offset = offset[..., None] * extents[position // edge] + position % edge
            lengths = lengths[..., None] * extents
        slots = torch.cat([*all_slots, (first_slot + block * block_size + offset).flatten()])
        block_lengths = torch.cat([*all_lengths, lengths.flatten()]).int()
        return Tiling((counts[0], counts[1], counts[2]), block_size, block_lengths, slots)

    def tile(self, x: Tensor) -> Tensor:
        """[B, L, H, D] to [B, blocks x block_size, H, D], padded with zeros."""
        padded = x.new_zeros(x.shape[0], self.block_lengths.shape[0] * self.block_size, *x.shape[2:])
        return padded.index_copy_(1, self.slots, x)

    def untile(self, x: Tensor) -> Tensor:
        return x.index_select(1, self.slots)
