"""A model's sizes, and its rotations."""

import math
from dataclasses import dataclass, fields

import torch

from attn_core.plugin import checks

SLIDING, CSA, HCA = 0, 4, 128


@dataclass(frozen=True)
class Rope:
    """With a `factor`, YaRN slows the frequencies that turn least within `original_length`. Magnitudes stay."""

    theta: float
    factor: float = 1.0
    original_length: int = 65536
    beta_fast: float = 32.0
    beta_slow: float = 1.0

    def __post_init__(self) -> None:
        for field in fields(self):
            if not checks.is_real(value := getattr(self, field.name)) or not 0 < value < math.inf:
                raise ValueError(f"{field.name} is {value!r}; it takes a finite number above 0")

    def cos_sin(self, positions: int, channels: int, device: torch.device | str = "cpu") -> torch.Tensor:
        """fp32 [positions, channels], as the stages take it. The angles are fp32 products, as in the released model."""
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
    """The sizes of a model's attention layers. The defaults are those that both released models have."""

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
        for field in fields(self):
            if field.type is int:
                checks.check_count(field.name, getattr(self, field.name), 1)
            elif field.type is Rope and not isinstance(value := getattr(self, field.name), Rope):
                raise TypeError(f"{field.name} is {value!r}; it takes an attn_sparse_mla_v4.Rope")
        checks.check_number("eps", self.eps)
        if not isinstance(self.ratios, tuple) or not self.ratios or not set(self.ratios) <= {SLIDING, CSA, HCA}:
            raise ValueError(f"ratios is {self.ratios!r}; it takes a tuple with 0, 4 or 128 for each layer")
        if self.rope_dim % 2 or self.rope_dim > min(self.head_dim, self.index_dim):
            raise ValueError(f"rope_dim is {self.rope_dim}; it takes an even number up to head_dim and index_dim")
        if self.heads % self.o_groups:
            raise ValueError(f"o_groups is {self.o_groups}; it takes a divisor of the {self.heads} heads")

    @staticmethod
    def flash() -> "V4Config":
        ratios = (SLIDING, SLIDING, *(CSA, HCA) * 20, CSA)
        return V4Config(hidden_size=4096, heads=64, q_rank=1024, o_groups=8, index_topk=512, ratios=ratios)

    @staticmethod
    def pro() -> "V4Config":
        ratios = (HCA, HCA, *(CSA, HCA) * 29, CSA)
        return V4Config(hidden_size=7168, heads=128, q_rank=1536, o_groups=16, index_topk=1024, ratios=ratios)

    def rope(self, ratio: int) -> Rope:
        return self.compress_rope if ratio else self.sliding_rope


def check_config(config: V4Config, dtype: torch.dtype) -> None:
    if not isinstance(config, V4Config):
        raise TypeError(f"config has type {type(config).__name__}; it takes an attn_sparse_mla_v4.V4Config")
    if dtype not in checks.FLOATS:
        raise ValueError(f"dtype is {dtype!r}; it takes {checks.one_of(checks.FLOATS)}")


def groups_in_entry(ratio: int) -> int:
    """A CSA entry also pools the tokens of the group before its own."""
    return 2 if ratio == CSA else 1
