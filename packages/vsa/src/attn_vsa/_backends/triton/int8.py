"""INT8 scores: the pass that quantises the keys, which every backend uses, and Triton's kernel for them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from attn_core import BlockSparseArgs
from attn_vsa._backends.triton import tuning
from attn_vsa._backends.triton.arguments import LOG2_E, grid, lengths, lists, sizes, strided
from attn_vsa._ops.approximate.steps import SAMPLES, Moments, Pooled

_TILE = 64
_SAMPLED_BLOCKS = 64  # of a head, at least, for its covariance


class Int8Keys(NamedTuple):
    keys: Tensor
    """int8 [B, Sk, Hkv, D]: k less its mean, over `Moments.balance` and the scale. Each head is contiguous."""
    scales: Tensor
    """fp32 [B, Hkv, tiles of 64, 4]. TMA takes no fewer than 16 bytes."""
    values: Tensor
    moments: Moments


Forward = Callable[[BlockSparseArgs, Int8Keys, Tensor | None, Tensor, Tensor], None]
"""Takes an optional int32 [H, Sq] order of the queries, and writes the output and the lse. That lacks `q . k_mean`."""


def pack(
    k: Tensor, v: Tensor, order: Tensor, moments: Moments, copies_values: bool, pooling: tuple[int, float] | None = None
) -> tuple[Int8Keys, Pooled | None]:
    """Gathers by int32 [Hkv, tiles x 64], in which -1 is padding. `pooling` has the text blocks and the scale."""
    from attn_vsa._backends.triton.kernels import packing
    from attn_vsa._backends.triton.kernels.pooled import HIDDEN

    (batch, tokens, heads, dim), blocks = k.shape, order.shape[1] // _TILE
    shape = (batch, heads, blocks * _TILE, dim)
    keys, scales = k.new_empty(shape, dtype=torch.int8), k.new_empty(batch, heads, blocks, 4, dtype=torch.float32)
    values = v.new_empty(shape).transpose(1, 2) if copies_values else v
    (text_blocks, scale), spacing, pools = pooling or (0, 1.0), max(1, blocks // _SAMPLED_BLOCKS), [scales] * 4
    if pooling:
        sampled = -(-(blocks - text_blocks) // spacing) * _TILE
        means = k.new_empty(2, heads, blocks, dim, dtype=tuning.pooled_dtype(k))
        bias = k.new_full((heads, -(-blocks // 128) * 128), HIDDEN.value, dtype=torch.float16)
        pools = [*means, bias, means.new_empty(heads, 2, sampled, dim)]
    packing.pack[(batch * heads * blocks,)](
        *(*strided(k), *strided(v), order, order.stride(0), *moments, keys, scales, values, *pools),
        *(tokens, blocks, text_blocks, spacing, heads, scale, copies_values, pooling is not None),
        **tuning.pack(k),
    )
    pooled = Pooled(pools[0], pools[1], pools[2], pools[3][:, 0].mT.bmm(pools[3][:, 1])) if pooling else None
    return Int8Keys(keys.transpose(1, 2), scales, values, moments), pooled


def moments_of(q: Tensor, k: Tensor, order: Tensor | None = None) -> Moments:
    """If an order is given, only its keys count."""
    from attn_vsa._backends.triton.kernels import packing

    batch, tokens, heads, dim = k.shape
    moments = Moments(*k.new_empty(4, batch, heads, dim, dtype=torch.float32))
    slots = k if order is None else order
    packing.find_moments[(batch * heads,)](
        *(*strided(q), *strided(k), slots, *moments, q.shape[1], tokens, len(slots), q.shape[2], heads),
        *(order is not None, dim, SAMPLES),
        num_warps=16,
    )
    return moments


def quantized(q: Tensor, k: Tensor, v: Tensor, order: Tensor, copies_values: bool) -> Int8Keys:
    """By one order for all heads."""
    return pack(k, v, order.expand(k.shape[2], -1), moments_of(q, k, order), copies_values)[0]


def block_sparse(launch: Forward, args: BlockSparseArgs) -> tuple[Tensor, Tensor]:
    """`block_sparse_attention` with `int8=True`."""
    (q, k, v), tokens, (out, lse) = args[:3], args.k.shape[1], args.empty_results()
    slots = torch.arange(-(-tokens // _TILE) * _TILE, dtype=torch.int32, device=q.device)
    is_key = slots < tokens
    if args.block_lengths is not None:
        is_key &= slots % args.block_size < args.block_lengths[slots // args.block_size]
    packed = quantized(q, k, v, slots.where(is_key, -1), False)
    launch(args, packed._replace(keys=packed.keys[:, :tokens]), None, out, lse)
    if args.with_lse:
        by_group = q.unflatten(2, (k.shape[2], -1)).float()
        lse.add_(torch.einsum("bsghd,bgd->bsgh", by_group, packed.moments.k_mean).flatten(2), alpha=args.scale)
    return out, lse


def forward(args: BlockSparseArgs, packed: Int8Keys, order: Tensor | None, out: Tensor, lse: Tensor) -> None:
    from attn_vsa._backends.triton.kernels import int8 as kernels

    q, keys, config = args.q, packed.keys, tuning.int8_forward(args.q, args.block_size)
    kernels.forward[grid(q, config["ROWS"])](
        *strided(q),
        keys,
        keys.stride(0),
        keys.stride(2),
        *strided(packed.values),
        out,
        *out.stride()[:3],
        lse,
        *((args.indices, 0) if order is None else (order, order.stride(0))),
        packed.scales,
        packed.moments.balance,
        *lists(args.indices, args.counts),
        *lengths(args.block_lengths, args.indices),
        *sizes(q, keys),
        args.scale * LOG2_E,
        order is not None,
        **config,
    )
