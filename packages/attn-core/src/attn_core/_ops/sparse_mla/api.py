"""The `sparse_mla` op: latent attention over the cache rows that each query selects."""

import operator
from typing import Any

import torch

from attn_core._dispatch.choice import resolve
from attn_core._ops.sparse_mla import autograd
from attn_core._ops.sparse_mla.args import SparseMlaArgs
from attn_core._ops.sparse_mla.checker import Checker
from attn_core._ops.sparse_mla.options import Fp8Output, KVPool, QueryRope, Signals
from attn_core.plugin import caches, checks


def _check_contents(call: SparseMlaArgs) -> None:
    if call.q_ready is not None or not checks.can_read(call.q):
        return
    for name, (cache, indices, lengths, _) in zip(("kv", "extra_kv"), call.pools(), strict=False):
        used: torch.Tensor | bool = True
        if lengths is not None:
            checks.check_range(f"{name}.lengths", lengths.flatten(), 0, indices.shape[1])
            used = torch.arange(indices.shape[1], device=indices.device) < lengths.reshape(-1, 1)
        checks.check_range(f"{name}.indices", indices, -1, cache.shape[0] * cache.shape[1] - 1, used)
    rotations = {"q_rope": (call.q_positions, call.q_cos_sin), "fp8_out": (call.o_positions, call.o_cos_sin)}
    for name, (positions, table) in rotations.items():
        if positions is not None and table is not None:
            checks.check_range(f"{name}.positions", positions.clamp(min=-1), -1, len(table) - 1)


def _check_tables(call: SparseMlaArgs) -> None:
    widths = [operator.index(table.shape[1]) for table in (call.q_cos_sin, call.o_cos_sin) if table is not None]
    if len(widths) == 2 and widths[0] != widths[1]:
        raise ValueError(f"fp8_out.cos_sin has {widths[1]} columns; it takes the {widths[0]} of q_rope.cos_sin")


def _launch(call: SparseMlaArgs, backend: str | None) -> None:
    forward = resolve(call, backend)
    if call.q.numel():
        forward(call)


def sparse_mla(
    q: torch.Tensor,
    kv: KVPool,
    extra_kv: KVPool | None = None,
    *,
    scale: float | None = None,
    sink: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    q_rope: QueryRope | None = None,
    fp8_out: Fp8Output | None = None,
    signals: Signals | None = None,
    max_sms: int | None = None,
    batch_invariant: bool = False,
    deterministic: bool = False,
    return_lse: bool = False,
    return_max_logits: bool = False,
    backend: str | None = None,
) -> Any:
    """Attention in which all heads of a query see the cache rows that it selects. It serves prefill and decode.

    A row is the key, and its first 512 channels are the value. q, unquantised caches and the sink get gradients.

    Args:
        q: [T, H, D] or [B, S, H, D].
        kv: the cache and each query's selection.
        extra_kv: a second one, under the same softmax. Its layout, page size and width are its own.
        scale: multiplies the scores; by default D ** -0.5.
        sink: fp32 [H], a logit that joins each head's softmax unscaled and brings no value.
        out: is written and returned, instead of a new tensor.
        q_rope: rotate q first, by default after a norm.
        fp8_out: also, or only, store the output rotated back and quantised.
        signals: wait for queries, and announce results, through flags in device memory.
        max_sms: occupy at most so many SMs, and leave the others to concurrent kernels.
        batch_invariant: make a query's bits independent of the other queries. Small batches are then slower.
        deterministic: make the gradients repeat bit for bit, as PyTorch's deterministic mode also does.
        return_lse: also return the natural log of each softmax's denominator, without the sink, fp32 [..., H].
        return_max_logits: also return each head's largest scaled score, after the lse if both are asked for.
        backend: the implementation to use; by default the best that accepts the call.

    Returns:
        [..., H, min(D, 512)] in q's dtype, or None if only `fp8_out` is wanted; a tuple if more is returned.
        A query that sees nothing gives 0, with an lse and a largest score of -inf.
    """
    has_signals = signals is not None
    signals = Signals() if signals is None else signals
    checks.check_type("signals", signals, Signals)
    flags = {"batch_invariant": batch_invariant, "return_lse": return_lse, "return_max_logits": return_max_logits}
    for name, flag in (*flags.items(), ("deterministic", deterministic)):
        checks.check_flag(name, flag)

    checked = Checker(q, in_place=signals.q_ready is not None)
    cache, indices, lengths, layout = checked.pool("kv", kv)
    extra = (None, None, None, "") if extra_kv is None else checked.pool("extra_kv", extra_kv)
    extra_cache, extra_indices, extra_lengths, extra_layout = extra
    q_positions, q_cos_sin = (None, None) if q_rope is None else checked.q_rope(q_rope)
    o_positions, o_cos_sin = (None, None) if fp8_out is None else checked.fp8_out(fp8_out)
    q_ready, o_ready, status = checked.signals(signals) if has_signals else (None, None, None)
    inputs = {
        "q": q,
        "kv.cache": kv.cache,
        "extra_kv.cache": None if extra_kv is None else extra_kv.cache,
        "sink": sink,
    }
    learner = autograd.learner(inputs)
    if out is None and not learner and (fp8_out is None or fp8_out.keep_out):
        out = q.new_empty(checked.out_shape)
    lse = q.new_empty(checked.q.shape[:2], dtype=torch.float32) if return_lse else None
    max_logits = q.new_empty(checked.q.shape[:2], dtype=torch.float32) if return_max_logits else None

    call = SparseMlaArgs(
        q=checked.q,
        cache=cache,
        indices=indices,
        lengths=lengths,
        extra_cache=extra_cache,
        extra_indices=extra_indices,
        extra_lengths=extra_lengths,
        sink=None if sink is None else checked.sink(sink),
        q_positions=q_positions,
        q_cos_sin=q_cos_sin,
        o_positions=o_positions,
        o_cos_sin=o_cos_sin,
        q_ready=q_ready,
        out=None if out is None else checked.out(out),
        lse=lse,
        max_logits=max_logits,
        o_values=None if fp8_out is None else fp8_out.values,
        o_scales=None if fp8_out is None else fp8_out.scales,
        o_ready=o_ready,
        status=status,
        scale=checks.checked_scale(scale, operator.index(q.shape[-1])),
        q_eps=0.0 if q_rope is None else float(q_rope.eps),
        timeout=float(signals.timeout),
        rows_per_flag=int(signals.rows_per_flag),
        ready_rows=int(signals.ready_rows),
        max_sms=checks.checked_max_sms(max_sms),
        batch_invariant=batch_invariant,
        layout=layout,
        extra_layout=extra_layout,
        q_norm=q_rope is None or q_rope.norm,
        o_block=caches.OUTPUT_BLOCK if fp8_out is None else int(fp8_out.block),
    )
    _check_tables(call)
    if checks.checks_contents():
        _check_contents(call)
    if learner:
        autograd.check_options(learner, call)
        result, *both = autograd.recorded(call, backend, deterministic)
        out = result.view(checked.out_shape)
        lse, max_logits = (
            x.float() if is_wanted else None for x, is_wanted in zip(both, (return_lse, return_max_logits), strict=True)
        )
    else:
        _launch(call, backend)
    statistics = [x.view(q.shape[:-1]) for x in (lse, max_logits) if x is not None]
    return (out, *statistics) if statistics else out
