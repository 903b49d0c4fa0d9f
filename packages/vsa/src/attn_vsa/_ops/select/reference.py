"""Scores a run of query blocks at a time, so that memory does not grow with the square of the blocks."""

from collections.abc import Callable

import torch
from torch import Tensor

from attn_core.plugin import custom_op
from attn_vsa._ops import coarse
from attn_vsa._ops.select.args import SelectArgs


def _rows(x: Tensor, first: int, last: int) -> Tensor:
    """Most calls have one run, and a view costs host time."""
    return x if first <= 0 and last == x.shape[2] else x[:, :, max(first, 0) : last]


def select_with(write_lists: Callable[[Tensor, int, Tensor], None], args: SelectArgs) -> tuple[Tensor, Tensor]:
    """`write_lists(scores, prefix_blocks, lists)` is the top-k."""
    (indices, output), lead, blocks = args.empty_results(), args.prefix_blocks, args.q_means.shape[2]
    for first, last in coarse.row_chunks(lead if args.v_means is None else 0, blocks):
        scores = coarse.block_scores(_rows(args.q_means, first, last), args.k_means, args.scale)
        if indices.numel() and last > lead:
            write_lists(_rows(scores, lead - first, last - first), lead, _rows(indices, first - lead, last - lead))
        if args.v_means is not None and last - first == blocks:
            output = coarse.coarse_output(scores, args.v_means)
        elif args.v_means is not None:
            output[:, :, first:last] = coarse.coarse_output(scores, args.v_means)
        del scores
    return indices, output


def _write_lists(scores: Tensor, lead: int, lists: Tensor) -> None:
    lists[..., :lead] = torch.arange(lead, device=lists.device)
    lists[..., lead:] = coarse.top_blocks(scores[..., lead:], lists.shape[3] - lead) + lead


@custom_op("attn_vsa::reference_select")
def forward(args: SelectArgs) -> tuple[Tensor, Tensor]:
    return select_with(_write_lists, args)
