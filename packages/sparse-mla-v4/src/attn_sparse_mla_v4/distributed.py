"""Sparse MLA over a cache whose slots are sharded across ranks."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from attn_core import KVPool, QueryRope, sparse_mla
from attn_core.plugin import checks, distributed

__all__ = ["sharded_sparse_mla"]


def merge_weights(lses: Tensor, sink: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """From the parts' lse, [parts, ..., H]: the factor of each part's output, and the lse of the whole.

    The parts must have been computed without the sink, which enters the factors once.
    """
    lse = lses.logsumexp(0)
    denominator = lse if sink is None else torch.logaddexp(lse, sink)
    return (lses - denominator).exp().where(lses != -torch.inf, 0), lse


def sharded_sparse_mla(
    q: Tensor,
    kv: KVPool,
    extra_kv: KVPool | None = None,
    *,
    scale: float | None = None,
    sink: Tensor | None = None,
    q_rope: QueryRope | None = None,
    return_lse: bool = False,
    backend: str | None = None,
    group: dist.ProcessGroup | DeviceMesh | None = None,
    check: bool = True,
) -> Tensor | tuple[Tensor, Tensor]:
    """`attn_core.sparse_mla` over the union of all ranks' pools. Every rank calls it, and receives the whole result.

    All ranks pass the same q and sink. A pool is this rank's shard, with indices into that shard. Indices out of
    range are ignored, so for a run of slots, subtract its first slot from the global indices.

    Args:
        group: a process group or one-dimensional mesh; by default all ranks.
        check: first compare the ranks' arguments on the host, so that all raise if one is at fault.
    """
    group = distributed.process_group(group)

    def attend() -> tuple[tuple[Tensor, Tensor], dict[str, object], int]:
        checks.check_flag("return_lse", return_lse)
        part = sparse_mla(q, kv, extra_kv, scale=scale, q_rope=q_rope, return_lse=True, backend=backend)
        if sink is not None:
            checks.check_tensor("sink", sink, (torch.float32,), q.device)
            checks.check_shape("sink", sink, (q.shape[-2],), "a logit for each head")
        facts = {
            "q's shape": tuple(q.shape),
            "q's dtype": str(q.dtype),
            "the result's shape": tuple(part[0].shape),
            "scale": checks.checked_scale(scale, q.shape[-1]),
        }
        return part, {**facts, "the use of sink": sink is not None, "the use of q_rope": q_rope is not None}, 0

    out, lse = distributed.checked_together(attend, group)[0] if check else attend()[0]
    lses = lse.new_empty(dist.get_world_size(group), *lse.shape)
    dist.all_gather(list(lses), lse, group)
    with torch.no_grad():
        weights, lse = merge_weights(lses, sink)
    total = out * weights[dist.get_rank(group), ..., None]
    dist.all_reduce(total, group=group)
    return (total.to(q.dtype), lse) if return_lse else total.to(q.dtype)
