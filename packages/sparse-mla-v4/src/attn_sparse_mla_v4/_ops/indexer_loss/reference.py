"""The loss's two steps in plain PyTorch and at least fp32, a run of queries at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from attn_core.plugin import caches, custom_op
from attn_sparse_mla_v4._ops.indexer_loss.args import SelectedArgs, SummedArgs
from attn_sparse_mla_v4._ops.slicing import slices

_ELEMENTS = 2**24  # of a run's temporaries


def _runs(q: Tensor, rows: Tensor, indices: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each with its heads and its gathered rows."""
    for part in slices(len(q), max(1, _ELEMENTS // (indices.shape[1] * max(q.shape[1:])))):
        yield part, q[part].to(dtype), caches.gather(rows[None], indices[part]).to(dtype)


@custom_op("attn_sparse_mla_v4::reference_summed_weights", any_address=True)
def summed_weights(args: SummedArgs) -> Tensor:
    out = args.empty_results()
    for part, q, rows in _runs(args.q, args.rows, args.indices, out.dtype):
        out[part] = (q @ rows.mT * args.scale - args.lse[part, :, None]).exp_().sum(1)
    return out.masked_fill_(args.indices < 0, 0)


def _backward(args: SelectedArgs, grad_logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    (grad_q, grad_keys, grad_weights), sums = args.empty_gradients(), args.weights.new_zeros(args.keys.shape)
    for part, q, keys in _runs(args.q, args.keys, args.indices, sums.dtype):
        products = q @ keys.mT
        passed = grad_logits[part, None].where(products > 0, 0)
        grad_weights[part], factors = (passed * products).sum(2), passed * args.weights[part, :, None]
        grad_q[part] = factors @ keys
        caches.add_rows(sums, args.indices[part], factors.mT @ q)
    return grad_q, grad_keys.copy_(sums), grad_weights


@custom_op("attn_sparse_mla_v4::reference_selected_logits", backward=_backward, saves=lambda *_: (), any_address=True)
def selected_logits(args: SelectedArgs) -> Tensor:
    out = args.empty_results()
    for part, q, keys in _runs(args.q, args.keys, args.indices, out.dtype):
        out[part] = (args.weights[part, None] @ (q @ keys.mT).relu_())[:, 0]
    return out.masked_fill_(args.indices < 0, 0)
