"""`video_sparse_attention`: its arguments and their checks."""

import math
import operator
from collections.abc import Sequence

from torch import Tensor

from attn_core.plugin import checks
from attn_vsa._ops import coarse
from attn_vsa._ops.tiling import Blocks, Triple, count_blocks
from attn_vsa._pipeline import attend_blocks


def checked_triple(name: str, value: Sequence[int], lowest: int) -> Triple:
    sides = value if isinstance(value, (tuple, list)) else ()
    if len(sides) != 3 or not all(checks.is_int(side) and side >= lowest for side in sides):
        raise ValueError(f"{name} is {value!r}; it takes three ints from {lowest}, (frames, height, width)")
    return int(sides[0]), int(sides[1]), int(sides[2])


def checked_tile(name: str, tile: Sequence[int]) -> Triple:
    frames, height, width = (operator.index(edge) for edge in checked_triple(name, tile, 1))
    if (volume := frames * height * width) not in checks.BLOCK_SIZES:
        raise ValueError(
            f"{name} is {tuple(tile)}, of volume {volume}; it takes a volume of {checks.one_of(checks.BLOCK_SIZES)}"
        )
    return frames, height, width


def checked_prefix(prefix: int | Sequence[int]) -> tuple[int, ...]:
    segments = prefix if isinstance(prefix, (tuple, list)) else (prefix,)
    if not all(checks.is_int(tokens) and tokens >= 0 for tokens in segments):
        raise ValueError(f"prefix is {prefix!r}; it takes a number of tokens from 0, or a sequence of such numbers")
    return tuple(int(tokens) for tokens in segments if tokens)


def checked_grid(grid: Sequence[int], tokens: int, text_tokens: int = 0) -> Triple:
    grid = checked_triple("grid", grid, 0)
    if math.prod(grid) != tokens - text_tokens:
        less = f", less the {text_tokens} outside the video" if text_tokens else ""
        raise ValueError(
            f"grid is {grid}, which holds {math.prod(grid)} tokens; its product must be q's length, {tokens}{less}"
        )
    return grid


def checked_gate(name: str, gate: Tensor, q: Tensor) -> Tensor:
    gate = checks.autocast(gate)
    checks.check_activation(name, gate, (q.dtype,), q.device)
    checks.check_shape(name, gate, tuple(q.shape), "q's")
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
        return coarse.topk_for(checked_sparsity(sparsity), blocks)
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
    prefix: int | Sequence[int] = 0,
    scale: float | None = None,
    deterministic: bool = False,
    int8: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Video Sparse Attention: each 3-D tile of queries attends to the tiles of keys whose means score highest.

    Gradients reach q, k, v and gate; none passes through the choice of tiles.

    Args:
        q: [B, L, H, D]: any prefix, then the video in raster order: width varies fastest, then height, then frames.
        k: [B, L, Hkv, D], where Hkv divides H.
        v: the same shape as k.
        grid: (frames, height, width) in tokens; their product is L less the prefix.
        sparsity: the share of tiles to drop, in [0, 1). Of N tiles, ceil((1 - sparsity) * N) are kept.
        topk: the number of tiles to keep, instead of `sparsity`. More than N means all.
        gate: q's shape. Multiplies the coarse output, attention between the tiles' means, which is then added.
            None leaves the coarse output out, so that sparsity 0 is dense attention.
        tile: (frames, height, width) of a tile, with a volume of 64, 128 or 256.
        prefix: how many tokens, such as text or audio, come before the video. They see and are seen by every token,
            and `sparsity` and `topk` count only the video's tiles. For the coarse output they are averaged in runs
            of a tile's volume; give the lengths of several segments to keep those from sharing a run.
        scale: multiplies the scores of both stages; by default D ** -0.5.
        deterministic: use only a backend whose results and gradients have the same bits in every run.
        int8: compute the scores of the kept tiles in INT8, for inference. See `block_sparse_attention`.
        backend: the implementation of `block_sparse_attention` to use; by default the best that accepts the call.

    Returns:
        [B, L, H, D] in q's order and dtype.
    """
    q, k, v, gate = checked_activations(q, k, v, gate)
    scale = checks.checked_scale(scale, operator.index(q.shape[3]))
    prefix, tile = checked_prefix(prefix), checked_tile("tile", tile)
    grid = checked_grid(grid, q.shape[1], sum(prefix))
    prefix_blocks, video_blocks = count_blocks(prefix, grid, tile)
    blocks, count = (
        Blocks(math.prod(tile), None, None, prefix_blocks, prefix, grid, tile),
        checked_topk(sparsity, topk, video_blocks),
    )
    return attend_blocks(
        q,
        k,
        v,
        gate,
        blocks,
        topk=count,
        scale=scale,
        adds_coarse=gate is not None,
        deterministic=deterministic,
        int8=int8,
        backend=backend,
    )
