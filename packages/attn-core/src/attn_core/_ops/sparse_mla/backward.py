"""From the tensors of a `sparse_mla` call to their gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attn_core._dispatch.choice import resolve
from attn_core._ops.sparse_mla.args import Pool
from attn_core._ops.sparse_mla.backward_args import SparseMlaBackwardArgs
from attn_core.plugin import aligned


def _joined(pools: Sequence[Pool]) -> tuple[Tensor, Tensor, Tensor]:
    """The rows, indices and lengths of one pool that stands for these. It has at least one row and one index."""
    rows, lists, first = [pool.cache.flatten(0, 1) for pool in pools], [], 0
    for pool, its_rows in zip(pools, rows, strict=True):
        own = pool.counted(slice(None))
        lists.append((own + first).where(own >= 0, -1) if first else own)
        first += len(its_rows)
    if not first:
        rows.append(rows[0].new_zeros(1, rows[0].shape[1]))
    if not any(each.shape[1] for each in lists):
        lists.append(lists[0].new_full((len(lists[0]), 1), -1))
    indices = (torch.cat(lists, dim=1) if lists[1:] else lists[0]).contiguous()
    ends = torch.arange(1, indices.shape[1] + 1, dtype=torch.int32, device=indices.device) * (indices >= 0)
    return torch.cat(rows) if rows[1:] else rows[0], indices, ends.amax(1)


def gradients(
    q: Tensor,
    pools: Sequence[Pool],
    sink: Tensor | None,
    results: tuple[Tensor, Tensor],
    grad_out: Tensor,
    *,
    scale: float,
    deterministic: bool,
    backend: str | None,
) -> tuple[Tensor, list[Tensor], Tensor | None]:
    """Those of q, of each pool's cache and of the sink. `results` are the output and the lse."""
    rows, indices, lengths = _joined(pools)
    grad_out = grad_out.contiguous() if torch.compiler.is_compiling() else aligned(grad_out)
    grad_q, grad_rows, grad_sink = (
        q.new_empty(q.shape),
        rows.new_empty(rows.shape),
        None if sink is None else torch.empty_like(sink),
    )
    call = SparseMlaBackwardArgs(
        q, rows, indices, lengths, sink, *results, grad_out, grad_q, grad_rows, grad_sink, scale, deterministic
    )
    backward = resolve(call, backend)
    if q.numel():
        backward(call)
    else:
        grad_rows, grad_sink = torch.zeros_like(rows), None if sink is None else torch.zeros_like(sink)
    sizes = [pool.cache.shape[0] * pool.cache.shape[1] for pool in pools]
    parts = grad_rows[: sum(sizes)].split(sizes)
    return grad_q, [part.view(pool.cache.shape) for part, pool in zip(parts, pools, strict=True)], grad_sink
