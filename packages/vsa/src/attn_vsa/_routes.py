"""The two ways through the whole op: a backend's fused one, or tiled copies around `block_sparse_attention`."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from attn_core._ops import block_sparse
from attn_vsa._tiled import tiled_attention
from attn_vsa._tiling import Tiling, Triple, count_blocks
from attn_vsa.backends.native import block_sparse as native
from attn_vsa.backends.native.whole_op import whole_op

# From this many elements of q on, the tiled copies are made for a part of the heads at a time.
_ELEMENTS_TO_SPLIT, _PARTS = 2**25, 4


def fused_op(
    q: Tensor, k: Tensor, v: Tensor, block_size: int, deterministic: bool, backend: str | None
) -> Callable[..., Tensor] | None:
    """The whole op of the backend that would serve the fine stage, if it has one."""
    forward = block_sparse.resolve_forward(q, k, v, block_size, False, deterministic, backend)
    return whole_op if forward is native.forward and q.numel() and k.numel() else None


def attend_video(
    q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, *, prefix: Sequence[int], grid: Triple, tile: Triple,
    topk: int, scale: float, deterministic: bool, backend: str | None,
) -> Tensor:  # fmt: skip
    """The arguments have been checked."""
    block_size = math.prod(tile)
    fused = fused_op(q, k, v, block_size, deterministic, backend)
    if fused is not None and all(grid):
        return fused(
            q, k, v, gate, prefix=prefix, grid=grid, tile=tile, block_size=block_size, topk=topk, scale=scale,
            adds_coarse=gate is not None,
        )  # fmt: skip

    tiling = Tiling.of(grid, tile, q.device, prefix)

    def attend(q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None = None) -> Tensor:
        out = tiled_attention(
            tiling.tile(q),
            tiling.tile(k),
            tiling.tile(v),
            q_lengths=tiling.block_lengths,
            k_lengths=tiling.block_lengths,
            block_size=block_size,
            topk=topk,
            gate=None if gate is None else tiling.tile(gate),
            scale=scale,
            backend=backend,
            prefix_blocks=count_blocks(prefix, grid, tile)[0],
            deterministic=deterministic,
        )
        return tiling.untile(out)

    if q.numel() < _ELEMENTS_TO_SPLIT or k.shape[2] == 1:
        return attend(q, k, v, gate)
    kv_heads = max(1, k.shape[2] // _PARTS)
    parts = [x.split(kv_heads * x.shape[2] // k.shape[2], dim=2) for x in (q, k, v, gate) if x is not None]
    return torch.cat([attend(*part) for part in zip(*parts, strict=True)], dim=2)
