"""`sparse_mla` in plain PyTorch and at least fp32, a run of queries at a time."""

import time

import torch

from attn_core._ops import softmax
from attn_core._ops.sparse_mla.args import SparseMlaArgs
from attn_core.plugin import caches, custom_op
from attn_core.plugin.softmax import working_dtype


def prepared_queries(call: SparseMlaArgs, rows: slice) -> torch.Tensor:
    q = call.q[rows].to(working_dtype(call.q))
    if call.q_positions is None or call.q_cos_sin is None:
        return q
    positions = call.q_positions[rows]
    normalised = q * (q.square().mean(2, keepdim=True) + call.q_eps).rsqrt() if call.q_norm else q
    return caches.rotated(normalised, positions, call.q_cos_sin).where(positions[:, None, None] >= 0, q)


def _attend(call: SparseMlaArgs, rows: slice) -> None:
    q = prepared_queries(call, rows)
    keys, valid = call.selected(rows, q)
    logits = (q @ keys.mT).mul_(call.scale).masked_fill_(~valid[:, None], -torch.inf)
    top = logits.amax(2)
    weights = logits.sub_(top.clamp(min=torch.finfo(top.dtype).min)[..., None]).exp_()
    total = weights.sum(2)
    lse = top + total.log()
    out = weights @ keys[..., : caches.VALUE_DIM] / total.clamp(min=1)[..., None]
    if call.sink is not None:
        out *= (lse - call.sink).sigmoid().where(total != 0, 0)[..., None]

    for destination, result in ((call.out, out), (call.lse, lse), (call.max_logits, top)):
        if destination is not None:
            destination[rows] = result
    if call.o_values is not None and call.o_scales is not None:
        if call.o_positions is not None and call.o_cos_sin is not None:
            out = caches.rotated(out, call.o_positions[rows], call.o_cos_sin, inverse=True)
        codes, exponents = caches.to_fp8(out, call.o_block, caches.OUTPUT_FLOOR)
        call.o_values[rows] = codes.view(-1, *call.o_values.shape[1:])
        call.o_scales[rows] = exponents.view(torch.int32).view(-1, *call.o_scales.shape[1:])


def _await_all(call: SparseMlaArgs, flags: torch.Tensor, status: torch.Tensor) -> None:
    """Polls from the host."""
    rows = len(call.q)
    first, last = call.ready_rows // call.rows_per_flag, (rows - 1) // call.rows_per_flag + 1
    deadline = time.monotonic() + call.timeout
    while call.ready_rows < rows and not status.item() and len(late := (flags[first:last] == 0).nonzero()):
        if progress := int(late[0]):
            first, deadline = first + progress, time.monotonic() + call.timeout
        elif time.monotonic() > deadline:
            status.fill_(first + 1)
        time.sleep(1e-4)


@custom_op("attn_core::sparse_mla_reference")
def forward(call: SparseMlaArgs) -> None:
    if call.q_ready is not None and call.status is not None:
        _await_all(call, call.q_ready, call.status)
    queries, heads, dim = call.q.shape
    per_row = (1 + sum(pool.indices.shape[1] for pool in call.pools())) * max(heads, dim) + heads * dim
    for rows in softmax.chunks(queries, softmax.CHUNK_ELEMENTS if call.batch_invariant else per_row):
        _attend(call, rows)
    call.raise_output_flags()
