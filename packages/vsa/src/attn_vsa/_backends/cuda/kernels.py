"""Workspaces and launches of the attention kernels. Activations must have passed through `loadable`."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from attn_core.plugin import device_facts, load_image
from attn_vsa._backends.cuda.sm90_scheduler import (
    FORWARD_CONSUMERS,
    QUERY_GRADIENT_CONSUMERS,
    TILE,
    WIDE_TILE,
    one_pass_is_faster,
    schedule,
)
from attn_vsa._backends.layout import loadable
from attn_vsa._backends.triton.int8 import Int8Keys

# Beyond this many items an SM, they are dealt from a counter. That evens out uneven lists, and keeps
# all SMs within one head, whose keys then stay in L2. Below it, zeroing the counter costs more.
_STATIC_WAVES = 3


class Pattern(NamedTuple):
    """Where the blocks lie, and which see which. The image takes these as arguments, in this order."""

    table: Tensor | None
    """int32 [tiles, 4], from the image's `describe_tiles`. Without it a block is a run of consecutive tokens."""
    video: tuple[int, ...] | None
    """With a table: the video's first token, its grid and its tile."""
    block_size: int
    block_lengths: Tensor | None
    indices: Tensor
    counts: Tensor | None
    dense_blocks: int
    """So many leading query blocks see everything, and have no row in `indices`."""


image_of = functools.cache(functools.partial(load_image, "attn_vsa"))


@functools.lru_cache(maxsize=1024)
def _schedule(
    device: torch.device, consumers: int, flat_heads: int, tiles: int, dense_tiles: int
) -> tuple[tuple[int, ...], bool]:
    """The tile scheduler's numbers, and whether it needs a counter."""
    facts = device_facts(device)
    if facts.tensor_cores == "tcgen05":
        return (facts.multiprocessors,), flat_heads * tiles > _STATIC_WAVES * facts.multiprocessors
    lead_tiles = dense_tiles if dense_tiles < tiles else 0
    plan = schedule(consumers, flat_heads, tiles, lead_tiles, facts.multiprocessors)
    return plan, plan.items > (1 if lead_tiles else _STATIC_WAVES) * plan.blocks


def _tiles(tokens: int, table: Tensor | None) -> int:
    return -(-tokens // TILE) if table is None else table.shape[0]


def _work(q: Tensor, pattern: Pattern, consumers: int) -> tuple[object, ...]:
    """The counter that deals the query tiles, if any, and the rest of the schedule."""
    (batch, tokens, heads, _), dense_tiles = q.shape, pattern.dense_blocks * pattern.block_size // TILE
    plan, is_dealt = _schedule(q.device, consumers, batch * heads, _tiles(tokens, pattern.table), dense_tiles)
    return q.new_zeros(1, dtype=torch.int32) if is_dealt else None, *plan


def _is_wide(q: Tensor, pattern: Pattern) -> bool:
    """Whether Hopper's kernel for large blocks can take them."""
    is_plain = pattern.table is None and not pattern.dense_blocks
    return is_plain and q.shape[3] == 128 and device_facts(q.device).tensor_cores == "wgmma"


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Pattern,
    scale: float,
    out: Tensor,
    lse: Tensor | None,
    coarse: Tensor | None = None,
    gate: Tensor | None = None,
    fine: Tensor | None = None,
) -> None:
    """Writes attention, plus `gate` times its block's row of `coarse`, to `out`; and attention alone to `fine`."""
    if pattern.block_size >= WIDE_TILE and _is_wide(q, pattern) and coarse is None:
        sms, items = device_facts(q.device).multiprocessors, len(q) * q.shape[2] * -(-q.shape[1] // WIDE_TILE)
        counter = q.new_zeros(1, dtype=torch.int32) if items > _STATIC_WAVES * sms else None
        image_of(q.device).forward_wide(q, k, v, *pattern[2:6], scale, out, lse, counter, sms)
        return
    work = _work(q, pattern, FORWARD_CONSUMERS)
    image_of(q.device).forward(q, k, v, *pattern, scale, out, lse, coarse, gate, fine, *work)


def attend_int8(
    q: Tensor,
    packed: Int8Keys,
    pattern: Pattern,
    scale: float,
    order: Tensor | None,
    out: Tensor,
    lse: Tensor | None,
    coarse: Tensor | None = None,
    gate: Tensor | None = None,
) -> None:
    """As `attend`, on Hopper. A table describes only the queries."""
    operands = q, packed.keys.view(q.dtype), loadable(packed.values)
    scales = packed.scales, packed.moments.balance[:, :, None], None if order is None else order[None]
    work = _work(q, pattern, FORWARD_CONSUMERS)
    image_of(q.device).forward_int8(*operands, *pattern, scale, *scales, out, lse, coarse, gate, *work)


def row_statistics(
    grad_out: Tensor,
    fine: Tensor,
    lse: Tensor,
    pattern: Pattern,
    coarse: Tensor | None = None,
    gate: Tensor | None = None,
    grad_gate: Tensor | None = None,
    grad_coarse: Tensor | None = None,
) -> Tensor:
    """What `differentiate` needs of each query. The same pass over `grad_out` writes the two other gradients."""
    batch, tokens, heads, _ = grad_out.shape
    statistics = lse.new_empty(batch, heads, _tiles(tokens, pattern.table), 2, TILE)
    launch = image_of(lse.device).row_statistics
    launch(grad_out, *pattern[:3], fine, lse, statistics, coarse, gate, grad_gate, grad_coarse)
    return statistics


def _takes_one_pass(q: Tensor, k: Tensor, pattern: Pattern) -> bool:
    (_, queries, heads, head_dim), (_, keys, kv_heads, _) = q.shape, k.shape
    listed = pattern.indices.shape[3] * pattern.block_size if pattern.indices.shape[2] else keys
    is_faster = one_pass_is_faster(queries * heads // kv_heads * head_dim, keys, listed)
    return is_faster and not torch.are_deterministic_algorithms_enabled()


def differentiate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Pattern,
    scale: float,
    grad_out: Tensor,
    statistics: Tensor,
    grads: tuple[Tensor, Tensor, Tensor],
    deterministic: bool,
    by_block: tuple[Tensor | None, ...] = (None, None, None),
) -> None:
    """Writes the gradients of q, k and v to `grads`. Each token also receives its block's row of `by_block`."""
    image, facts = image_of(q.device), device_facts(q.device)
    common, blocks = (q, k, v, *pattern, scale, grad_out, statistics), facts.multiprocessors
    sizes = (q, k, *pattern[:3], pattern.indices, pattern.dense_blocks, blocks)
    results = [x for pair in zip(grads, by_block, strict=True) for x in pair]
    if facts.tensor_cores == "wgmma" and not deterministic and _takes_one_pass(q, k, pattern):
        image.backward(*common, *results, q.new_empty(image.backward_workspace(*sizes), dtype=torch.uint8), blocks)
        return
    image.query_gradient(*common, *results[:2], *_work(q, pattern, QUERY_GRADIENT_CONSUMERS))
    workspace = q.new_empty(image.key_gradients_workspace(*sizes), dtype=torch.uint8)
    image.key_gradients(*common, *results[2:], workspace, blocks)
