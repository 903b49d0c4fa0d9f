"""The means in plain PyTorch."""

from typing import Any

from torch import Tensor

from attn_vsa._ops.coarse import block_means
from attn_vsa._ops.pool.args import PoolArgs


def means(args: PoolArgs) -> list[Tensor]:
    """Autograd can differentiate these."""
    blocks, tiling = args.blocks.padded(args.q.device)
    inputs: Any = ((args.q, blocks.q_lengths), (args.k, blocks.k_lengths), (args.v, blocks.k_lengths))
    return [
        args.q.new_empty(0) if x is None else block_means(tiling.tile(x) if tiling else x, lengths, blocks.size)
        for x, lengths in inputs
    ]


def forward(args: PoolArgs) -> tuple[Tensor, ...]:
    return tuple(
        means(PoolArgs(args.q.detach(), args.k.detach(), None if args.v is None else args.v.detach(), args.blocks))
    )
