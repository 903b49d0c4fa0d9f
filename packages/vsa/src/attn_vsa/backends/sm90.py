"""The tuned Hopper forward (csrc/sm90), with Triton's backward."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from attn_core.plugin import forward_op, load_image
from attn_vsa.backends.layout import aligned
from attn_vsa.backends.sm90_schedule import Schedule, schedule
from attn_vsa.backends.triton import backward

# Beyond this many items an SM, they are dealt from a counter. That evens out uneven lists, and keeps
# all SMs within one head, whose keys then stay in L2. Below it, zeroing the counter costs more.
_STATIC_WAVES = 3


@functools.lru_cache(maxsize=1024)
def _launcher(device: torch.device, flat_heads: int, queries: int) -> tuple[Callable[..., None], Schedule, bool]:
    """The image's function, its schedule, and whether that needs a counter."""
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    plan = schedule(flat_heads, queries, multiprocessors)
    return load_image("attn_vsa", device).forward, plan, plan.items > _STATIC_WAVES * multiprocessors


@forward_op("attn_vsa::sm90_forward", backward=backward)
def forward(
    q: Tensor, k: Tensor, v: Tensor,
    indices: Tensor, counts: Tensor | None, block_lengths: Tensor | None, block_size: int, scale: float, with_lse: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    batch, queries, heads, head_dim = q.shape
    launch, plan, is_dealt = _launcher(q.device, batch * heads, queries)
    next_item = q.new_zeros(1, dtype=torch.int32) if is_dealt else None
    out = q.new_empty(batch, queries, heads, head_dim)
    lse = q.new_empty(batch, queries, heads, dtype=torch.float32) if with_lse else None
    launch(
        aligned(q),
        aligned(k),
        aligned(v),
        indices,
        counts,
        block_lengths,
        out,
        lse,
        next_item,
        block_size,
        scale,
        *plan,
    )
    return out, out if lse is None else lse
