"""`block_sparse_attention` on the image of the device."""

import torch

from attn_core import BlockSparseArgs
from attn_core.plugin import custom_op
from attn_vsa._backends.cuda import kernels
from attn_vsa._backends.layout import loadable
from attn_vsa._backends.triton import int8


def _pattern(args: BlockSparseArgs) -> kernels.Pattern:
    return kernels.Pattern(None, None, args.block_size, args.block_lengths, args.indices, args.counts, 0)


def _backward(
    args: BlockSparseArgs, grad_out: torch.Tensor, out: torch.Tensor, lse: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    grads, grad_out, pattern = args.empty_gradients(), loadable(grad_out), _pattern(args)
    statistics = kernels.row_statistics(grad_out, loadable(out), lse, pattern)
    kernels.differentiate(
        loadable(args.q),
        loadable(args.k),
        loadable(args.v),
        pattern,
        args.scale,
        grad_out,
        statistics,
        grads,
        args.deterministic,
    )
    return grads


def forward_int8(
    args: BlockSparseArgs, packed: int8.Int8Keys, order: torch.Tensor | None, out: torch.Tensor, lse: torch.Tensor
) -> None:
    kernels.attend_int8(loadable(args.q), packed, _pattern(args), args.scale, order, out, lse)


@custom_op("attn_vsa::cuda_forward", backward=_backward)
def forward(args: BlockSparseArgs) -> tuple[torch.Tensor, torch.Tensor]:
    if args.int8:
        return int8.block_sparse(forward_int8, args)
    q, k, v = loadable(args.q), loadable(args.k), loadable(args.v)
    out = torch.empty_like(q, memory_format=torch.contiguous_format)
    lse = q.new_empty(*q.shape[:3], dtype=torch.float32) if args.with_lse else None
    kernels.attend(q, k, v, _pattern(args), args.scale, out, lse)
    return out, out if lse is None else lse
