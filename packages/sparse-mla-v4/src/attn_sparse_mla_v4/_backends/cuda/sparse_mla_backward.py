"""The kernels of csrc/sparse_mla/sm90/backward.cu and add_in_order.cu."""

import torch

from attn_core import SparseMlaBackwardArgs
from attn_core.plugin import custom_op
from attn_sparse_mla_v4._backends import schedule, terms
from attn_sparse_mla_v4._backends.cuda.image import call_image

_ITEM_HEADS = 64


@custom_op("attn_sparse_mla_v4::sm90_backward")
def sm90(call: SparseMlaBackwardArgs) -> None:
    (queries, heads, dim), sms = call.q.shape, schedule.multiprocessors(call.q.device)
    groups, denominators, deltas = -(-heads // _ITEM_HEADS), call.denominators(), torch.empty_like(call.lse)
    sums, of_query = call.lse.new_zeros(call.rows.shape), groups * call.indices.shape[1]
    for part in (
        terms.runs(queries, of_query * dim, max(1, sms // groups)) if call.deterministic else [slice(0, queries)]
    ):
        stored = call.q.new_empty(call.indices[part].numel(), groups, dim) if call.deterministic else None
        by_query = call.indices, call.lengths, call.out, denominators, call.grad_out, call.grad_q, deltas
        call_image(
            "attend_backward", call.q[part], call.rows, *(x[part] for x in by_query), sums, stored, call.scale, sms
        )
        if stored is not None:
            call_image("add_in_order", stored, *terms.by_row(call.indices[part], len(sums)), sums)
    # The sums' channels are in the order that backward_senders.cuh gives.
    call.grad_rows.unflatten(1, (-1, 4, 4, 2)).copy_(sums.unflatten(1, (-1, 4, 4, 2)).transpose(2, 3))
    call.write_grad_sink(deltas)
