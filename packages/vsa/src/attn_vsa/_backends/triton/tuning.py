"""Tile sizes and launch options.

9.x to 11.x feed their tensor cores from shared memory, of which they have 227 KiB. The others hold
operands in registers too, and some have only 99 KiB, so at head_dim 128 they take shorter steps.
"""

import functools

import torch

Config = dict[str, int]


@functools.cache
def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (9, 0)  # the interpreter


def _cramped(x: torch.Tensor) -> bool:
    return x.shape[3] > 64 and not 9 <= capability(x.device)[0] <= 11


def _config(x: torch.Tensor, block_size: int, rows: int, keys: int, warps: int = 4) -> Config:
    return {"DIM": x.shape[3], "BLOCK": block_size, "ROWS": rows, "KEYS": keys, "num_warps": warps, "num_stages": 3}


def forward(q: torch.Tensor, block_size: int) -> Config:
    rows = min(block_size, 128)
    config = _config(q, block_size, rows=rows, keys=32 if _cramped(q) else 64, warps=rows // 16)
    # Unless told that it may use them all, Blackwell's assembler spills a register to fit one more CTA.
    return config | {"maxnreg": 255} if capability(q.device) >= (10, 0) else config


def query_gradient(q: torch.Tensor, block_size: int) -> Config:
    return _config(q, block_size, rows=64, keys=32 if q.shape[3] > 64 else 64)


def key_value_gradients(q: torch.Tensor, block_size: int) -> Config:
    return _config(q, block_size, rows=16 if _cramped(q) else 32, keys=64)
