"""`learned_topk`: the indexer's selection."""

from torch import Tensor

from attn_core.plugin import checks
from attn_sparse_mla_v4._ops.checker import Arguments, check_matrix, checked_bounds, checked_indices, run
from attn_sparse_mla_v4._ops.indices.args import checked_table
from attn_sparse_mla_v4._ops.topk.args import TopkArgs


def learned_topk(
    logits: Tensor,
    k: int,
    *,
    row_starts: Tensor | None = None,
    row_ends: Tensor | None = None,
    ordered: bool = True,
    block_table: Tensor | None = None,
    page_size: int | None = None,
    sequences: Tensor | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """The positions of each row's k highest logits, in rising order.

    It is exact for any values. A tie goes to the lower position, -0.0 equals 0.0, -inf is a candidate like any
    other, and NaN ranks above +inf, as in `torch.topk`.

    Args:
        logits: [T, N], with a contiguous last axis.
        k: How many to select.
        row_starts: int32 [T]. With `row_ends`, row t is searched in `row_starts[t]:row_ends[t]`, clamped to 0:N.
            Nothing outside affects the result.
        row_ends: int32 [T].
        ordered: With False the same positions come sooner, in an order that can differ from call to call.
        block_table: int32 [T, M]. With `page_size`, each position is turned into its slot, as by `entry_slots`.
        page_size: The entries of a page.
        sequences: int32 or int64 [T]: each row's row of the table, which may then have any number.
        out: Is written and returned.
        backend: Pins a backend by name.

    Returns:
        int32 [T, k], relative to each row's start. A row with fewer than k candidates ends in -1.
    """
    checked = Arguments("logits", logits, checks.FLOATS)
    check_matrix("logits", logits)
    rows, columns = logits.shape
    bounds = checked_bounds(row_starts, row_ends, (rows,), columns, "logits", logits)
    checks.check_flag("ordered", ordered)
    if block_table is not None:
        sequences = checked_table(checked, block_table, page_size, sequences, rows)
    elif page_size is not None or sequences is not None:
        raise ValueError("block_table is None; page_size and sequences go with one")
    out = checked_indices(out, rows, k, "logits", logits)
    args = TopkArgs(logits, bounds[0], bounds[1], block_table, sequences, out, int(page_size or 0), ordered)
    run(args, backend, out.numel())
    return out
