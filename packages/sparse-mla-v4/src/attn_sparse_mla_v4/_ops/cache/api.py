"""`insert_rows`, `gather_rows` and `gather_index_keys`: rows into and out of a paged cache."""

import torch
from torch import Tensor

from attn_core.plugin import checks
from attn_sparse_mla_v4._ops import checker, quantized, transform
from attn_sparse_mla_v4._ops.cache.args import (
    ALL_LAYOUTS,
    INDEX_LAYOUTS,
    INSERTED_LAYOUTS,
    GatherArgs,
    GatherKeysArgs,
    InsertArgs,
    checked_cache,
)
from attn_sparse_mla_v4._ops.index_logits.keys import IndexKeys


def insert_rows(
    cache: Tensor,
    slots: Tensor,
    rows: Tensor,
    *,
    layout: str | None = None,
    gain: Tensor | None = None,
    eps: float = 1e-6,
    positions: Tensor | None = None,
    cos_sin: Tensor | None = None,
    hadamard: bool = False,
    backend: str | None = None,
) -> None:
    """`write_cache` as one kernel, after any of three steps. Those run in fp32, and are rounded to bf16 once.

    Args:
        cache: Of any layout but "v3.2"; or floats, [pages, P, 1, channels].
        slots: int32 or int64 [T], all different. One out of range, such as -1, writes nothing.
        rows: [T, channels].
        layout: As in `write_cache`.
        gain: fp32 [channels]. Each row is first RMS-normalised with it.
        eps: The norm's.
        positions: int64 [T]. With `cos_sin`, the row's last channels are then rotated, as in `attn_core.QueryRope`.
        cos_sin: fp32 [positions, R].
        hadamard: A row of 128 channels then goes through the orthonormal Walsh-Hadamard transform.
        backend: Pins a backend by name.
    """
    checked = checker.Arguments("rows", rows, checks.FLOATS)
    pages, channels, layout = checked_cache("cache", cache, "rows", rows, INSERTED_LAYOUTS, layout=layout, plain=True)
    checked.rows("rows", rows, rows.dtype, ("T", channels))
    slots = checked.packed("slots", slots, checks.INTEGERS, (len(rows),))
    gain = None if gain is None else checked.packed("gain", gain, torch.float32, (channels,))
    positions = checked.rotation(positions, cos_sin, len(rows), channels)
    checks.check_number("eps", eps)
    transform.check_hadamard("hadamard", hadamard, channels)
    args = InsertArgs(pages, slots, rows, gain, positions, cos_sin, float(eps), hadamard, layout)
    checker.run(args, backend, len(rows))


def gather_rows(
    cache: Tensor, slots: Tensor, *, layout: str | None = None, out: Tensor | None = None, backend: str | None = None
) -> Tensor:
    """`read_cache` as one kernel: bf16 [N, channels] for int32 or int64 slots [N]. One out of range gives zeros."""
    checked = checker.Arguments("slots", slots, checks.INTEGERS)
    slots = checked.packed("slots", slots, checks.INTEGERS, ("N",))
    pages, channels, layout = checked_cache("cache", cache, "slots", slots, ALL_LAYOUTS, layout=layout)
    out = checked.out("out", out, torch.bfloat16, (len(slots), channels))
    checker.run(GatherArgs(pages, slots, out, layout), backend, len(slots))
    return out


def gather_index_keys(
    cache: Tensor, slots: Tensor, *, out: IndexKeys | None = None, backend: str | None = None
) -> IndexKeys:
    """The codes and scales of an index cache's slots [N], unchanged, as one list. A slot out of range gives zeros."""
    checked = checker.Arguments("slots", slots, checks.INTEGERS)
    slots = checked.packed("slots", slots, checks.INTEGERS, ("N",))
    pages, _, layout = checked_cache("cache", cache, "slots", slots, INDEX_LAYOUTS)
    if out is not None and (not isinstance(out, IndexKeys) or out.block_table is not None):
        raise TypeError(f"out has type {type(out).__name__}; it takes an IndexKeys without a block table")
    is_fp8, shape = layout == "index-fp8", (len(slots), pages.shape[2] - 4)
    codes, scales = (None, None) if out is None else (out.codes, out.scales)
    codes = checked.out("out.codes", codes, quantized.FP8 if is_fp8 else quantized.NIBBLES, shape)
    scales = checked.out("out.scales", scales, torch.float32 if is_fp8 else torch.int32, shape[:1], whole=True)
    checker.run(GatherKeysArgs(pages, slots, codes, scales), backend, len(slots))
    return IndexKeys(codes, scales)
