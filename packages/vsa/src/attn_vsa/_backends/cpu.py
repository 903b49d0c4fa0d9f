"""`block_sparse_attention` on a CPU, without gradients: PyTorch's fused kernel on copies of the listed blocks."""

import itertools

import torch
from torch import Tensor
from torch.nn.functional import pad

from attn_core import BlockSparseArgs
from attn_core.plugin import custom_op
from attn_core.plugin.softmax import working_dtype

_PIECE = 16  # keys. Blocks are copied in such pieces, so that most of their padding is left out.
_ELEMENTS_OF_A_THREAD = 2**18  # of the keys that are copied at once. So few stay in the cache until they are used.


def _in_runs(x: Tensor, runs: int, size: int) -> Tensor:
    """From one head's [S, D] to a new [runs, size, D]."""
    result = x.new_zeros(runs * size, x.shape[1], dtype=working_dtype(x))
    result[: len(x)] = x
    return result.view(runs, size, -1)


def _head(q: Tensor, k: Tensor, v: Tensor, hidden: Tensor, lists: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """q is in blocks, and the others are in pieces. The last piece is empty, and fills the ends of the lists."""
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

    # One more block, which is empty, stands for all entries that are ignored.
    lengths = (k.shape[1] - torch.arange(blocks) * size).clamp(max=size)
    lengths = pad(lengths if block_lengths is None else lengths.minimum(block_lengths), (0, 1))
    is_padding = (torch.arange(size) >= lengths[:, None]).view(-1, _PIECE)
    hidden = torch.zeros(is_padding.shape, dtype=working_dtype(q)).masked_fill_(is_padding, -torch.inf)
    pieces = torch.arange(len(hidden)).masked_fill_(is_padding[:, 0], len(hidden) - 1).view(blocks + 1, -1)
    for batch, head in itertools.product(range(len(q)), range(q.shape[2])):
        if head % group == 0:
            keys, values = (
                _in_runs(x[batch, :, head // group], len(hidden), _PIECE).masked_fill_(is_padding[..., None], 0)
                for x in (k, v)
            )
        lists = indices[batch, head]
        is_used = (lists >= 0) & (lists < blocks)
        if counts is not None:
            is_used &= torch.arange(lists.shape[1]) < counts[batch, head, :, None]
        listed = pieces[lists.where(is_used, blocks)].flatten(1).sort().values
        found, totals = _head(_in_runs(q[batch, :, head], len(lists), size), keys, values, hidden, listed, scale)
        out[batch, :, head], lse[batch, :, head] = found[: q.shape[1]], totals[: q.shape[1]]
    return out, lse
