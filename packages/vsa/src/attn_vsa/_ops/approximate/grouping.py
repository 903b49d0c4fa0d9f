"""Which tokens share a block: for each KV head, either similar ones or neighbours in space."""

from typing import Any

import torch
from torch import Tensor

from attn_vsa._ops.approximate import tokens
from attn_vsa._ops.approximate.args import BLOCK, ApproximateArgs
from attn_vsa._ops.approximate.steps import Steps

_ROWS, _BLOCKS = 64, 48  # on which the two are compared


def _weight_left_out(q: Tensor, k: Tensor, key_orders: Tensor, scale: float) -> Tensor:
    """[orders, Hkv]: the exact weight that these queries give to the lighter four fifths of a sample of blocks."""
    (count, kv_heads, length), device = key_orders.shape, k.device
    blocks = key_orders[..., : length - length % BLOCK].unflatten(2, (-1, BLOCK))
    blocks = blocks[:, :, :: -(-blocks.shape[2] // _BLOCKS) | 1]
    keys = k[blocks.transpose(0, 1).flatten(1), torch.arange(kv_heads, device=device)[:, None]]
    logits = (q * scale).unflatten(1, (kv_heads, -1)).transpose(0, 1).flatten(1, 2).bmm(keys.mT)
    weights = logits.softmax(2, dtype=torch.float32).unflatten(2, (count, -1, BLOCK)).sum(4)
    return weights.topk(weights.shape[3] * 4 // 5, largest=False, sorted=False).values.sum((1, 3)).T


def grouping(steps: Steps[Any], args: ApproximateArgs, rows: Tensor) -> Tensor:
    """int32 [Hkv, video tokens], for one sample. `rows` are tokens that are spread over the video."""
    q, k = args.video(args.q), args.video(args.k)
    in_space = tokens.spatial_order(args.grid, args.video_tokens, q.device).expand(k.shape[2], -1)
    if args.video_tokens <= BLOCK:
        return in_space.contiguous()
    by_value = steps.sort(q[:, :, :: q.shape[2] // k.shape[2]], k)
    left_out = _weight_left_out(q[0].index_select(0, rows[:_ROWS]), k[0], torch.stack([by_value, in_space]), args.scale)
    return in_space.where((left_out[1] < left_out[0])[:, None], by_value)
