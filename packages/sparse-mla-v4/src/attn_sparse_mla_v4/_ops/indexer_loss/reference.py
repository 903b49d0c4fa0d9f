"""The loss's two steps in plain PyTorch and at least fp32, a run of queries at a time."""

from collections.abc import Iterator

from torch import Tensor

from attn_core.plugin import caches, custom_op
from attn_sparse_mla_v4._ops.indexer_loss.args import NO_LOGIT, SelectedArgs, SummedArgs, indices_of
from attn_sparse_mla_v4._ops.slicing import slices

_ELEMENTS = 2**24  # of a run's temporaries


def _runs(args: SelectedArgs | SummedArgs, like: Tensor) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Each with its indices, its heads and its gathered rows. `like` has the results' shape and dtype."""
    for part in slices(len(like), max(1, _ELEMENTS // (like.shape[1] * max(args.q.shape[1:])))):
        indices = indices_of(args, part)
        yield part, indices, args.q[part].to(like.dtype), caches.gather(args[1][None], indices).to(like.dtype)


@custom_op("attn_sparse_mla_v4::reference_summed_weights", any_address=True)
def summed_weights(args: SummedArgs) -> Tensor:
    out = args.empty_results()
    for part, indices, q, rows in _runs(args, out):
        out[part] = (q @ rows.mT * args.scale - args.lse[part, :, None]).exp_().sum(1).where(indices >= 0, 0)
    return out


def _backward(args: SelectedArgs, grad_logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    (grad_q, grad_keys, grad_weights), sums = args.empty_gradients(), args.weights.new_zeros(args.keys.shape)
    for part, indices, q, keys in _runs(args, grad_logits):
        products = q @ keys.mT
        passed = grad_logits[part, None].where(products > 0, 0)
        grad_weights[part], factors = (passed * products).sum(2), passed * args.weights[part, :, None]
        grad_q[part] = factors @ keys
        caches.add_rows(sums, indices, factors.mT @ q)
    return grad_q, grad_keys.copy_(sums), grad_weights


@custom_op("attn_sparse_mla_v4::reference_selected_logits", backward=_backward, saves=lambda *_: (), any_address=True)
def selected_logits(args: SelectedArgs) -> Tensor:
    out = args.empty_results()
    for part, indices, q, keys in _runs(args, out):
        out[part] = (args.weights[part, None] @ (q @ keys.mT).relu_())[:, 0].where(indices >= 0, NO_LOGIT)
    return out
