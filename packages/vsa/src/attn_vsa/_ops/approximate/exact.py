"""The chosen pairs of blocks, through any backend of `block_sparse_attention`, on copies in the blocks' order."""

from collections.abc import Callable

import torch
from torch import Tensor

from attn_core import BlockSparseArgs
from attn_vsa._ops.approximate.args import BLOCK
from attn_vsa._ops.approximate.steps import Grouped


def exact_on_copies(
    forward: Callable[[BlockSparseArgs], tuple[Tensor, Tensor]],
    grouped: Grouped,
    lists: Tensor,
    counts: Tensor,
    out: Tensor,
) -> Tensor:
    """Writes to `out`, and returns the lse, [1, video tokens, H]. It copies one KV head at a time."""
    q, lse = grouped.q[0], out.new_empty(out.shape[:3], dtype=torch.promote_types(out.dtype, torch.float32))
    group, lengths = q.shape[1] // grouped.k.shape[2], grouped.lengths
    for kv_head, slots in enumerate(grouped.key_order):
        k, v = (x[:, :, kv_head : kv_head + 1].index_select(1, slots.clamp(min=0)) for x in (grouped.k, grouped.v))
        heads = slice(kv_head * group, (kv_head + 1) * group)
        order = grouped.query_order[heads].T
        is_mine = order >= 0
        tokens = order.where(is_mine, torch.arange(len(q), device=q.device)[:, None])
        at = tokens, torch.arange(heads.start, heads.stop, device=q.device)
        rows = q[at]
        args = BlockSparseArgs(
            rows[None], k, v, lists[:, heads], counts[:, heads], lengths, BLOCK, grouped.scale, with_lse=True
        )
        found, totals = forward(args)
        out[0][at] = found[0].where(is_mine[..., None], out[0][at])
        shift = rows.to(lse.dtype) @ grouped.moments.k_mean[0, kv_head].to(lse.dtype)
        lse[0][at] = totals[0] - grouped.scale * shift
    return lse
