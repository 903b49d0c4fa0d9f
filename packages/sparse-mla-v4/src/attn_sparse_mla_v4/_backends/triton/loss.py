"""The portable backend of the steps of the indexer's loss."""

from typing import Any

from torch import Tensor

from attn_core.plugin import custom_op
from attn_sparse_mla_v4._backends import terms
from attn_sparse_mla_v4._backends.triton import tuning
from attn_sparse_mla_v4._backends.triton.gathered import add_in_order, head_tile, strided
from attn_sparse_mla_v4._ops.indexer_loss.args import NO_LOGIT, SelectedArgs, SummedArgs

_SCORED_KEYS, _DIFFERENTIATED_KEYS = 128, 64  # of a tile
_SHARING_HEADS = 128  # of neighbouring queries with ranges, that take a tile of keys together
_RUN = 128  # queries whose terms of a key's gradient one program sums


def _kernels() -> Any:
    from attn_sparse_mla_v4._backends.triton.kernels import loss

    return loss


def _head_sums(args: SelectedArgs | SummedArgs, rows: Tensor, of_heads: Tensor, scale: float | None) -> Tensor:
    (queries, heads, dim), out = args.q.shape, args.empty_results()
    tile, width = head_tile(heads), out.shape[1]
    together = _SHARING_HEADS // tile if args.indices is None else 1
    _kernels().head_sums[(-(-queries // together) * -(-width // _SCORED_KEYS),)](
        *strided(args.q),
        *strided(rows),
        args.indices,
        args.ranges,
        of_heads,
        out,
        scale or 0.0,
        NO_LOGIT if scale is None else 0.0,
        queries,
        heads,
        width,
        dim,
        IS_SOFTMAX=scale is not None,
        QUERIES=together,
        HEADS=tile,
        KEYS=_SCORED_KEYS,
        num_warps=tuning.warps(args.q.device),
        num_stages=3,
    )
    return out


@custom_op("attn_sparse_mla_v4::triton_summed_weights")
def summed_weights(args: SummedArgs) -> Tensor:
    return _head_sums(args, args.rows, args.lse, args.scale)


def _key_gradients(args: SelectedArgs, grad_logits: Tensor) -> Tensor:
    (queries, heads, dim), width = args.q.shape, len(args.keys)
    parts = args.weights.new_empty(-(-queries // _RUN), width, dim)
    _kernels().key_gradients[(len(parts) * -(-width // _DIFFERENTIATED_KEYS),)](
        *strided(args.q),
        *strided(args.keys),
        args.ranges,
        args.weights,
        grad_logits,
        parts,
        queries,
        heads,
        width,
        DIM=dim,
        HEADS=head_tile(heads),
        QUERIES=_RUN,
        KEYS=_DIFFERENTIATED_KEYS,
        num_warps=tuning.warps(args.q.device),
        num_stages=3,
    )
    return parts.sum(0)


def _backward(args: SelectedArgs, grad_logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    (queries, heads, dim), width, grad_logits = args.q.shape, grad_logits.shape[1], grad_logits.contiguous()
    (grad_q, grad_keys, grad_weights), tile = args.empty_gradients(), head_tile(heads)
    groups = -(-heads // tile)

    def launch(part: slice, into: Tensor | None, is_added: bool) -> None:
        _kernels().query_gradients[((part.stop - part.start) * groups,)](
            *strided(args.q[part]),
            *strided(args.keys),
            *(x if x is None else x[part] for x in (args.indices, args.ranges)),
            *(x[part] for x in (args.weights, grad_logits, grad_q, grad_weights)),
            into,
            heads,
            width,
            IS_ADDED=is_added,
            DIM=dim,
            HEADS=tile,
            KEYS=_DIFFERENTIATED_KEYS // (1 if into is None or is_added else 2),  # or stored terms would spill
            num_warps=tuning.warps(args.q.device),
            num_stages=3 if args.indices is None else 1,
        )

    if args.indices is None:
        launch(slice(0, queries), None, False)
        return grad_q, grad_keys.copy_(_key_gradients(args, grad_logits)), grad_weights
    sums = args.weights.new_zeros(args.keys.shape)
    if args.deterministic:
        for part in terms.runs(queries, groups * width * dim):
            launch(part, stored := args.q.new_empty((part.stop - part.start) * groups * width, dim), False)
            add_in_order(stored, args.indices[part].repeat(1, groups), sums)
    else:
        launch(slice(0, queries), sums, True)
    return grad_q, grad_keys.copy_(sums), grad_weights


@custom_op("attn_sparse_mla_v4::triton_selected_logits", backward=_backward, saves=lambda *_: ())
def selected_logits(args: SelectedArgs) -> Tensor:
    return _head_sums(args, args.keys, args.weights, None)
