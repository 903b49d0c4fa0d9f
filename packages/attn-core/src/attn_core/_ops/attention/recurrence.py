"""Whether a call's exact lengths are worth a plan of their own, such as cuDNN builds in some 75 ms.

Of calls that differ only within powers of two, the first lengths are. Others are once they have done so much work
that a plan would have saved its own time. So steady programs lose nothing, and changing lengths cost few plans.
"""

from dataclasses import dataclass
from typing import Any

import torch

from attn_core._dispatch.details import coarse

# On Hopper a kernel with a plan saves about 1.4 ms in 10^12 operations.
_WORK_OF_A_PLAN = 5e13
_MOST_SHAPES = 2**16


@dataclass
class _Shape:
    recurs: bool
    work: int = 0
    awaited: int = 0
    """Calls that activation checkpointing may still repeat. They must find the backend that they had."""


_shapes: dict[tuple[object, ...], _Shape] = {}
_kinds: set[tuple[object, ...]] = set()


def _shape_of(args: Any) -> _Shape:
    q, k = args.q, args.k
    # With dropout, a call and its repeat must agree even if only the second has gradients.
    kind = (q.device, q.dtype, args.causal, args.dropout, q.requires_grad and not args.dropout)
    if (shape := _shapes.get(key := (kind, q.shape, k.shape))) is None:
        if len(_shapes) >= _MOST_SHAPES:
            for stale in [key for key, each in _shapes.items() if not each.recurs]:
                del _shapes[stale]
        rounded = (kind, *map(coarse, (*q.shape, *k.shape)))
        shape = _shapes[key] = _Shape(rounded not in _kinds)
        _kinds.add(rounded)
    return shape


def _is_counted(args: Any) -> bool:
    return not torch.compiler.is_compiling() and type(args.q) is torch.Tensor and args.q.is_cuda


def recurs(args: Any) -> bool:
    """Takes an `AttentionArgs`. Lengths that torch.compile leaves open have changed before."""
    if _is_counted(args):
        shape = _shape_of(args)
        if not shape.recurs and shape.work >= _WORK_OF_A_PLAN and not shape.awaited:
            shape.recurs = torch._C._current_graph_task_id() == -1 and not torch.cuda.is_current_stream_capturing()
        return shape.recurs
    if not torch.compiler.is_compiling():
        return True
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return has_static_value(args.q.shape[1]) and has_static_value(args.k.shape[1])


def count(args: Any) -> None:
    """Once the backend of a call has been chosen."""
    if not _is_counted(args) or (shape := _shape_of(args)).recurs:
        return
    if torch._C._current_graph_task_id() != -1:  # a repeat, in the backward
        shape.awaited = max(0, shape.awaited - 1)
        return
    shape.work += (14 if args.q.requires_grad else 4) * args.q.numel() * args.k.shape[1]
    # Reentrant checkpointing runs without gradients, and needs only the same dropout. The other kind sets hooks.
    has_hooks = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
    shape.awaited += has_hooks if torch.is_grad_enabled() else args.dropout > 0
