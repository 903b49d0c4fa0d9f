"""`block_sparse_attention` of any backend on padded blocks, and the coarse term in plain PyTorch."""

from functools import partial

import torch

from attn_core import block_sparse_attention
from attn_core.plugin.softmax import full_precision
from attn_vsa._ops.attend.args import AttendArgs
from attn_vsa._ops.coarse import block_scores, coarse_output
from attn_vsa._ops.pool.args import PoolArgs
from attn_vsa._ops.pool.reference import means


def _fine(args: AttendArgs) -> torch.Tensor:
    q, blocks, (q_blocks, k_blocks) = args.q, args.blocks, args.blocks.counts()
    attend = partial(
        block_sparse_attention,
        k=args.k,
        v=args.v,
        block_size=blocks.size,
        block_lengths=blocks.k_lengths,
        scale=args.scale,
        deterministic=args.deterministic,
        int8=args.int8,
        backend=args.fine_backend,
    )
    every = torch.arange(k_blocks, dtype=torch.int32, device=q.device).expand(q.shape[0], q.shape[2], q_blocks, -1)
    if args.indices is None or not blocks.prefix_blocks:
        return attend(q, indices=every if args.indices is None else args.indices)
    of_prefix = attend(q[:, : blocks.prefix_blocks * blocks.size], indices=every[:, :, : blocks.prefix_blocks])
    return torch.cat([of_prefix, attend(q[:, blocks.prefix_blocks * blocks.size :], indices=args.indices)], dim=1)


def forward(args: AttendArgs) -> tuple[torch.Tensor]:
    blocks, tiling = args.blocks.padded(args.q.device)
    if tiling is not None:
        q, k, v, gate = (x if x is None else tiling.tile(x) for x in args[:4])
        return (tiling.untile(forward(args._replace(q=q, k=k, v=v, gate=gate, blocks=blocks))[0]),)  # type: ignore[arg-type]
    out, coarse = _fine(args), args.coarse
    if coarse is None:
        return (out,)
    if args.for_backward:  # once more, for autograd to see
        q_means, k_means, v_means = means(PoolArgs(args.q, args.k, args.v, blocks))
        coarse = coarse_output(block_scores(q_means, k_means, args.scale), v_means)
    coarse, by_block = coarse.transpose(1, 2).to(out.dtype)[:, :, None], (coarse.shape[2], blocks.size)
    with full_precision(out):
        out = out.unflatten(1, by_block)
        out = out + coarse if args.gate is None else torch.addcmul(out, args.gate.unflatten(1, by_block), coarse)
    return (out.flatten(1, 2),)
