"""Conformance scenarios of the operations on indices."""

from functools import partial

import torch

from attn_sparse_mla_v4._ops.indices.api import combine_indices, entry_slots
from attn_sparse_mla_v4._ops.problem import FAR_OUT, Bench, Results, scenarios


def _slots(bench: Bench, *, width: int, page_size: int, shared: bool = False) -> Results:
    selection = bench.integers(-20, 22 * page_size, 9, width, dtype=torch.int32)
    table = bench.integers(-2, 500, 4, 20, dtype=torch.int32)
    selection[0, 0], table[2, 3] = FAR_OUT, FAR_OUT
    out = entry_slots(
        selection[:1].expand(9, -1) if shared else selection,
        table,
        sequences=bench.integers(-1, 5, 9),
        page_size=page_size,
        out=bench.buffer(torch.int32, 9, width),
        backend=bench.backend,
    )
    return {"out": out}


def _combine(bench: Bench, *, width: int, window: int) -> Results:
    integers = partial(bench.integers, dtype=torch.int32)
    selection, starts, rows = integers(-3, 900, 40, width), integers(-9, 5000, 40), integers(0, 900, 40)
    starts[0], rows[1] = FAR_OUT, -FAR_OUT
    indices, lengths = combine_indices(
        selection,
        counts=integers(-2, 2 * width + 1, 40),
        entry_starts=starts,
        key_rows=rows,
        window=window,
        positions=bench.integers(-9, 2 * window, 40),
        backend=bench.backend,
        out=(bench.buffer(torch.int32, 40, width + window), bench.buffer(torch.int32, 1, 40)[0]),
    )
    return {"indices": indices, "lengths": lengths}


ENTRY_SLOTS = scenarios(
    _slots,
    csa={"width": 1024, "page_size": 64},
    hca={"width": 1300, "page_size": 2, "shared": True},
    odd={"width": 1, "page_size": 53},
)
COMBINE_INDICES = scenarios(
    _combine, csa={"width": 512, "window": 128}, sliding={"width": 0, "window": 128}, odd={"width": 7, "window": 1}
)
