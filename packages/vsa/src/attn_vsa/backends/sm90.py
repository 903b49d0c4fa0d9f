"""The tuned Hopper forward (csrc/sm90), with Triton's backward."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from attn_core._custom_ops import empty_results
from attn_core.plugin import forward_op, load_image
from attn_vsa.backends.layout import aligned
from attn_vsa.backends.sm90_schedule import schedule
from attn_vsa.backends.triton import backward

# Beyond this many items an SM, they are dealt from a counter. That evens out uneven lists, and keeps
# all SMs within one head, whose keys then stay in L2. Below it, zeroing the counter costs more.
_STATIC_WAVES = 3


@functools.cache
def _kernel(device: torch.device) -> tuple[Callable[..., None], int]:
    return load_image("attn_vsa", device).forward, torch.cuda.get_device_properties(device).multi_processor_count


@forward_op("attn_vsa::sm90_forward", backward=backward)
def forward(
    q: Tensor, k: Tensor, v: Tensor,
    indices: Tensor, counts: Tensor | None, block_lengths: Tensor | None, block_size: int, scale: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    launch, multiprocessors = _kernel(q.device)
    batch, queries, heads, _ = q.shape
    plan = schedule(batch * heads, queries, multiprocessors)
    next_item = q.new_zeros(1, dtype=torch.int32) if plan.items > _STATIC_WAVES * multiprocessors else None
    out, lse = empty_results(q, k, v)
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
    return out, lse
