"""`index_logits`: the indexer's scores."""

import torch

from attn_core.plugin import checks
from attn_sparse_mla_v4._ops.checker import check_beside, check_matrix, run
from attn_sparse_mla_v4._ops.index_logits.args import LogitsArgs, checked_operands
from attn_sparse_mla_v4._ops.index_logits.keys import IndexKeys


def index_logits(
    q: torch.Tensor,
    keys: IndexKeys,
    weights: torch.Tensor,
    *,
    q_scales: torch.Tensor | None = None,
    row_starts: torch.Tensor | None = None,
    row_ends: torch.Tensor | None = None,
    relative: bool = False,
    out: torch.Tensor | None = None,
    max_sms: int | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """For query t and key j: `scales[j] * sum over h of weights[t, h] * max(0, q[t, h] . codes[j])`. No gradients.

    Args:
        q: e4m3 [T, H, D] or [B, S, H, D]. With a block table, each index of the first axis is a request.
        keys: The keys.
        weights: fp32, with q's shape but for its last axis. Any scale of an e4m3 q belongs in them.
        q_scales: Makes q and the keys MXFP4: 128 codes in 64 bytes, and an int32 of four UE8M0 scales for each.
        row_starts: int32, one for each query. With `row_ends`, the keys that it sees; clamped to those there are.
        row_ends: Likewise.
        relative: Key j lands in column `j - row_starts[t]`, not j.
        out: fp32 [queries, any width]. Only the logits of visible keys that fit are written.
        max_sms: At most so many SMs do the work.
        backend: Pins a backend by name.

    Returns:
        `out`, or fp32 [queries, keys of a request] with -inf in all other places.
    """
    call = checked_operands(q, keys, weights, q_scales, row_starts, row_ends)
    queries = len(call.weights)
    checks.check_flag("relative", relative)
    if out is None:
        out = weights.new_full((queries, call.keys), -torch.inf)
    else:
        check_beside("out", out, torch.float32, "q", q)
        check_matrix("out", out)
        checks.check_shape("out", out, (queries, out.shape[1]), "a row for each query")
        checks.check_writable("out", out)
    run(LogitsArgs(call, out, relative, checks.checked_max_sms(max_sms)), backend, out.numel() * call.keys)
    return out
