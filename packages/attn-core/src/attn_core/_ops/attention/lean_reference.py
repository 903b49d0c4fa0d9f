"""`attention` in plain PyTorch and at least fp32, a run of queries at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from attn_core._ops import softmax
from attn_core.plugin import custom_op
from attn_core.plugin.softmax import working_dtype


class Masked(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    left: int
    right: int
    scale: float

    def empty_results(self) -> tuple[Tensor, Tensor]:
        return softmax.nothing_seen(self.q, self.v)

    def empty_gradients(self) -> tuple[Tensor, ...]:
        return tuple(x.new_empty(x.shape) for x in (self.q, self.k, self.v))


def _runs(args: Masked) -> Iterator[tuple[slice, Tensor]]:
    """Each run of queries with the keys that it sees, broadcastable to [B, Hkv, H / Hkv, run, Sk]."""
    q, k, _, mask, left, right, _ = args
    (batch, queries, heads, _), keys = q.shape, k.shape[1]
    if q.numel() == 0 or keys == 0:
        return
    for run in softmax.chunks(queries, batch * heads * keys):
        position = torch.arange(run.start, run.stop, device=q.device) + keys - queries
        ahead = torch.arange(keys, device=q.device) - position[:, None]
        visible = ahead <= (right if right >= 0 else queries)
        if left >= 0:
            visible &= ahead >= -left
        yield run, visible if mask is None else visible & mask[:, :, run].unflatten(1, (k.shape[2], -1))


def _by_kv_head(x: Tensor, k: Tensor) -> Tensor:
    """[B, S, heads, D] as [B, Hkv, heads / Hkv, S, D], widened."""
    return x.transpose(1, 2).unflatten(1, (k.shape[2], x.shape[2] // k.shape[2])).to(working_dtype(x))


def _tokens_first(x: Tensor) -> Tensor:
    return x.flatten(1, 2).transpose(1, 2)


def _backward(args: Masked, grad_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v, *_, scale = args
    grad_q = q.new_zeros(q.shape)
    grad_k, grad_v = (x.new_zeros(x.shape, dtype=working_dtype(x)) for x in (k, v))
    for run, visible in _runs(args):
        run_grad, run_q, keys, values = (_by_kv_head(x, k) for x in (grad_out[:, run], q[:, run], k, v))
        dq, dk, dv = softmax.attend_backward(run_grad, run_q, keys, values, visible, scale)
        grad_q[:, run] = _tokens_first(dq)
        grad_k += dk.sum(2).transpose(1, 2)
        grad_v += dv.sum(2).transpose(1, 2)
    return grad_q, grad_k.to(k.dtype), grad_v.to(v.dtype)


@custom_op("attn_core::attention_reference", backward=_backward, saves=lambda *_: ())
def forward(args: Masked) -> tuple[Tensor, Tensor]:
    q, k, v, *_, scale = args
    out, lse = softmax.nothing_seen(q, v)
    for run, visible in _runs(args):
        run_out, run_lse = softmax.attend(
            _by_kv_head(q[:, run], k), _by_kv_head(k, k), _by_kv_head(v, k), visible, scale
        )
        out[:, run], lse[:, run] = _tokens_first(run_out), _tokens_first(run_lse)
    return out, lse
