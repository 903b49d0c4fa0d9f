"""Reads the user's own grid and tensors."""

import math
import re
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from attn_core.plugin import checks
from attn_vsa._ops.tiling import Triple

_NAMES = {"q": "query", "k": "key", "v": "value"}


def parse_grid(text: str) -> Triple:
    sides = re.split(r"\s*[,xX]\s*|\s+", text.strip(" ()[]"))
    if len(sides) != 3 or not all(side.isdecimal() and int(side) > 0 for side in sides):
        raise ValueError(f"grid is {text!r}; it takes three positive numbers of tokens, T,Y,X, such as 21,30,52")
    return int(sides[0]), int(sides[1]), int(sides[2])


def _tokens_first(name: str, x: torch.Tensor, grid: Triple) -> torch.Tensor:
    tokens = math.prod(grid)
    checks.check_tensor(name, x, checks.FLOATS, None)
    batched = x[None] if x.ndim == 3 else x
    if batched.ndim != 4 or tokens not in batched.shape[1:3] or x.numel() == 0:
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}, and the grid {grid} holds L = {tokens} tokens; "
            "it takes [B, L, H, D] or [B, H, L, D], with or without B"
        )
    if not x.isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity; it takes finite values")
    return (batched if batched.shape[1] == tokens else batched.transpose(1, 2)).contiguous()


def read_qkv(path: Path, grid: Triple) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each as [B, L, H, D], on the CPU."""
    if not path.is_file():
        raise ValueError(f"input is {path}, which is no file; it takes a safetensors file with q, k and v")
    found: list[torch.Tensor] = []
    try:
        with safe_open(path, framework="pt") as file:
            stored = sorted(file.keys())
            for short, long in _NAMES.items():
                matches = [name for name in stored if name.lower() in (short, long)]
                if len(matches) != 1:
                    raise ValueError(
                        f"input {path} holds {', '.join(stored) or 'nothing'}; it needs one {short} or {long}"
                    )
                found.append(_tokens_first(matches[0], file.get_tensor(matches[0]), grid))
    except SafetensorError as error:
        raise ValueError(f"input {path} cannot be read ({error}); it takes a safetensors file") from None
    q, k, v = found
    checks.check_qkv(q, k, v)
    return q, k, v
