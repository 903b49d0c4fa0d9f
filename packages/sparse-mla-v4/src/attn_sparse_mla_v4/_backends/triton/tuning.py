"""Tile sizes and launch options. They fit in 99 KiB of shared memory."""

import functools

import torch

from attn_sparse_mla_v4._backends.schedule import Tiling

capability = functools.cache(torch.cuda.get_device_capability)


def attention(q: torch.Tensor, is_raw: bool) -> dict[Tiling, dict[str, int]]:
    return _attention(capability(q.device), q.shape[2], is_raw)


@functools.cache
def _attention(capability: tuple[int, int], dim: int, is_raw: bool) -> dict[Tiling, dict[str, int]]:
    warps = {Tiling(16, 32, 2.0): 8}
    # Hopper's MMAs read Q from shared memory. Elsewhere it lies in registers, which limits the heads.
    if capability == (9, 0):
        # A wider Q leaves less shared memory for the keys, and a rotated one fewer registers.
        warps[Tiling(64, 32 if dim == 512 and not is_raw else 16, 1.0, resident=2, sides=2)] = 4
    return {
        tiling: {
            "HEADS": tiling.heads,
            "KEYS": tiling.rows,
            "SIDES": tiling.sides,
            "HAS_FP8": capability >= (8, 9),
            "num_warps": count,
            "num_stages": 1,
        }
        for tiling, count in warps.items()
    }


def warps(device: torch.device) -> int:
    """For the large tiles of training. Four are quicker on Hopper, but spill where operands lie in registers."""
    return 4 if capability(device) == (9, 0) else 8
