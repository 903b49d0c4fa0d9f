"""The portable backend: launchers of the Triton kernels. Triton is imported at the first launch."""

from torch import Tensor

from attn_core import BlockSparseArgs
from attn_core.plugin import custom_op
from attn_vsa._backends.triton import int8, inversion, tuning
from attn_vsa._backends.triton.arguments import LOG2_E, grid, lengths, lists, sizes, strided


def backward(args: BlockSparseArgs, grad_out: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    from attn_vsa._backends.triton.kernels import backward as kernels

    q, k, v, indices, counts, block_lengths, block_size, scale, *_ = args
    grad_q, grad_k, grad_v = args.empty_gradients()
    row_lse, row_delta = (lse.new_empty(q.shape[0], q.shape[2], q.shape[1]) for _ in range(2))
    operands = (*strided(q), *strided(k), *strided(v), *strided(grad_out))
    common = (row_lse, row_delta, *lengths(block_lengths, indices), *sizes(q, k), scale, scale * LOG2_E)

    config = tuning.query_gradient(q, block_size)
    kernels.query_gradient[grid(q, config["ROWS"])](
        *operands, out.contiguous(), lse.contiguous(), grad_q, *lists(indices, counts), *common, **config
    )
    readers, starts = inversion.invert_lists(indices, counts, k.shape[2], -(-k.shape[1] // block_size))
    config = tuning.key_value_gradients(q, block_size)
    kernels.key_value_gradients[grid(k, config["KEYS"])](
        *operands, grad_k, grad_v, readers, readers.shape[1], starts, *common, **config
    )
    return grad_q, grad_k, grad_v


@custom_op("attn_vsa::triton_forward", backward=backward)
def forward(args: BlockSparseArgs) -> tuple[Tensor, Tensor]:
    from attn_vsa._backends.triton.kernels import forward as kernels

    q, k, v, indices, counts, block_lengths, block_size, scale, *_ = args
    if args.int8:
        return int8.block_sparse(int8.forward, args)
    out, lse = args.empty_results()
    config = tuning.forward(q, block_size)
    kernels.forward[grid(q, config["ROWS"])](
        *strided(q),
        *strided(k),
        *strided(v),
        out,
        lse,
        *lists(indices, counts),
        *lengths(block_lengths, indices),
        *sizes(q, k),
        scale * LOG2_E,
        **config,
    )
    return out, lse
