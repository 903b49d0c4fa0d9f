"""`block_sparse_attention` in plain PyTorch and at least fp32.

It gathers the listed keys for a run of query blocks at a time, so its work follows the lists and its
memory does not grow with Sq x Sk.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from attn_core._ops import softmax
from attn_core._ops.block_sparse.args import BlockSparseArgs
from attn_core.plugin import custom_op
from attn_core.plugin.softmax import working_dtype


@dataclass(frozen=True)
class _Rows:
    """Rows of a [B, S, H, D] tensor, as R matrices of N rows. Invalid ones point at token 0 and read as 0."""

    batch: Tensor  # [R, 1]
    token: Tensor  # [R, N]
    head: Tensor  # [R, 1]
    valid: Tensor  # [R, N]

    def gather(self, x: Tensor) -> Tensor:
        rows = x[self.batch, self.token, self.head].to(working_dtype(x))
        return rows.masked_fill_(~self.valid[..., None], 0)

    def add_to(self, x: Tensor, rows: Tensor, *, overlapping: bool = False) -> None:
        """x must be contiguous. Rows that are `overlapping` are added in a fixed order."""
        flat = (self.batch * x.shape[1] + self.token) * x.shape[2] + self.head
        rows = rows.masked_fill_(~self.valid[..., None], 0).to(x.dtype)
        if overlapping and x.is_cuda:  # there index_add_ uses atomics
            x.flatten(0, 2).index_put_((flat.flatten(),), rows.flatten(0, 1), accumulate=True)
        else:
            x.flatten(0, 2).index_add_(0, flat.flatten(), rows.flatten(0, 1))


def _runs(args: BlockSparseArgs) -> Iterator[tuple[_Rows, _Rows]]:
    """The queries of each run of blocks, and the keys that they list."""
    q, k, _, indices, counts, block_lengths, block_size, *_ = args
    if indices.numel() == 0 or k.numel() == 0:
        return
    batches, heads, q_blocks, width = indices.shape
    k_blocks = -(-k.shape[1] // block_size)
    within = torch.arange(block_size, device=q.device)
    for run in softmax.chunks(batches * heads * q_blocks, width * block_size * max(block_size, q.shape[3])):
        flat = torch.arange(run.start, run.stop, device=q.device)
        batch, head, q_block = flat // (heads * q_blocks), flat // q_blocks % heads, flat % q_blocks

        token = q_block[:, None] * block_size + within
        valid = token < q.shape[1]
        queries = _Rows(batch[:, None], token * valid, head[:, None], valid)

        blocks = indices[batch, head, q_block].long()
        listed = (blocks >= 0) & (blocks < k_blocks)
        if counts is not None:
            listed &= torch.arange(width, device=q.device) < counts[batch, head, q_block, None]
        token = blocks[..., None] * block_size + within
        valid = listed[..., None] & (token < k.shape[1])
        if block_lengths is not None:
            valid &= within < block_lengths[blocks * listed, None]
        kv_head = head // (heads // k.shape[2])
        yield queries, _Rows(batch[:, None], (token * valid).flatten(1), kv_head[:, None], valid.flatten(1))


def _backward(args: BlockSparseArgs, grad_out: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v, scale = args.q, args.k, args.v, args.scale
    grad_q, grad_k, grad_v = (x.new_zeros(x.shape, dtype=working_dtype(x)) for x in (q, k, v))
    for queries, keys in _runs(args):
        dq, dk, dv = softmax.attend_backward(
            queries.gather(grad_out), queries.gather(q), keys.gather(k), keys.gather(v), keys.valid[:, None], scale
        )
        queries.add_to(grad_q, dq)
        keys.add_to(grad_k, dk, overlapping=True)
        keys.add_to(grad_v, dv, overlapping=True)
    return grad_q.to(q.dtype), grad_k.to(k.dtype), grad_v.to(v.dtype)


@custom_op("attn_core::block_sparse_reference", backward=_backward)
def forward(args: BlockSparseArgs) -> tuple[Tensor, Tensor]:
    q, k, v, scale = args.q, args.k, args.v, args.scale
    out, lse = softmax.nothing_seen(q, v)
    if args.indices.numel() and k.numel():
        lse.zero_()
    for queries, keys in _runs(args):
        run_out, run_lse = softmax.attend(queries.gather(q), keys.gather(k), keys.gather(v), keys.valid[:, None], scale)
        queries.add_to(out, run_out)
        queries.add_to(lse.unsqueeze(3), run_lse.unsqueeze(2))
    return out, lse
