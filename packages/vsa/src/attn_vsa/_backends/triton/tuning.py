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


def pooled_dtype(x: torch.Tensor) -> torch.dtype:
    """Of pooled blocks and of features, for which fp16's range is too small. The interpreter lacks bf16."""
    return torch.bfloat16 if x.is_cuda else torch.float32


def int8_forward(q: torch.Tensor, block_size: int) -> Config:
    return forward(q, block_size) | {"KEYS": 64}


def pack(k: torch.Tensor) -> Config:
    """At D = 128 two warps spill, and are still faster than four, whose reductions wait for each other."""
    return {"DIM": k.shape[3], "num_warps": 2}


def halve(tokens: int) -> Config:
    """For nodes of so many tokens. There are few of the large ones."""
    chunk, samples, warps = (2048, 128, 16) if tokens > 2048 else (512, 128, 4) if tokens > 512 else (64, 64, 1)
    return {"CHUNK": chunk, "SAMPLES": samples, "num_warps": warps}


def score(q: torch.Tensor) -> Config:
    return {"DIM": q.shape[3], "ROWS": 128, "KEYS": 32 if _cramped(q) else 64, "num_stages": 3, "num_warps": 4}


def add_skipped(q: torch.Tensor) -> Config:
    return {"DIM": q.shape[3], "ROWS": 64, "KEYS": 64, "num_stages": 2, "num_warps": 8 if _cramped(q) else 4}


def attend_each_block() -> Config:
    return {"RUN": 16, "STAGES": 3, "num_warps": 4}


def mix_levels() -> Config:
    return {"KEYS": 64, "num_stages": 2, "num_warps": 4}
