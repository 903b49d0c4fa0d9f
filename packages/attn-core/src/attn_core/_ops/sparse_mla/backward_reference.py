"""The backward of `sparse_mla` in plain PyTorch and at least fp32, a run of queries at a time."""

import torch

from attn_core._ops import softmax
from attn_core._ops.sparse_mla.backward_args import SparseMlaBackwardArgs
from attn_core.plugin import caches, custom_op
from attn_core.plugin.softmax import working_dtype


@custom_op("attn_core::sparse_mla_backward_reference", any_address=True)
def backward(call: SparseMlaBackwardArgs) -> None:
    (queries, heads, dim), values, dtype = call.q.shape, call.out.shape[2], working_dtype(call.q)
    sums, denominators = torch.zeros_like(call.rows, dtype=dtype), call.denominators()
    deltas = torch.empty_like(denominators, dtype=dtype)
    for part in softmax.chunks(queries, (call.indices.shape[1] + heads) * max(heads, dim)):
        q, out, grad_out, indices = (
            *(x[part].to(dtype) for x in (call.q, call.out, call.grad_out)),
            call.indices[part],
        )
        keys = caches.gather(call.rows[None], indices).to(dtype)
        weights = (q @ keys.mT * call.scale - denominators[part, :, None]).exp_().where(indices[:, None] >= 0, 0)
        deltas[part] = (out * grad_out).sum(2)
        grad_scores = weights * (grad_out @ keys[..., :values].mT - deltas[part, :, None]) * call.scale
        call.grad_q[part] = grad_scores @ keys
        of_keys = grad_scores.mT @ q
        of_keys[..., :values] += weights.mT @ grad_out
        caches.add_rows(sums, indices, of_keys)
    call.grad_rows.copy_(sums)
    call.write_grad_sink(deltas)
