"""Rows out of a cache's pages."""

import torch
from torch import Tensor

from attn_core._ops.pages import gather
from attn_sparse_mla_v4._cache import read_cache
from attn_sparse_mla_v4._codecs import BY_ROW_BYTES
from attn_sparse_mla_v4.stages.arguments import INTEGERS, Arguments
from attn_sparse_mla_v4.stages.logits.keys import IndexKeys
from attn_sparse_mla_v4.stages.quantized import FP8, NIBBLES
from attn_sparse_mla_v4.stages.registration import Stage
from attn_sparse_mla_v4.stages.rows.insert import INDEX_SIZES, checked_cache


def _rows(cache: Tensor, slots: Tensor, out: Tensor) -> None:
    out.copy_(read_cache(cache[:, :, None], slots))


def _index_keys(cache: Tensor, slots: Tensor, codes: Tensor, scales: Tensor) -> None:
    data, factors = (gather(part, slots) for part in BY_ROW_BYTES[cache.shape[2]].layout.parts(cache))
    codes.view(torch.uint8).copy_(data)
    scales.copy_(factors.flatten().view(scales.dtype))


GATHER_ROWS = Stage("gather_rows", _rows, writes=("out",), aligned=("cache", "out"))
GATHER_INDEX_KEYS = Stage("gather_index_keys", _index_keys, writes=("codes", "scales"), aligned=("cache", "codes"))


def gather_rows(cache: Tensor, slots: Tensor, *, out: Tensor | None = None, backend: str | None = None) -> Tensor:
    """`read_cache` as one kernel: bf16 [N, channels] for int32 or int64 slots [N]. One out of range gives zeros."""
    checked = Arguments("slots", slots, INTEGERS)
    slots = checked.packed("slots", slots, INTEGERS, ("N",))
    pages, channels = checked_cache("cache", cache, "slots", slots)
    out = checked.out("out", out, torch.bfloat16, (len(slots), channels))
    forward = GATHER_ROWS.resolve(out, backend)
    if len(slots):
        forward(pages, slots, out)
    return out


def gather_index_keys(
    cache: Tensor, slots: Tensor, *, out: IndexKeys | None = None, backend: str | None = None
) -> IndexKeys:
    """The codes and scales of an index cache's slots [N], unchanged, as one list. A slot out of range gives zeros."""
    checked = Arguments("slots", slots, INTEGERS)
    slots = checked.packed("slots", slots, INTEGERS, ("N",))
    pages, _ = checked_cache("cache", cache, "slots", slots, sizes=INDEX_SIZES)
    if out is not None and (not isinstance(out, IndexKeys) or out.block_table is not None):
        raise TypeError(f"out has type {type(out).__name__}; it takes an IndexKeys without a block table")
    is_fp8, shape = pages.shape[2] == INDEX_SIZES[0], (len(slots), pages.shape[2] - 4)
    codes, scales = (None, None) if out is None else (out.codes, out.scales)
    codes = checked.out("out.codes", codes, FP8 if is_fp8 else NIBBLES, shape)
    scales = checked.out("out.scales", scales, torch.float32 if is_fp8 else torch.int32, shape[:1], whole=True)
    forward = GATHER_INDEX_KEYS.resolve(slots, backend)
    if len(slots):
        forward(pages, slots, codes, scales)
    return IndexKeys(codes, scales)
