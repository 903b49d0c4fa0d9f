"""The portable backend of the ops for training. Triton is imported at the first launch.

Each backward stores its factors for a run of queries, and then multiplies them by the rows and by the heads.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_core import SparseMlaBackwardArgs
from attn_core.plugin import caches, custom_op
from attn_sparse_mla_v4._backends import terms
from attn_sparse_mla_v4._ops.indexer_loss.args import SelectedArgs, SummedArgs

_KEYS = 128  # to which a selection is padded


def _kernels() -> Any:
    from attn_sparse_mla_v4._backends.triton.kernels import gathered

    return gathered


def _strided(x: Tensor | None) -> tuple[object, ...]:
    return (None, 0, 0) if x is None else (x, *x.stride()[:-1])


def _head_tile(heads: int) -> int:
    return 16 if heads <= 16 else 32 if heads <= 32 else 64


class Run(NamedTuple):
    """Some queries, with their padded selections."""

    queries: slice
    indices: Tensor
    lengths: Tensor

    def factors(self, q: Tensor) -> Tensor:
        return q.new_empty(len(self.indices), q.shape[1], self.indices.shape[1])


def _padded(x: Tensor, value: int) -> Tensor:
    return torch.nn.functional.pad(x, (0, -x.shape[1] % _KEYS), value=value).contiguous()


def _runs(indices: Tensor, lengths: Tensor, elements: int) -> Iterator[Run]:
    """`elements` of two bytes are kept for each selected row."""
    indices = _padded(indices, -1)
    for part in terms.runs(len(indices), elements * indices.shape[1]):
        yield Run(part, indices[part], lengths[part])


def _blocks(dim: int, most: int) -> Iterator[tuple[int, dict[str, int]]]:
    """The first channel and the cut of a launch. The rotary channels beyond the values get their own."""
    values = min(dim, caches.VALUE_DIM)
    yield 0, {"PARTS": values // min(values, most), "CHANNELS": min(values, most)}
    if dim > values:
        yield values, {"PARTS": 1, "CHANNELS": dim - values}


def _mix_rows(run: Run, factors: Tensor, rows: Tensor, out: Tensor) -> None:
    (queries, heads, width), tile = factors.shape, _head_tile(factors.shape[1])
    for first, cut in _blocks(rows.shape[1], 256):
        _kernels().mix_rows[queries * cut["PARTS"], -(-heads // tile)](
            factors,
            *_strided(rows[:, first:]),
            run.indices,
            run.lengths,
            *_strided(out[..., first:]),
            heads,
            width,
            **cut,
            HEADS=tile,
            KEYS=32,
            num_warps=8 if tile * cut["CHANNELS"] > 2**13 else 4,
            num_stages=4,
        )


def _mix_heads(
    run: Run,
    sums: Tensor,
    deterministic: bool,
    factors: Tensor,
    x: Tensor,
    more: Tensor | None = None,
    y: Tensor | None = None,
) -> None:
    """Adds to the selected rows of `sums`. In a fixed order, the terms are first stored, and then listed by row."""
    (queries, heads, width), dim = factors.shape, sums.shape[1]
    out = x.new_empty(queries * width, dim) if deterministic else sums
    for first, cut in _blocks(dim, 128):
        _kernels().mix_heads[(queries * width // _KEYS * cut["PARTS"],)](
            factors,
            *_strided(x[..., first:]),
            more,
            *_strided(None if first else y),
            run.indices,
            run.lengths,
            *_strided(out[:, first:]),
            heads,
            width,
            IS_ADDED=not deterministic,
            **cut,
            HEADS=min(_head_tile(heads), 32),
            KEYS=_KEYS,
            num_warps=cut["CHANNELS"] // 16,
            num_stages=2,
        )
    if deterministic:
        order, starts = terms.by_row(run.indices, len(sums))
        channels = min(dim, caches.VALUE_DIM)
        _kernels().add_in_order[len(sums), -(-dim // channels)](
            out, order, starts, sums, DIM=dim, CHANNELS=channels, TERMS=8
        )


@custom_op("attn_sparse_mla_v4::triton_backward")
def sparse_mla_backward(call: SparseMlaBackwardArgs) -> None:
    (queries, heads, dim), tile = call.q.shape, _head_tile(call.q.shape[1])
    denominators, deltas = call.denominators(), torch.empty_like(call.lse)
    _kernels().row_sums[(queries * -(-heads // 8),)](
        *_strided(call.out), *_strided(call.grad_out), deltas, heads, DIM=caches.VALUE_DIM, HEADS=8
    )
    sums = torch.zeros_like(call.rows, dtype=torch.float32, memory_format=torch.contiguous_format)
    for run in _runs(call.indices, call.lengths, 2 * heads + dim * call.deterministic):
        q, grad_out, width = call.q[run.queries], call.grad_out[run.queries], run.indices.shape[1]
        weights, grad_scores = run.factors(q), run.factors(q)
        _kernels().attention_factors[len(q) * width // _KEYS, -(-heads // tile)](
            *_strided(q),
            *_strided(grad_out),
            *_strided(call.rows),
            run.indices,
            run.lengths,
            denominators[run.queries],
            deltas[run.queries],
            weights,
            grad_scores,
            call.scale,
            heads,
            width,
            DIM=dim,
            HEADS=tile,
            KEYS=_KEYS,
            num_warps=8,
            num_stages=3,
        )
        _mix_rows(run, grad_scores, call.rows, call.grad_q[run.queries])
        _mix_heads(run, sums, call.deterministic, grad_scores, q, weights, grad_out)
    call.grad_rows.copy_(sums)
    call.write_grad_sink(deltas)


def _head_sums(q: Tensor, rows: Tensor, indices: Tensor, of_heads: Tensor, scale: float | None) -> Tensor:
    (queries, heads, dim), width, out = q.shape, indices.shape[1], of_heads.new_empty(indices.shape)
    _kernels().head_sums[(queries * -(-width // _KEYS),)](
        *_strided(q),
        *_strided(rows),
        indices,
        of_heads,
        out,
        scale or 0.0,
        heads,
        width,
        IS_SOFTMAX=scale is not None,
        DIM=dim,
        HEADS=_head_tile(heads),
        KEYS=_KEYS,
        num_warps=8,
        num_stages=3,
    )
    return out


@custom_op("attn_sparse_mla_v4::triton_summed_weights")
def summed_weights(args: SummedArgs) -> Tensor:
    return _head_sums(*args)


def _selected_logits_backward(args: SelectedArgs, grad_logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    (_, heads, dim), tile, indices = args.q.shape, _head_tile(args.q.shape[1]), args.indices
    (grad_q, grad_keys, grad_weights), sums = (
        args.empty_gradients(),
        args.keys.new_zeros(args.keys.shape, dtype=torch.float32),
    )
    lengths = (torch.arange(1, indices.shape[1] + 1, device=indices.device) * (indices >= 0)).amax(1).int()
    grad_logits = _padded(grad_logits, 0)
    for run in _runs(indices, lengths, heads + dim * args.deterministic):
        factors = run.factors(q := args.q[run.queries])
        _kernels().logit_factors[(len(q) * -(-heads // tile),)](
            *_strided(q),
            *_strided(args.keys),
            run.indices,
            run.lengths,
            args.weights[run.queries],
            grad_logits[run.queries],
            factors,
            grad_weights[run.queries],
            heads,
            run.indices.shape[1],
            DIM=dim,
            HEADS=tile,
            KEYS=_KEYS,
            num_warps=8,
            num_stages=2,
        )
        _mix_rows(run, factors, args.keys, grad_q[run.queries])
        _mix_heads(run, sums, args.deterministic, factors, q)
    return grad_q, grad_keys.copy_(sums), grad_weights


@custom_op("attn_sparse_mla_v4::triton_selected_logits", backward=_selected_logits_backward, saves=lambda *_: ())
def selected_logits(args: SelectedArgs) -> Tensor:
    return _head_sums(args.q, args.keys, args.indices, args.weights, None)
