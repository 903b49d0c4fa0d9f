"""Cuts a sequence into blocks: each segment of its prefix into runs, then its raster-order grid into 3-D tiles."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from attn_core.plugin import custom_op

Triple = tuple[int, int, int]


def count_blocks(prefix: Sequence[int], grid: Sequence[int], tile: Sequence[int]) -> tuple[int, int]:
    """How many blocks the prefix has, and how many the video."""
    (frames, height, width), (t, y, x) = grid, tile
    video_blocks = (frames + t - 1) // t * ((height + y - 1) // y) * ((width + x - 1) // x)
    return sum([(tokens + t * y * x - 1) // (t * y * x) for tokens in prefix]), video_blocks


def _fake(like: Tensor, prefix: Sequence[int], grid: Sequence[int], tile: Sequence[int]) -> tuple[Tensor, Tensor]:
    blocks, tokens = sum(count_blocks(prefix, grid, tile)), sum(prefix) + math.prod(grid)
    return like.new_empty(blocks, dtype=torch.int32), like.new_empty(tokens, dtype=torch.int64)


# Inductor fails on some of this integer arithmetic, so it is hidden in an op.
@custom_op("attn_vsa::describe_tiling", fake=_fake)
def _describe(like: Tensor, prefix: Sequence[int], grid: Sequence[int], tile: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The block lengths and the slots, on the device of `like`."""
    block_size, device = math.prod(tile), like.device
    all_slots, all_lengths, first_slot = [], [], 0
    for tokens in prefix:
        all_slots.append(first_slot + torch.arange(tokens, device=device))
        all_lengths.append((tokens - torch.arange(0, tokens, block_size, device=device)).clamp(max=block_size))
        first_slot += len(all_lengths[-1]) * block_size

    block = offset = torch.zeros((), dtype=torch.int64, device=device)
    lengths = block + 1
    for side, edge in zip(grid, tile, strict=True):
        position = torch.arange(side, device=device)
        extents = (side - position[::edge]).clamp(max=edge)
        block = block[..., None] * len(extents) + position // edge
        offset = offset[..., None] * extents[position // edge] + position % edge
        lengths = lengths[..., None] * extents
    slots = (first_slot + block * block_size + offset).flatten()
    return torch.cat([*all_lengths, lengths.flatten()]).int(), torch.cat([*all_slots, slots])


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
    def of(grid: Sequence[int], tile: Sequence[int], device: torch.device, prefix: Sequence[int] = ()) -> "Tiling":
        lengths, slots = _describe(torch.empty(0, device=device), prefix, grid, tile)
        frames, height, width = ((side + edge - 1) // edge for side, edge in zip(grid, tile, strict=True))
        return Tiling((frames, height, width), math.prod(tile), lengths, slots)

    def tile(self, x: Tensor) -> Tensor:
        """[B, L, H, D] to [B, blocks x block_size, H, D], padded with zeros."""
        padded = x.new_zeros(x.shape[0], self.block_lengths.shape[0] * self.block_size, *x.shape[2:])
        return padded.index_copy_(1, self.slots, x)

    def untile(self, x: Tensor) -> Tensor:
        return x.index_select(1, self.slots)


class Blocks(NamedTuple):
    """How a call's tokens form blocks: as a video in raster order, or as runs that the caller has padded with zeros."""

    size: int
    q_lengths: Tensor | None = None
    """For padded runs, this and the next are contiguous int32: the tokens in each."""
    k_lengths: Tensor | None = None
    prefix_blocks: int = 0
    """So many leading blocks see, and are seen by, every other."""
    prefix: Sequence[int] = ()
    """For a video, this and the next two are those of `video_sparse_attention`."""
    grid: Sequence[int] = ()
    tile: Sequence[int] = ()

    def counts(self) -> tuple[int, int]:
        """Of query blocks and of key blocks."""
        if self.q_lengths is None or self.k_lengths is None:
            return (self.prefix_blocks + count_blocks((), self.grid, self.tile)[1],) * 2
        return self.q_lengths.shape[0], self.k_lengths.shape[0]

    def padded(self, device: torch.device) -> tuple["Blocks", Tiling | None]:
        """The same blocks as padded runs. If they were a video's, the tiling copies tensors into that form and back."""
        if self.q_lengths is not None:
            return self, None
        tiling = Tiling.of(self.grid, self.tile, device, self.prefix)
        return Blocks(self.size, tiling.block_lengths, tiling.block_lengths, self.prefix_blocks), tiling

    def key_order(self, device: torch.device) -> Tensor:
        """For a video: int32, the token in each place of the padded runs, or -1."""
        slots = Tiling.of(self.grid, self.tile, device, self.prefix).slots
        order = slots.new_full((self.counts()[1] * self.size,), -1, dtype=torch.int32)
        return order.scatter_(0, slots, torch.arange(len(slots), dtype=torch.int32, device=device))
