"""A stable sort of each row, a few rows at a time. It never waits for the device."""

import torch

from attn_core.plugin import custom_op
from attn_sparse_mla_v4._ops.indices.args import SlotsArgs
from attn_sparse_mla_v4._ops.indices.reference import entry_slots
from attn_sparse_mla_v4._ops.slicing import slices
from attn_sparse_mla_v4._ops.topk.args import TopkArgs

_ELEMENTS = 2**22  # sorted at once


def _select(logits: torch.Tensor, starts: torch.Tensor, ends: torch.Tensor, k: int) -> torch.Tensor:
    columns = logits.shape[1]
    position = torch.arange(columns, device=logits.device)
    # Each row's candidates move to its front, so that they win a tie with the -inf that follows them.
    values = logits.gather(1, (starts + position).clamp(max=columns - 1))
    # Sorting on a GPU tells the two zeros apart, and the NaNs by their signs.
    values = (values + 0.0).where(~values.isnan(), torch.nan).where(position < ends - starts, -torch.inf)
    best = values.argsort(dim=1, descending=True, stable=True)[:, :k].sort(dim=1).values
    return best.where(best < ends - starts, -1)


@custom_op("attn_sparse_mla_v4::reference_topk", any_address=True)
def forward(args: TopkArgs) -> None:
    logits, row_starts, row_ends, block_table, sequences, out, page_size, _ = args
    (rows, columns), k = logits.shape, out.shape[1]
    starts = (out.new_zeros(rows) if row_starts is None else row_starts).clamp(0, columns)[:, None]
    ends = (out.new_full((rows,), columns) if row_ends is None else row_ends).clamp(0, columns)[:, None]
    out[:, columns:] = -1
    step = max(1, _ELEMENTS // max(columns, 1))
    for part in slices(rows, step):
        out[part, :columns] = _select(logits[part], starts[part], ends[part], k)
    if block_table is not None:
        entry_slots(SlotsArgs(out.clone(), block_table, sequences, out, page_size))
