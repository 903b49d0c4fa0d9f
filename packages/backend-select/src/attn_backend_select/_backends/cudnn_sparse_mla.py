"""The backward of DeepSeek's sparse attention in the distribution nvidia-cudnn-frontend."""

import torch
from cudnn.deepseek_sparse_attention import DSA
from torch import Tensor
from torch.nn.functional import pad

from attn_backend_select._backends import _layout
from attn_core import SparseMlaBackwardArgs
from attn_core.plugin import custom_op

_TILE = 64  # of heads and of indices


def _gradients(call: SparseMlaBackwardArgs, queries: slice, denominators: Tensor) -> tuple[Tensor, Tensor]:
    """The denominators already hold the sink, so the one that cuDNN demands gets no weight."""
    heads = call.q.shape[1]
    q, out, grad_out = (
        pad(x[queries], (0, 0, 0, -heads % _TILE)) if heads % _TILE else x[queries]
        for x in (call.q, call.out, call.grad_out)
    )
    lse = pad(denominators[queries], (0, -heads % _TILE), value=_layout.UNSEEN)
    indices = pad(call.indices[queries], (0, -call.indices.shape[1] % _TILE), value=-1)
    sink = lse.new_full((q.shape[1],), -_layout.UNSEEN)
    found = DSA.sparse_attention_backward_wrapper(q, call.rows, out, grad_out, lse, sink, indices, call.scale)
    return found["dq"][:, :heads], found["dkv"]


@custom_op("attn_backend_select::cudnn_sparse_mla_backward")
def backward(call: SparseMlaBackwardArgs) -> None:
    denominators = call.denominators().clamp(max=_layout.UNSEEN)
    step = _layout.MOST_ELEMENTS // ((call.q.shape[1] + _TILE) * call.q.shape[2])
    grad_rows = torch.zeros_like(call.rows, dtype=torch.float32)
    for queries in (slice(start, start + step) for start in range(0, len(call.q), step)):
        call.grad_q[queries], part = _gradients(call, queries, denominators)
        grad_rows += part
    call.grad_rows.copy_(grad_rows)
    if call.grad_sink is not None:
        call.write_grad_sink((call.out.float() * call.grad_out).sum(2))
