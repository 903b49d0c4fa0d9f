"""`learned_topk`: the indexer's selection."""

from torch import Tensor

from attn_core.plugin import checks
from attn_sparse_mla_v4._ops.checker import check_matrix, checked_bounds, checked_indices, run
from attn_sparse_mla_v4._ops.topk.args import TopkArgs


def learned_topk(
    logits: Tensor,
    k: int,
    *,
    row_starts: Tensor | None = None,
    row_ends: Tensor | None = None,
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
        out: Is written and returned.
        backend: Pins a backend by name.

    Returns:
        int32 [T, k], relative to each row's start. A row with fewer than k candidates ends in -1.
    """
    checks.check_tensor("logits", logits, checks.FLOATS, None)
    check_matrix("logits", logits)
    rows, columns = logits.shape
    bounds = checked_bounds(row_starts, row_ends, (rows,), columns, "logits", logits)
    out = checked_indices(out, rows, k, "logits", logits)
    run(TopkArgs(logits, bounds[0], bounds[1], out), backend, out.numel())
    return out
