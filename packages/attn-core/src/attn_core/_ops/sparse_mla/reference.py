"""`sparse_mla` in plain PyTorch and at least fp32, a run of queries at a time."""

import time

import torch
from torch import Tensor

from attn_core._ops import softmax
from attn_core._ops.sparse_mla import layouts
from attn_core._ops.sparse_mla.call import MlaCall, mla_op
from attn_core._ops.sparse_mla.options import VALUE_DIM

OUTPUT_BLOCK, OUTPUT_FLOOR = 128, 1e-10


def rotated(x: Tensor, positions: Tensor, cos_sin: Tensor, *, inverse: bool = False) -> Tensor:
    """x is [T, H, D]. Rows whose position is outside the table are left as they are."""
    inside = (positions >= 0) & (positions < len(cos_sin))
    cos, sin = cos_sin[positions * inside, None].chunk(2, dim=2)
    sin = -sin if inverse else sin
    plain, rotary = x.split([x.shape[2] - cos_sin.shape[1], cos_sin.shape[1]], dim=2)
    a, b = rotary[..., 0::2], rotary[..., 1::2]
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], dim=3).flatten(2)
    return torch.cat([plain, turned.where(inside[:, None, None], rotary)], dim=2)


def _queries(call: MlaCall, rows: slice) -> Tensor:
    q = call.q[rows].to(softmax.working_dtype(call.q))
    if call.q_positions is None or call.q_cos_sin is None:
        return q
    positions = call.q_positions[rows]
    normalised = q * (q.square().mean(2, keepdim=True) + call.q_eps).rsqrt()
    is_raw = (positions >= 0) & (positions < len(call.q_cos_sin))
    return rotated(normalised, positions, call.q_cos_sin).where(is_raw[:, None, None], q)


def selected(call: MlaCall, rows: slice, q: Tensor) -> tuple[Tensor, Tensor]:
    """The rows [T, M, D] of all pools and which of them count. The others, and one spare, are zeros."""
    keys, valid = [q.new_zeros(len(q), 1, q.shape[2])], [q.new_zeros(len(q), 1, dtype=torch.bool)]
    for cache, indices, lengths in call.pools():
        if not cache.numel():
            continue
        slots = indices[rows].long()
        counts = (slots >= 0) & (slots < cache.shape[0] * cache.shape[1])
        if lengths is not None:
            counts &= torch.arange(slots.shape[1], device=q.device) < lengths.flatten()[rows, None]
        keys.append(layouts.read_rows(cache, slots * counts).to(q.dtype).masked_fill_(~counts[..., None], 0))
        valid.append(counts)
    return torch.cat(keys, dim=1), torch.cat(valid, dim=1)


def _attend(call: MlaCall, rows: slice) -> None:
    q = _queries(call, rows)
    keys, valid = selected(call, rows, q)
    logits = (q @ keys.mT).mul_(call.scale).masked_fill_(~valid[:, None], -torch.inf)
    top = logits.amax(2)
    weights = logits.sub_(top.clamp(min=torch.finfo(top.dtype).min)[..., None]).exp_()
    total = weights.sum(2)
    lse = top + total.log()
    out = weights @ keys[..., :VALUE_DIM] / total.clamp(min=1)[..., None]
    if call.sink is not None:
        out *= (lse - call.sink).sigmoid().where(total != 0, 0)[..., None]

    for destination, result in ((call.out, out), (call.lse, lse), (call.max_logits, top)):
        if destination is not None:
            destination[rows] = result
    if call.o_values is not None and call.o_scales is not None:
        if call.o_positions is not None and call.o_cos_sin is not None:
            out = rotated(out, call.o_positions[rows], call.o_cos_sin, inverse=True)
        codes, exponents = layouts.to_fp8(out, OUTPUT_BLOCK, OUTPUT_FLOOR)
        call.o_values[rows] = codes.view(-1, *call.o_values.shape[1:])
        call.o_scales[rows] = exponents.view(torch.int32).view(-1, *call.o_scales.shape[1:])


def _await_all(call: MlaCall, flags: Tensor, status: Tensor) -> None:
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


def raise_output_flags(call: MlaCall) -> None:
    """All at once, for backends that do not signal row by row."""
    if call.o_ready is not None:
        call.o_ready[: 2 * len(call.q)] = 1 if call.status is None else call.status == 0


@mla_op("attn_core::sparse_mla_reference")
def forward(call: MlaCall) -> None:
    if call.q_ready is not None and call.status is not None:
        _await_all(call, call.q_ready, call.status)
    queries, heads, dim = call.q.shape
    per_row = (1 + sum(indices.shape[1] for _, indices, _ in call.pools())) * max(heads, dim) + heads * dim
    with torch.no_grad(), softmax.full_precision(call.q):
        for rows in softmax.chunks(queries, softmax.CHUNK_ELEMENTS if call.batch_invariant else per_row):
            _attend(call, rows)
    raise_output_flags(call)
