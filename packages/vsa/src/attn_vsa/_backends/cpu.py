"""`block_sparse_attention` on a CPU, without gradients: PyTorch's fused kernel on copies of the listed blocks."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from attn_core import BlockSparseArgs
from attn_core.plugin import custom_op
from attn_core.plugin.softmax import working_dtype

# Of the keys that are copied at once. So few stay in the cache until they are used.
_ELEMENTS_OF_A_THREAD = 2**18


def _in_blocks(x: Tensor, size: int) -> Tensor:
    """From one head's [S, D] to a new [blocks, size, D]."""
    blocks = x.new_zeros(-(-len(x) // size) * size, x.shape[1], dtype=working_dtype(x))
    blocks[: len(x)] = x
    return blocks.view(-1, size, x.shape[1])


def _head(q: Tensor, k: Tensor, v: Tensor, hidden: Tensor, lists: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """All are in blocks. The last key block is empty, and fills the ends of the lists."""
    out, lse = torch.zeros_like(q), q.new_full(q.shape[:2], -torch.inf)
    counts, rows = (lists < len(k) - 1).sum(1).sort(descending=True, stable=True)
    widths, first = counts[counts > 0].tolist(), 0
    while first < len(widths):
        width = widths[first]
        step = torch.get_num_threads() * max(1, _ELEMENTS_OF_A_THREAD // (width * k[0].numel()))
        own, first = rows[first : min(first + step, len(widths))], first + step
        listed, shape = lists[own, :width].flatten(), (len(own), 1, -1, q.shape[2])
        found, totals = torch._scaled_dot_product_flash_attention_for_cpu(
            q[own, None],
            k.index_select(0, listed).view(shape),
            v.index_select(0, listed).view(shape),
            attn_mask=hidden[listed].view(len(own), 1, 1, -1),
            scale=scale,
        )
        out[own], lse[own] = found[:, 0], totals[:, 0]
    return out.flatten(0, 1), lse.flatten()


@custom_op("attn_vsa::cpu_forward")
def forward(args: BlockSparseArgs) -> tuple[Tensor, Tensor]:
    q, k, v, indices, counts, block_lengths, size, scale, *_ = args
    (out, lse), blocks, group = args.empty_results(), -(-k.shape[1] // size), q.shape[2] // k.shape[2]
    lengths = (k.shape[1] - torch.arange(blocks) * size).clamp(max=size)
    lengths = pad(lengths if block_lengths is None else lengths.minimum(block_lengths), (0, 1))
    is_padding = torch.arange(size) >= lengths[:, None]
    hidden = torch.zeros(is_padding.shape, dtype=working_dtype(q)).masked_fill_(is_padding, -torch.inf)
    for batch in range(len(q)):
        for head in range(q.shape[2]):
            if head % group == 0:
                keys, values = (pad(_in_blocks(x[batch, :, head // group], size), (0, 0, 0, 0, 0, 1)) for x in (k, v))
                keys[is_padding] = values[is_padding] = 0
            lists = indices[batch, head]
            is_used = (lists >= 0) & (lengths[lists.clamp(0, blocks)] > 0)
            if counts is not None:
                is_used &= torch.arange(lists.shape[1]) < counts[batch, head, :, None]
            lists = lists.where(is_used, blocks).sort().values
            found, totals = _head(_in_blocks(q[batch, :, head], size), keys, values, hidden, lists, scale)
            out[batch, :, head], lse[batch, :, head] = found[: q.shape[1]], totals[: q.shape[1]]
    return out, lse
