"""Tile sizes and launch options. Outside 9.x to 11.x a kernel must fit in 99 KiB of shared memory."""

import functools

import torch


@functools.cache
def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def attention(q: torch.Tensor) -> dict[str, int]:
    heads = 16 if q.shape[1] <= 16 else 32
    has_fp8 = capability(q.device) >= (8, 9)
    return {"HEADS": heads, "KEYS": 32, "HAS_FP8": has_fp8, "num_warps": 8, "num_stages": 1}
