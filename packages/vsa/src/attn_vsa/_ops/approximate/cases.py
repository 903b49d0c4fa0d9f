"""Conformance scenarios. Backends group differently, so each is judged by its distance from dense attention."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attn_core.plugin import conformance
from attn_vsa._approximate import approximate_attention

GRID = (5, 14, 13)
_DENSE_ERROR = 6e-3  # of rounding to bf16


def clustered(inputs: conformance.Inputs, batch: int, tokens: int, heads: int, kv_heads: int) -> list[Tensor]:
    """q, k and v of scattered tokens of eight kinds, each of which looks mostly at its own."""
    kinds = torch.randint(8, (tokens,), generator=inputs.generator).to(inputs.device)
    of_keys, of_values = inputs.normal(2, batch, 8, kv_heads, inputs.dims["head_dim"])[:, :, kinds]
    of_keys = of_keys * (4 / math.sqrt(inputs.dims["head_dim"])) ** 0.5
    q, k, v = inputs.qkv(batch, tokens, tokens, heads, kv_heads)
    return [q * 0.3 + of_keys.repeat_interleave(heads // kv_heads, 2), k * 0.3 + of_keys, v * 0.5 + of_values]


def relative_errors(out: Tensor, exact: Tensor) -> Tensor:
    """[B, H]."""
    return ((out.double() - exact).square().sum((1, 3)) / exact.square().sum((1, 3)).clamp(min=1e-60)).sqrt()


def dense_attention(q: Tensor, k: Tensor, v: Tensor, is_key: Tensor | None = None) -> Tensor:
    """In fp64. `is_key` is bool [B, L]."""
    if is_key is not None:
        k, v = (x.where(is_key[:, :, None, None], 0) for x in (k, v))
    mask = None if is_key is None else is_key[:, None, None]
    q, k, v = (x.double().transpose(1, 2) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(1, 2)


@dataclass(frozen=True)
class _Problem:
    qkv: list[Tensor]
    options: dict[str, Any]
    limit: float
    """Of each head's error."""
    most_density: float = 1
    is_key: Tensor | None = None

    def launch(self, backend: str) -> Any:
        return approximate_attention(*self.qkv, **self.options, return_state=True, backend=backend)

    def check(self, backend: str) -> None:
        (out, state), (q, k, v) = self.launch(backend), self.qkv
        exact = dense_attention(q, k, v, self.is_key)
        video = slice(self.options.get("prefix", 0), q.shape[1] - self.options.get("suffix", 0))
        for name, rows, limit in (
            ("video", video, self.limit),
            ("prefix", slice(video.start), _DENSE_ERROR),
            ("suffix", slice(video.stop, None), _DENSE_ERROR),
        ):
            worst = relative_errors(out[:, rows], exact[:, rows]).max()
            conformance.require(worst <= limit, f"the {name}'s rows of a head have relative error {worst:.3g}")
        density = state.density.mean()
        conformance.require(density <= self.most_density, f"the mean density is {density:.3g}")
        if "density" in self.options:
            conformance.require(abs(density - self.options["density"]) < 0.01, f"the mean density is {density:.3g}")
        is_whole = state.order.sort().values == torch.arange(state.order.shape[2], device=out.device)
        conformance.require(is_whole.all(), "an order leaves out a token")


def _plain(inputs: conformance.Inputs, limit: float, most_density: float, **options: Any) -> _Problem:
    return _Problem(clustered(inputs, 1, math.prod(GRID), 2, 2), options, limit, most_density)


def _text(inputs: conformance.Inputs) -> _Problem:
    """Two samples with NaN in their padding, and grouped heads."""
    tokens, lengths = 70 + math.prod(GRID) + 9, torch.tensor([[70, 3], [0, 9]], device=inputs.device)
    (q, k, v), token = clustered(inputs, 2, tokens, 2, 1), torch.arange(tokens, device=inputs.device)
    is_key = (token < lengths[0, :, None]) | (token >= 70) & (token < tokens - 9 + lengths[1, :, None])
    k[~is_key] = v[~is_key] = torch.nan
    options = {"grid": GRID, "prefix": 70, "suffix": 9, "prefix_lengths": lengths[0], "suffix_lengths": lengths[1]}
    return _Problem([q, k, v], options, 0.06, 0.6, is_key)


def _noise(inputs: conformance.Inputs, max_error: float) -> _Problem:
    return _Problem(inputs.qkv(1, 333, 333, 2, 2), {"max_error": max_error}, max(1.2 * max_error, _DENSE_ERROR))


SCENARIOS: dict[str, conformance.Scenario] = {
    "budget": partial(_plain, limit=0.06, most_density=0.5, grid=GRID),
    "density_without_grid": partial(_plain, limit=0.05, most_density=1, density=0.4),
    "full_density": partial(_plain, limit=_DENSE_ERROR, most_density=1, density=1),
    "text": _text,
    "noise": partial(_noise, max_error=0.05),
    "tiny_budget": partial(_noise, max_error=1e-4),
}
