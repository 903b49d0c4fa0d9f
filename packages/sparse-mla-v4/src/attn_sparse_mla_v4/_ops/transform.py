"""What happens to a row on its way to a quantiser, in fp32."""

import torch

from attn_core.plugin import caches, checks

INDEX_DIM = 128


def check_hadamard(name: str, hadamard: bool, channels: int) -> None:
    checks.check_flag(name, hadamard)
    if hadamard and channels != INDEX_DIM:
        raise ValueError(f"{name} is True, which takes rows of {INDEX_DIM} channels, not {channels}")


def walsh_hadamard(x: torch.Tensor) -> torch.Tensor:
    """The nearest pairs first, which is the kernels' order too."""
    size = x.shape[-1]
    for step in range(size.bit_length() - 1):
        a, b = x.unflatten(-1, (-1, 2, 1 << step)).unbind(-2)
        x = torch.stack([a + b, a - b], dim=-2).flatten(-3)
    return x * size**-0.5


def transformed(
    x: torch.Tensor,
    gain: torch.Tensor | None,
    eps: float,
    positions: torch.Tensor | None,
    cos_sin: torch.Tensor | None,
    hadamard: bool,
) -> torch.Tensor:
    """x is [T, D] or [T, H, D]."""
    rows = x.float() if x.ndim == 3 else x.float()[:, None]
    if gain is not None:
        rows = rows * (rows.square().mean(2, keepdim=True) + eps).rsqrt() * gain
    if positions is not None and cos_sin is not None:
        rows = caches.rotated(rows, positions, cos_sin)
    return (walsh_hadamard(rows) if hadamard else rows).reshape(x.shape)
