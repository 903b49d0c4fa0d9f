"""Conformance scenarios of the operations on rows."""

import torch

from attn_sparse_mla_v4._codecs import CODECS
from attn_sparse_mla_v4._ops.cache.api import gather_index_keys, gather_rows, insert_rows
from attn_sparse_mla_v4._ops.index_logits.keys import IndexKeys
from attn_sparse_mla_v4._ops.problem import REQUANTISED, Bench, Close, Results, decoded, scenarios
from attn_sparse_mla_v4._ops.quantized import FP8

LAYOUTS = {512: ("v4", "v4", "bf16"), 128: ("index-fp8", "index-mxfp4", "bf16")}
_NAMED = ("v3.2-no-rope", "v4.1", "v4.1-split", "v4.1-fp4", "v4.1-fp4-split")


def _insert(
    bench: Bench,
    *,
    layout: int,
    named: str = "",
    tokens: int = 23,
    page_size: int = 5,
    rotate: bool = False,
    norm: bool = False,
) -> Results:
    channels = bench.dims["channels"]
    name = named if named and channels == 512 else LAYOUTS[channels][layout]
    cache, slots = (
        bench.cache(name, 7, page_size, channels),
        bench.slots(tokens, 7 * page_size, (torch.int32, torch.int64)[layout % 2]),
    )
    rows = bench.varied(tokens, channels)
    rows[1::4] = torch.nan
    insert_rows(
        cache,
        slots,
        rows,
        layout=name if named else None,
        gain=bench.gain(channels) if norm else None,
        **bench.rotation(tokens) if rotate else {},
        hadamard=rotate and channels == 128 and layout > 0,
        backend=bench.backend,
    )
    return {"cache": Close(decoded(cache), REQUANTISED[name]) if norm else cache}


INSERT_ROWS = scenarios(
    _insert,
    one_row={"layout": 0, "tokens": 1, "page_size": 1},
    many_rows={"layout": 1, "tokens": 400, "page_size": 64, "rotate": True},
    **{name: {"layout": 0, "named": name, "rotate": True} for name in _NAMED},
    **{
        f"{steps}_in_layout_{layout}": {"layout": layout, "rotate": steps != "plain", "norm": steps == "normalised"}
        for steps in ("plain", "rotated", "normalised")
        for layout in range(3)
    },
)


def _gather(bench: Bench, *, layout: str, page_size: int) -> Results:
    channels = CODECS[layout].layout.channels
    cache, slots = bench.cache(layout, 40, page_size, channels), bench.slots(37, 40 * page_size)
    out = bench.buffer(torch.bfloat16, 37, channels)
    return {"out": gather_rows(cache, slots, layout=layout, out=out, backend=bench.backend)}


def _gather_keys(bench: Bench, *, layout: str, page_size: int) -> Results:
    cache, slots = bench.cache(layout, 40, page_size, 128), bench.slots(37, 40 * page_size, torch.int32)
    codes, scales = (FP8, torch.float32) if layout == "index-fp8" else (torch.uint8, torch.int32)
    out = IndexKeys(bench.buffer(codes, 37, cache.shape[3] - 4), bench.buffer(scales, 1, 37)[0])
    gather_index_keys(cache, slots, out=out, backend=bench.backend)
    return {"codes": out.codes, "scales": out.scales}


_INDEX_CACHES = {f"{name}_{size}": {"layout": name, "page_size": size} for name in LAYOUTS[128][:2] for size in (3, 64)}
GATHER_ROWS = scenarios(
    _gather,
    **_INDEX_CACHES,
    **{f"v4_{n}": {"layout": "v4", "page_size": n} for n in (2, 53)},
    **{name: {"layout": name, "page_size": 7} for name in ("v3.2", *_NAMED)},
)
GATHER_INDEX_KEYS = scenarios(_gather_keys, **_INDEX_CACHES)
