"""A model's sizes, and its rotations."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

SLIDING, CSA, HCA = 0, 4, 128


@dataclass(frozen=True)
class Rope:
    """With a `factor`, YaRN slows the frequencies that turn least within `original_length`. Magnitudes stay."""

    theta: float
    factor: float = 1.0
    original_length: int = 65536
    beta_fast: float = 32.0
    beta_slow: float = 1.0

    def cos_sin(self, positions: int, channels: int, device: torch.device) -> Tensor:
        """The angles are fp32 products, as in the released model."""
        frequencies = 1 / self.theta ** (torch.arange(0, channels, 2, dtype=torch.float32) / channels)
        if self.factor != 1:
            fast, slow = (
                channels * math.log(self.original_length / (2 * math.pi * turns)) / (2 * math.log(self.theta))
                for turns in (self.beta_fast, self.beta_slow)
            )
            low, high = max(math.floor(fast), 0), min(math.ceil(slow), channels - 1)
            share = ((torch.arange(channels // 2) - low) / (high - low or 0.001)).clamp(0, 1)
            frequencies = frequencies * (1 - share) + frequencies / self.factor * share
        angles = torch.arange(positions, dtype=torch.float32, device=device)[:, None] * frequencies.to(device)
        return torch.cat([angles.cos(), angles.sin()], dim=1)


@dataclass(frozen=True, kw_only=True)
class V4Config:
    hidden_size: int
    heads: int
    q_rank: int
    o_groups: int
    index_topk: int
    ratios: tuple[int, ...]
    """For each layer, the tokens that make an entry: 0 (the window only), 4 (CSA) or 128 (HCA)."""
    head_dim: int = 512
    rope_dim: int = 64
    o_rank: int = 1024
    index_heads: int = 64
    index_dim: int = 128
    window: int = 128
    eps: float = 1e-6
    sliding_rope: Rope = Rope(10000.0)
    compress_rope: Rope = Rope(160000.0, factor=16.0)

    def __post_init__(self) -> None:
        if not set(self.ratios) <= {SLIDING, CSA, HCA}:
            raise ValueError(f"ratios is {self.ratios}; each must be 0, 4 or 128")
        if self.heads % self.o_groups:
            raise ValueError(f"o_groups is {self.o_groups}; it takes a divisor of the {self.heads} heads")

    def rope(self, ratio: int) -> Rope:
        return self.compress_rope if ratio else self.sliding_rope


def groups_in_entry(ratio: int) -> int:
    """A CSA entry also pools the tokens of the group before its own."""
    return 2 if ratio == CSA else 1
