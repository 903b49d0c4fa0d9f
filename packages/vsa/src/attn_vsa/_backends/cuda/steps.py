"""VSA's three steps. The kernels read and write the caller's token order, so nothing is tiled or padded."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_core.plugin import custom_op
from attn_vsa._backends.cuda import kernels, sm90_scheduler
from attn_vsa._backends.layout import loadable
from attn_vsa._backends.triton import int8
from attn_vsa._ops import coarse, tiling
from attn_vsa._ops.attend.args import AttendArgs
from attn_vsa._ops.pool.args import PoolArgs
from attn_vsa._ops.select.args import SelectArgs
from attn_vsa._ops.select.reference import select_with


class _Tiles(NamedTuple):
    """A call's blocks, described on the device. The first two are those of `kernels.Pattern`."""

    table: Tensor | None
    video: tuple[int, ...] | None
    lengths: tuple[Tensor, Tensor, Tensor]
    """Of the blocks of q, k and v."""


def _tiles(blocks: tiling.Blocks, device: torch.device) -> _Tiles:
    if blocks.q_lengths is not None and blocks.k_lengths is not None:
        return _Tiles(None, None, (blocks.q_lengths, blocks.k_lengths, blocks.k_lengths))
    lengths = torch.empty(blocks.counts()[0], dtype=torch.int32, device=device)
    table, video = (
        lengths.new_empty(len(lengths) * blocks.size // sm90_scheduler.TILE, 4),
        (sum(blocks.prefix), *blocks.grid, *blocks.tile),
    )
    kernels.image_of(device).describe_tiles(table, video, blocks.size, lengths, blocks.prefix)
    return _Tiles(table, video, (lengths, lengths, lengths))


@custom_op("attn_vsa::cuda_pool")
def pool(args: PoolArgs) -> tuple[Tensor, Tensor, Tensor]:
    tiles, results = _tiles(args.blocks, args.q.device), args.empty_results()
    for x, lengths, means in zip((args.q, args.k, args.v), tiles.lengths, results, strict=True):
        if x is not None:
            kernels.image_of(x.device).block_means(loadable(x), *tiles[:2], args.blocks.size, lengths, means)
    return results[0], results[1], results[2]


@custom_op("attn_vsa::cuda_select")
def select(args: SelectArgs) -> tuple[Tensor, Tensor]:
    return select_with(kernels.image_of(args.q_means.device).top_blocks, args)


def _pattern(args: AttendArgs, tiles: _Tiles) -> kernels.Pattern:
    indices, dense_blocks, (q_blocks, k_blocks) = args.indices, args.blocks.prefix_blocks, args.blocks.counts()
    if indices is None or indices.shape[3] == k_blocks:
        indices = tiles.lengths[0].new_empty(len(args.q), args.q.shape[2], q_blocks - dense_blocks, 0)
        dense_blocks = q_blocks
    return kernels.Pattern(tiles.table, tiles.video, args.blocks.size, tiles.lengths[1], indices, None, dense_blocks)


def _backward(args: AttendArgs, grad_out: Tensor, lse: Tensor, fine: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    tiles, grad_out, (dq, dk, dv, grad_gate) = (
        _tiles(args.blocks, lse.device),
        loadable(grad_out),
        args.empty_gradients(),
    )
    pattern, means = _pattern(args, tiles), [x for x in (args.q_means, args.k_means, args.v_means) if x is not None]
    by_block: Any = (None, None, None)
    if args.coarse is None:
        statistics = kernels.row_statistics(grad_out, fine, lse, pattern)
    else:
        grad_coarse, gates = (
            args.coarse.new_empty(args.coarse.shape),
            (None, None) if args.gate is None else (loadable(args.gate), grad_gate),
        )
        statistics = kernels.row_statistics(grad_out, fine, lse, pattern, args.coarse, gates[0], gates[1], grad_coarse)
        of_means = coarse.coarse_gradients(grad_coarse, args.coarse, means[0], means[1], means[2], args.scale)
        by_block = tuple(x.div_(each.clamp(min=1)[:, None]) for x, each in zip(of_means, tiles.lengths, strict=True))
    kernels.differentiate(
        loadable(args.q),
        loadable(args.k),
        loadable(args.v),
        pattern,
        args.scale,
        grad_out,
        statistics,
        (dq, dk, dv),
        args.deterministic,
        by_block,
    )
    return dq, dk, dv, grad_gate


@custom_op(
    "attn_vsa::cuda_attend",
    backward=_backward,
    saves=lambda args, out, lse, fine: (lse, out if args.coarse is None else fine),
)
def attend(args: AttendArgs) -> tuple[Tensor, Tensor, Tensor]:
    (out, lse, fine), gate = args.empty_results(), None if args.gate is None else loadable(args.gate)
    pattern = _pattern(args, _tiles(args.blocks, out.device))
    if args.int8:
        packed = int8.quantized(args.q, args.k, args.v, args.blocks.key_order(out.device), True)
        kernels.attend_int8(loadable(args.q), packed, pattern, args.scale, None, out, lse, args.coarse, gate)
        return out, lse, fine
    kernels.attend(
        loadable(args.q),
        loadable(args.k),
        loadable(args.v),
        pattern,
        args.scale,
        out,
        lse,
        args.coarse,
        gate,
        fine if fine.numel() else None,
    )
    return out, lse, fine
