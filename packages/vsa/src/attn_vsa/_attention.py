"""`video_sparse_attention`: its checks, and the way from raster order to blocks and back."""

import math
import operator
from collections.abc import Sequence

from torch import Tensor

from attn_core._errors import one_of
from attn_core._ops import checks
from attn_core._ops.block_sparse import BLOCK_SIZES
from attn_vsa import _coarse
from attn_vsa._tiled import tiled_attention
from attn_vsa._tiling import Tiling, Triple


def checked_triple(name: str, value: Sequence[int], lowest: int) -> Triple:
    sides = value if isinstance(value, (tuple, list)) else ()
    if len(sides) != 3 or not all(checks.is_int(side) and side >= lowest for side in sides):
        raise ValueError(f"{name} is {value!r}; it takes three ints from {lowest}, (frames, height, width)")
    return int(sides[0]), int(sides[1]), int(sides[2])


def checked_tile(name: str, tile: Sequence[int]) -> Triple:
    frames, height, width = (operator.index(edge) for edge in checked_triple(name, tile, 1))
    if (volume := frames * height * width) not in BLOCK_SIZES:
        raise ValueError(f"{name} is {tuple(tile)}, of volume {volume}; it takes a volume of {one_of(BLOCK_SIZES)}")
    return frames, height, width


def checked_grid(grid: Sequence[int], tokens: int) -> Triple:
    grid = checked_triple("grid", grid, 0)
    if math.prod(grid) != tokens:
        raise ValueError(
            f"grid is {grid}, which holds {math.prod(grid)} tokens; its product must be q's length, {tokens}"
        )
    return grid


def checked_gate(name: str, gate: Tensor, q: Tensor) -> Tensor:
    gate = checks.autocast(gate)
    checks.check_activation(name, gate, (q.dtype,), q.device)
    if gate.shape != q.shape:
        raise ValueError(f"{name} has shape {tuple(gate.shape)}; it takes q's, {tuple(q.shape)}")
    return gate


def checked_activations(
    q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    q, k, v = checks.autocast_qkv(q, k, v)
    checks.check_qkv(q, k, v)
    if k.shape[1] != q.shape[1]:
        raise ValueError(f"k has shape {tuple(k.shape)}; it must have q's length, {q.shape[1]}")
    return q, k, v, None if gate is None else checked_gate("gate", gate, q)


def checked_sparsity(sparsity: float) -> float:
    if not checks.is_real(sparsity) or not 0 <= sparsity < 1:
        raise ValueError(f"sparsity is {sparsity!r}; it takes a number in [0, 1)")
    return float(sparsity)


def checked_topk(sparsity: float | None, topk: int | None, blocks: int) -> int:
    if sparsity is not None and topk is None:
        return _coarse.topk_for(checked_sparsity(sparsity), blocks)
    if topk is not None and sparsity is None:
        if not checks.is_int(topk) or topk < 1:
            raise ValueError(f"topk is {topk!r}; it takes an int from 1")
        return min(int(topk), blocks)
    raise ValueError(f"sparsity is {sparsity!r} and topk is {topk!r}; give exactly one of them")


def video_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    grid: Sequence[int],
    sparsity: float | None = None,
    topk: int | None = None,
    gate: Tensor | None = None,
    tile: Sequence[int] = (4, 4, 4),
    scale: float | None = None,
    backend: str | None = None,
) -> Tensor:
    """Video Sparse Attention: each 3-D tile of queries attends to the tiles of keys whose means score highest.

    Gradients reach q, k, v and gate; none passes through the choice of tiles.

    Args:
        q: [B, L, H, D], in raster order: width varies fastest, then height, then frames.
        k: [B, L, Hkv, D], where Hkv divides H.
        v: the same shape as k.
        grid: (frames, height, width) in tokens; their product is L.
        sparsity: the share of tiles to drop, in [0, 1). Of N tiles, ceil((1 - sparsity) * N) are kept.
        topk: the number of tiles to keep, instead of `sparsity`. More than N means all.
        gate: q's shape. Multiplies the coarse output, attention between the tiles' means, which is then added.
            None leaves the coarse output out, so that sparsity 0 is dense attention.
        tile: (frames, height, width) of a tile, with a volume of 64, 128 or 256.
        scale: multiplies the scores of both stages; by default D ** -0.5.
        backend: the implementation of `block_sparse_attention` to use; by default the best that accepts the call.

    Returns:
        [B, L, H, D] in raster order and q's dtype.
    """
    q, k, v, gate = checked_activations(q, k, v, gate)
    scale = checks.checked_scale(scale, operator.index(q.shape[3]))
    tiling = Tiling.of(checked_grid(grid, q.shape[1]), checked_tile("tile", tile), q.device)
    count = checked_topk(sparsity, topk, tiling.block_lengths.shape[0])

    out = tiled_attention(
        tiling.tile(q),
        tiling.tile(k),
        tiling.tile(v),
        q_lengths=tiling.block_lengths,
        k_lengths=tiling.block_lengths,
        block_size=tiling.block_size,
        topk=count,
        gate=None if gate is None else tiling.tile(gate),
        scale=scale,
        backend=backend,
    )
    return tiling.untile(out)
