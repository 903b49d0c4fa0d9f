"""FastVideo's names for its Blackwell backward. They repeat the forward instead of reading `o` and `lse`."""

import torch
from torch import Tensor

from attn_vsa.compat.fastvideo_kernel._conventions import checked
from attn_vsa.compat.fastvideo_kernel.block_sparse_attn_sm100a import block_sparse_attn_sm100a, is_supported
from attn_vsa.compat.fastvideo_kernel.triton_kernels.index import invert_indices

__all__ = ["block_sparse_attn_backward_sm100a", "block_sparse_attn_backward_sm100a_from_k2q", "is_supported"]


def block_sparse_attn_backward_sm100a(
    grad_o: Tensor, q: Tensor, k: Tensor, v: Tensor, o: Tensor, lse: Tensor,
    q2k_idx: Tensor, q2k_num: Tensor, variable_block_sizes: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """dq, dk and dv, each [B, H, S, D]."""
    if checked("grad_o", grad_o, 4).shape != checked("q", q, 4).shape:
        raise ValueError(f"grad_o has shape {tuple(grad_o.shape)}; it takes q's, {tuple(q.shape)}")
    with torch.enable_grad():
        q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
        out, _ = block_sparse_attn_sm100a(q, k, v, q2k_idx, q2k_num, variable_block_sizes)
        dq, dk, dv = torch.autograd.grad(out, (q, k, v), grad_o)
    return dq.contiguous(), dk.contiguous(), dv.contiguous()


def block_sparse_attn_backward_sm100a_from_k2q(
    grad_o: Tensor, q: Tensor, k: Tensor, v: Tensor, o: Tensor, lse: Tensor,
    k2q_idx: Tensor, k2q_num: Tensor, variable_block_sizes: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The same from each key block's query blocks, as `invert_indices` gives them."""
    q_blocks = checked("q", q, 4).shape[2] * len(variable_block_sizes) // max(1, checked("k", k, 4).shape[2])
    lists = invert_indices(k2q_idx, k2q_num, q_blocks)
    return block_sparse_attn_backward_sm100a(grad_o, q, k, v, o, lse, *lists, variable_block_sizes)
