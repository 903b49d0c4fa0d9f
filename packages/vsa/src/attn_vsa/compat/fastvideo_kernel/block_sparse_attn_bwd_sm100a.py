"""FastVideo's names for its Blackwell backward. Here they run the best backend of any device."""

import math
from typing import Any

import torch
from torch import Tensor

from attn_core import BlockSparseArgs
from attn_core.plugin import checks, resolve
from attn_vsa.compat.fastvideo_kernel import _conventions
from attn_vsa.compat.fastvideo_kernel.block_sparse_attn_sm100a import (
    block_sparse_attn_sm100a,
    implied_block_size,
    is_supported,
)
from attn_vsa.compat.fastvideo_kernel.triton_kernels.index import invert_indices

__all__ = ["block_sparse_attn_backward_sm100a", "block_sparse_attn_backward_sm100a_from_k2q", "is_supported"]


def _fits(x: object, q: Tensor, shape: torch.Size, dtype: torch.dtype) -> bool:
    return isinstance(x, Tensor) and (x.shape, x.dtype, x.device) == (shape, dtype, q.device)


def block_sparse_attn_backward_sm100a(
    grad_o: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    o: Tensor,
    lse: Tensor,
    q2k_idx: Tensor,
    q2k_num: Tensor,
    variable_block_sizes: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """dq, dk and dv, each [B, H, S, D]. Unless `o` and `lse` are as the forward returns them, it runs again."""
    checks.check_shape(
        "grad_o", _conventions.checked("grad_o", grad_o, 4), tuple(_conventions.checked("q", q, 4).shape), "q's"
    )
    block_size = implied_block_size(k, variable_block_sizes)
    with torch.enable_grad():
        leaves = [
            _conventions.checked(name, x, 4).detach().requires_grad_() for name, x in zip("qkv", (q, k, v), strict=True)
        ]
        native = _conventions.native_fine_stage(
            leaves[0], leaves[1], leaves[2], q2k_idx, q2k_num, variable_block_sizes, block_size, heads_first=True
        )
        args, dtype = BlockSparseArgs.checked(*native, block_size, return_lse=True), native[0].dtype
        forward = resolve(args, _conventions.backend_for(q))
        backward: Any = getattr(forward, "backward", None) if args.indices.numel() and k.numel() else None
        if not (backward and _fits(o, q, q.shape, dtype) and _fits(lse, q, q.shape[:3], torch.float32)):
            out, _ = block_sparse_attn_sm100a(leaves[0], leaves[1], leaves[2], q2k_idx, q2k_num, variable_block_sizes)
            dq, dk, dv = torch.autograd.grad(out, leaves, grad_o)
            return dq.contiguous(), dk.contiguous(), dv.contiguous()
    with torch.no_grad():
        grads = backward(args, grad_o.to(q.device, dtype).transpose(1, 2), o.transpose(1, 2), lse.mT * math.log(2))
    dq, dk, dv = (grad.transpose(1, 2).to(x.dtype).contiguous() for grad, x in zip(grads, leaves, strict=True))
    return dq, dk, dv


def block_sparse_attn_backward_sm100a_from_k2q(
    grad_o: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    o: Tensor,
    lse: Tensor,
    k2q_idx: Tensor,
    k2q_num: Tensor,
    variable_block_sizes: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """The same from each key block's query blocks, as `invert_indices` gives them."""
    q_blocks = (
        _conventions.checked("q", q, 4).shape[2]
        * len(variable_block_sizes)
        // max(1, _conventions.checked("k", k, 4).shape[2])
    )
    lists = invert_indices(k2q_idx, k2q_num, q_blocks)
    return block_sparse_attn_backward_sm100a(grad_o, q, k, v, o, lse, *lists, variable_block_sizes)
