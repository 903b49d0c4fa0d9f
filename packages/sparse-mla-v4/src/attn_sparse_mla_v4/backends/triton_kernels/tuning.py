"""Tile sizes and launch options. They fit in 99 KiB of shared memory; with more heads, FP8 rows spill registers."""

import functools

import torch


@functools.cache
def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def attention(q: torch.Tensor) -> dict[str, int]:
    has_fp8 = capability(q.device) >= (8, 9)
    return {"HEADS": 16, "KEYS": 32, "HAS_FP8": has_fp8, "num_warps": 8, "num_stages": 1}
