"""The three ops in plain PyTorch."""

import torch

from attn_core.plugin import caches, custom_op
from attn_sparse_mla_v4 import _cache
from attn_sparse_mla_v4._ops.cache.args import GatherArgs, GatherKeysArgs, InsertArgs
from attn_sparse_mla_v4._ops.transform import transformed


def write_rows(args: InsertArgs) -> None:
    cache, slots, rows, gain, positions, cos_sin, eps, hadamard, layout = args
    slots = torch.arange(len(rows), device=rows.device) if slots is None else slots
    is_changed = gain is not None or positions is not None or hadamard
    rows = transformed(rows, gain, eps, positions, cos_sin, hadamard) if is_changed else rows
    if cache.dtype != torch.uint8:
        caches.scatter(cache, slots, rows.to(cache.dtype))
        return
    _cache.codec_of("cache", cache[:, :, None], layout or None).write(
        cache, slots, rows.bfloat16() if is_changed else rows
    )


insert_rows = custom_op("attn_sparse_mla_v4::reference_insert_rows", any_address=True)(write_rows)


@custom_op("attn_sparse_mla_v4::reference_gather_rows", any_address=True)
def gather_rows(args: GatherArgs) -> None:
    args.out.copy_(_cache.read_cache(args.cache[:, :, None], args.slots, layout=args.layout))


@custom_op("attn_sparse_mla_v4::reference_gather_index_keys", any_address=True)
def gather_index_keys(args: GatherKeysArgs) -> None:
    cache, slots, codes, scales = args
    parts = _cache.codec_of("cache", cache[:, :, None], None).layout.parts(cache)
    data, factors = (caches.gather(part, slots) for part in parts)
    codes.view(torch.uint8).copy_(data)
    scales.copy_(factors.flatten().view(scales.dtype))
