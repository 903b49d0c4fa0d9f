"""The public function."""

import torch
from torch import Tensor

from attn_core._ops import checks
from attn_core._ops.sparse_mla.arguments import check_count, check_shape, check_writable
from attn_core.plugin import Op, resolve
from attn_sparse_mla_v4.stages.arguments import check_beside, check_matrix, checked_bounds

OP = Op(
    name="learned_topk",
    dims={},
    features=("k_above_2048",),
    reference="attn_sparse_mla_v4.stages.topk.reference:forward",
    cases="attn_sparse_mla_v4.stages.topk.cases:SCENARIOS",
    differentiable=False,
    auxiliary=True,
)


def checked_out(out: Tensor | None, rows: int, k: int, first_name: str, first: Tensor) -> Tensor:
    check_count("k", k, 0)
    if out is None:
        return first.new_empty(rows, k, dtype=torch.int32)
    check_beside("out", out, torch.int32, first_name, first)
    check_shape("out", out, (rows, k), "[T, k]")
    check_matrix("out", out)
    check_writable("out", out)
    return out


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
    out = checked_out(out, rows, k, "logits", logits)

    logits = logits.detach()
    forward = resolve(OP.name, (logits,), (), OP.features_used(bool(k > 2048)), backend)
    if out.numel():
        forward(logits, *bounds, out)
    return out
