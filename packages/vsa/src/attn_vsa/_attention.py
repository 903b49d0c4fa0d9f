"""`video_sparse_attention`: checks, then tiling, the coarse stage, the fine stage and the gate."""

import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from attn_core import block_sparse_attention
from attn_core._errors import one_of
from attn_core._ops import checks
from attn_core._ops.block_sparse import BLOCK_SIZES
from attn_core._ops.softmax import full_precision
from attn_vsa import _coarse
from attn_vsa._tiling import Tiling, Triple


def _checked_triple(name: str, value: Sequence[int], lowest: int) -> Triple:
    sides = value if isinstance(value, (tuple, list)) else ()
    if len(sides) != 3 or not all(checks.is_int(side) and side >= lowest for side in sides):
        raise ValueError(f"{name} is {value!r}; it takes three ints from {lowest}, (frames, height, width)")
    return int(sides[0]), int(sides[1]), int(sides[2])


def checked_geometry(grid: Sequence[int], tile: Sequence[int], tokens: int) -> tuple[Triple, Triple]:
    grid = _checked_triple("grid", grid, 0)
    frames, height, width = (operator.index(edge) for edge in _checked_triple("tile", tile, 1))
    if frames * height * width not in BLOCK_SIZES:
        raise ValueError(
            f"tile is {tuple(tile)}, of volume {frames * height * width}; it takes a volume of {one_of(BLOCK_SIZES)}"
        )
    if math.prod(grid) != tokens:
        raise ValueError(
            f"grid is {grid}, which holds {math.prod(grid)} tokens; its product must be q's length, {tokens}"
        )
    return grid, (frames, height, width)


def checked_topk(sparsity: float | None, topk: int | None, blocks: int) -> int:
    if sparsity is not None and topk is None:
        if not checks.is_real(sparsity) or not 0 <= sparsity < 1:
            raise ValueError(f"sparsity is {sparsity!r}; it takes a number in [0, 1)")
        return _coarse.topk_for(float(sparsity), blocks)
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
    q, k, v = checks.autocast_qkv(q, k, v)
    checks.check_qkv(q, k, v)
    if k.shape[1] != q.shape[1]:
        raise ValueError(f"k has shape {tuple(k.shape)}; it must have q's length, {q.shape[1]}")
    if gate is not None:
        gate = checks.autocast(gate)
        checks.check_activation("gate", gate, (q.dtype,), q.device)
        if gate.shape != q.shape:
            raise ValueError(f"gate has shape {tuple(gate.shape)}; it takes q's, {tuple(q.shape)}")
    scale = checks.checked_scale(scale, operator.index(q.shape[3]))
    tiling = Tiling.of(*checked_geometry(grid, tile, q.shape[1]), q.device)
    count = checked_topk(sparsity, topk, tiling.block_lengths.shape[0])

    q, k, v = tiling.tile(q), tiling.tile(k), tiling.tile(v)
    scores = _coarse.block_scores(tiling.means(q), tiling.means(k), scale)
    out = block_sparse_attention(
        q,
        k,
        v,
        _coarse.top_blocks(scores, count),
        block_size=tiling.block_size,
        block_lengths=tiling.block_lengths,
        scale=scale,
        backend=backend,
    )
    if gate is not None:
        coarse = _coarse.coarse_output(scores, tiling.means(v)).to(out.dtype)
        with full_precision(out):
            out = torch.addcmul(tiling.blocks(out), tiling.blocks(tiling.tile(gate)), coarse[:, :, None]).flatten(1, 2)
    return tiling.untile(out)
