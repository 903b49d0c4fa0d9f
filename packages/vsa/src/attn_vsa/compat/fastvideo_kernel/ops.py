"""The whole op on tensors that the caller has tiled and padded with zeros."""

import math
from collections.abc import Sequence

from torch import Tensor

from attn_core.plugin import checks
from attn_vsa._attention import checked_gate, checked_tile, checked_topk
from attn_vsa._ops.tiling import Blocks
from attn_vsa._pipeline import attend_blocks
from attn_vsa.compat.fastvideo_kernel import _conventions

__all__ = ["video_sparse_attn", "video_sparse_attn_bshd"]


def _volume(block_size: int | Sequence[int]) -> int:
    if isinstance(block_size, int):
        if block_size in checks.BLOCK_SIZES:
            return block_size
        block_size = (block_size,) * 3
    return math.prod(checked_tile("block_size", block_size))


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_sizes: Tensor,
    q_sizes: Tensor,
    topk: int,
    block_size: int | Sequence[int],
    gate: Tensor | None,
    *,
    heads_first: bool,
) -> Tensor:
    q, k, v = _conventions.native_qkv(q, k, v, heads_first=heads_first)
    if q.shape[2] != k.shape[2]:
        raise ValueError(f"k and v have {k.shape[2]} heads; they must have q's {q.shape[2]}")
    if gate is not None:
        name = "compress_attn_weight"
        gate = checked_gate(name, _conventions.tokens_first(name, gate, heads_first=heads_first), q)
    volume = _volume(block_size)
    k_sizes = _conventions.block_sizes("variable_block_sizes", k_sizes, k, volume)
    q_sizes = _conventions.block_sizes("q_variable_block_sizes", q_sizes, q, volume)
    topk, scale = checked_topk(None, topk, k_sizes.shape[0]), checks.checked_scale(None, q.shape[3])
    blocks, backend = Blocks(volume, checks.as_int32(q_sizes), checks.as_int32(k_sizes)), _conventions.backend_for(q)
    out = attend_blocks(
        q, k, v, gate, blocks, topk=topk, scale=scale, adds_coarse=True, heads_first=heads_first, backend=backend
    )
    return (out.transpose(1, 2) if heads_first else out).contiguous()


def video_sparse_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    variable_block_sizes: Tensor,
    q_variable_block_sizes: Tensor,
    topk: int,
    block_size: int | Sequence[int] = 64,
    compress_attn_weight: Tensor | None = None,
) -> Tensor:
    """VSA on [B, H, S, D]. `block_size` is a tile or its volume; without a gate, the coarse output is added whole."""
    return _attend(
        q, k, v, variable_block_sizes, q_variable_block_sizes, topk, block_size, compress_attn_weight, heads_first=True
    )


def video_sparse_attn_bshd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    variable_block_sizes: Tensor,
    q_variable_block_sizes: Tensor,
    topk: int,
    block_size: int | Sequence[int] = 64,
    compress_attn_weight: Tensor | None = None,
) -> Tensor:
    """`video_sparse_attn` on [B, S, H, D]."""
    return _attend(
        q, k, v, variable_block_sizes, q_variable_block_sizes, topk, block_size, compress_attn_weight, heads_first=False
    )
