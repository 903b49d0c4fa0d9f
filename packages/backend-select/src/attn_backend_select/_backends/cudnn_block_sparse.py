"""The block-sparse attention of the distribution nvidia-cudnn-frontend."""

from typing import Any

import torch
from cudnn.block_sparse_attention import api
from torch import Tensor

from attn_backend_select._backends import _layout
from attn_backend_select._backends._block_lists import (
    Lists,
    attend,
    blocked,
    blocked_keys,
    key_gradient,
    lists_of,
    unblocked,
)
from attn_core import BlockSparseArgs
from attn_core.plugin import custom_op


def _by_query(x: Tensor, args: BlockSparseArgs) -> Tensor:
    return blocked(x, x.shape[2], args.indices.shape[2] * args.block_size)


def _pattern(args: BlockSparseArgs, lists: Lists) -> dict[str, Any]:
    return {
        "q2k_block_index": lists.indices,
        "q2k_block_nums": lists.counts,
        "block_sizes": lists.lengths,
        "sparse_block_size": args.block_size,
        "softmax_scale": args.scale,
    }


def _backward(args: BlockSparseArgs, grad_out: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Its kernel takes no list that repeats a block, so each repetition gets a call of its own."""
    listed, lists = args.indices.sort().values.contiguous(), lists_of(args)
    repeats = torch.arange(listed.shape[3], device=listed.device) - torch.searchsorted(listed, listed)
    repeats = repeats * ((listed >= 0) & (listed < len(lists.lengths) - 1))
    is_capturing = torch.cuda.is_current_stream_capturing()
    tensors = (_by_query(grad_out, args), _by_query(args.q, args), *blocked_keys(args, lists), _by_query(out, args))

    def gradients(repeat: int) -> list[Tensor]:
        own = lists_of(args._replace(indices=listed.where(repeats == repeat, -1)))
        own_lse = _by_query(lse.masked_fill(own.is_empty, _layout.UNSEEN)[..., None], args)[..., 0]
        found = api.block_sparse_attention_backward(*tensors, own_lse, **_pattern(args, own))
        return [found[f"d{name}_tensor"] for name in "qkv"]

    grads = gradients(0)
    if is_capturing:  # a graph cannot ask how many calls it needs
        grads = [x.masked_fill(repeats.any(), torch.nan) for x in grads]
    for repeat in range(1, 1 if is_capturing else int(repeats.max()) + 1):
        grads = [x.float() + more for x, more in zip(grads, gradients(repeat), strict=True)]
    dq, dk, dv = (x.to(args.q.dtype) for x in grads)
    return unblocked(dq, args.q).contiguous(), key_gradient(dk, args.k, lists), key_gradient(dv, args.k, lists)


@custom_op("attn_backend_select::cudnn_block_sparse", backward=_backward)
def _forward(args: BlockSparseArgs) -> tuple[Tensor, Tensor]:
    q, lists = args.q, lists_of(args)
    found = api.block_sparse_attention_forward(_by_query(q, args), *blocked_keys(args, lists), **_pattern(args, lists))
    lse = unblocked(found["lse_tensor"], q).masked_fill(lists.is_empty, -torch.inf)
    return unblocked(found["o_tensor"], q).contiguous(), lse.contiguous()


def forward(args: BlockSparseArgs) -> _layout.Results:
    return attend(_forward, args)
