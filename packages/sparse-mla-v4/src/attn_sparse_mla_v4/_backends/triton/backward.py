"""The portable backward of sparse MLA.

It stores P and dS for a run of queries, and then multiplies them by the rows and by the heads.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_core import SparseMlaBackwardArgs
from attn_core.plugin import caches, custom_op
from attn_sparse_mla_v4._backends import terms
from attn_sparse_mla_v4._backends.triton import tuning
from attn_sparse_mla_v4._backends.triton.gathered import add_in_order, head_tile, strided

_KEYS = 128  # to which a selection is padded


def _kernels() -> Any:
    from attn_sparse_mla_v4._backends.triton.kernels import backward

    return backward


class Run(NamedTuple):
    """Some queries, with their padded selections and their factors."""

    q: Tensor
    grad_out: Tensor
    indices: Tensor
    lengths: Tensor
    weights: Tensor
    grad_scores: Tensor


def _blocks(dim: int) -> Iterator[tuple[int, dict[str, int]]]:
    """The first channel and the cut of a launch. The rotary channels beyond the values get their own."""
    yield 0, {"PARTS": caches.VALUE_DIM // 128, "CHANNELS": 128}
    if dim > caches.VALUE_DIM:
        yield caches.VALUE_DIM, {"PARTS": 1, "CHANNELS": dim - caches.VALUE_DIM}


def _find_factors(run: Run, rows: Tensor, denominators: Tensor, deltas: Tensor, scale: float) -> None:
    (queries, heads, width), tile = run.weights.shape, head_tile(run.q.shape[1])
    _kernels().attention_factors[queries * width // _KEYS, -(-heads // tile)](
        *strided(run.q),
        *strided(run.grad_out),
        *strided(rows),
        run.indices,
        run.lengths,
        denominators,
        deltas,
        run.weights,
        run.grad_scores,
        scale,
        heads,
        width,
        DIM=rows.shape[1],
        HEADS=tile,
        KEYS=_KEYS,
        num_warps=tuning.warps(rows.device),
        num_stages=3,
    )


def _write_grad_q(run: Run, rows: Tensor, grad_q: Tensor) -> None:
    (queries, heads, width), tile = run.weights.shape, head_tile(run.q.shape[1])
    for first, cut in _blocks(rows.shape[1]):
        _kernels().mix_rows[queries * cut["PARTS"], -(-heads // tile)](
            run.grad_scores,
            *strided(rows[:, first:]),
            run.indices,
            run.lengths,
            *strided(grad_q[..., first:]),
            heads,
            width,
            **cut,
            HEADS=tile,
            KEYS=64,
            num_warps=4,
            num_stages=3,
        )


def _add_grad_rows(run: Run, sums: Tensor, deterministic: bool) -> None:
    (queries, heads, width), dim = run.weights.shape, sums.shape[1]
    out = run.q.new_empty(queries * width, dim) if deterministic else sums
    for first, cut in _blocks(dim):
        _kernels().mix_heads[(queries * width // _KEYS * cut["PARTS"],)](
            run.grad_scores,
            *strided(run.q[..., first:]),
            run.weights,
            *strided(None if first else run.grad_out),
            run.indices,
            run.lengths,
            *strided(out[:, first:]),
            heads,
            width,
            IS_ADDED=not deterministic,
            **cut,
            HEADS=min(head_tile(heads), 32),
            KEYS=_KEYS,
            num_warps=cut["CHANNELS"] // 16,
            num_stages=2,
        )
    if deterministic:
        add_in_order(out, run.indices, sums)


@custom_op("attn_sparse_mla_v4::triton_backward")
def sparse_mla_backward(call: SparseMlaBackwardArgs) -> None:
    (queries, heads, dim), denominators, deltas = call.q.shape, call.denominators(), torch.empty_like(call.lse)
    _kernels().row_sums[(queries * -(-heads // 8),)](
        *strided(call.out), *strided(call.grad_out), deltas, heads, DIM=caches.VALUE_DIM, HEADS=8
    )
    sums = call.lse.new_zeros(call.rows.shape)
    indices = torch.nn.functional.pad(call.indices, (0, -call.indices.shape[1] % _KEYS), value=-1)
    for part in terms.runs(queries, (2 * heads + dim * call.deterministic) * indices.shape[1]):
        factors = call.q.new_empty(2, part.stop - part.start, heads, indices.shape[1])
        run = Run(call.q[part], call.grad_out[part], indices[part], call.lengths[part], *factors)
        _find_factors(run, call.rows, denominators[part], deltas[part], call.scale)
        _write_grad_q(run, call.rows, call.grad_q[part])
        _add_grad_rows(run, sums, call.deterministic)
    call.grad_rows.copy_(sums)
    call.write_grad_sink(deltas)
