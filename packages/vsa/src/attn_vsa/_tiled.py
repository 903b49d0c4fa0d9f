"""VSA on tensors that are already cut into zero-padded blocks, [B, blocks x block_size, H, D], on any backend."""

from functools import partial
from typing import Literal

import torch
from torch import Tensor

from attn_core import block_sparse_attention
from attn_core._ops.softmax import full_precision
from attn_vsa import _coarse


def tiled_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    q_lengths: Tensor,
    k_lengths: Tensor,
    block_size: int,
    topk: int,
    gate: Tensor | Literal[1] | None,
    scale: float,
    backend: str | None,
    prefix_blocks: int = 0,
    deterministic: bool = False,
) -> Tensor:
    """The coarse stage, the fine stage and the gate. The arguments have been checked."""
    scores = _coarse.block_scores(
        _coarse.block_means(q, q_lengths, block_size), _coarse.block_means(k, k_lengths, block_size), scale
    )
    indices = _coarse.top_blocks(scores[:, :, prefix_blocks:, prefix_blocks:], topk)
    attend = partial(
        block_sparse_attention,
        block_size=block_size, block_lengths=k_lengths, scale=scale, deterministic=deterministic, backend=backend,
    )  # fmt: skip
    if prefix_blocks:
        every = torch.arange(scores.shape[3], dtype=torch.int32, device=q.device).expand(scores.shape)
        indices = torch.cat([every[:, :, prefix_blocks:, :prefix_blocks], indices + prefix_blocks], dim=3)
        of_prefix = attend(q[:, : prefix_blocks * block_size], k, v, every[:, :, :prefix_blocks])
        out = torch.cat([of_prefix, attend(q[:, prefix_blocks * block_size :], k, v, indices)], dim=1)
    else:
        out = attend(q, k, v, indices)
    if gate is None:
        return out

    coarse = _coarse.coarse_output(scores, _coarse.block_means(v, k_lengths, block_size))
    coarse = coarse.transpose(1, 2).to(out.dtype)[:, :, None]
    blocks = (q_lengths.shape[0], block_size)
    with full_precision(out):
        if isinstance(gate, Tensor):
            return torch.addcmul(out.unflatten(1, blocks), gate.unflatten(1, blocks), coarse).flatten(1, 2)
        return (out.unflatten(1, blocks) + coarse).flatten(1, 2)
