"""What an op's conformance cases are made of. `attn verify` and `attn_core.testing` run them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import torch


@dataclass(frozen=True)
class Inputs:
    """Draws the same values on every device."""

    device: torch.device
    dtype: torch.dtype
    dims: Mapping[str, int]
    generator: torch.Generator

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device, self.dtype)

    def gain(self, wanted: float) -> float:
        """A factor for q and k. At 16, lse nears 1000, whose fp32 rounding is too coarse for fp32 gradients."""
        return min(wanted, 4) if self.dtype == torch.float32 else wanted

    def qkv(self, batch: int, queries: int, keys: int, heads: int, kv_heads: int) -> list[torch.Tensor]:
        shapes = [(queries, heads), (keys, kv_heads), (keys, kv_heads)]
        return [self.normal(batch, *shape, self.dims["head_dim"]) for shape in shapes]


def require(condition: bool | torch.Tensor, message: str) -> None:
    if not condition:
        raise AssertionError(message)


class Problem(Protocol):
    """One call, with the means to judge its results."""

    def launch(self, backend: str) -> object:
        """Makes the call. It runs under `explain` first, to learn whether the backend accepts it."""

    def check(self, backend: str) -> None:
        """Raises AssertionError if the backend's results are wrong."""


Scenario = Callable[[Inputs], Problem]
