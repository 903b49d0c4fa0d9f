"""Conformance scenarios of the operations on rows."""

import torch

from attn_core._conformance.problem import require
from attn_sparse_mla_v4.stages.logits.keys import IndexKeys
from attn_sparse_mla_v4.stages.problem import REQUANTISED, ROUNDED, Bench, Close, Results, decoded, scenarios
from attn_sparse_mla_v4.stages.quantized import FP8, widened
from attn_sparse_mla_v4.stages.rows.gather import gather_index_keys, gather_rows
from attn_sparse_mla_v4.stages.rows.insert import insert_rows
from attn_sparse_mla_v4.stages.rows.quantize import quantize
from attn_sparse_mla_v4.stages.rows.queries import index_queries

LAYOUTS = {512: ("v4", "v4", "bf16"), 128: ("index-fp8", "index-mxfp4", "bf16")}


def _quantize(bench: Bench, *, shape: tuple[int, ...], rotate: bool = False, infinite: bool = False) -> Results:
    x = bench.varied(*shape)
    if infinite:
        x[1, 5], x[2, 200] = torch.inf, torch.finfo(x.dtype).min
    out = quantize(x, **bench.rotation(len(x)) if rotate else {}, out=bench.quantized(*shape), backend=bench.backend)
    return {"values": out.values, "scales": out.scales}


def _normalise(bench: Bench, *, channels: int) -> Results:
    x, rows = bench.normal(9, channels), bench.buffer(bench.dtype, 9, channels)
    out = quantize(x, gain=bench.gain(channels), eps=0.25, unquantized=rows, backend=bench.backend)
    again = quantize(rows.cpu(), backend="reference")
    is_same = torch.equal(widened(out.values, out.scales).cpu(), widened(again.values, again.scales))
    require(is_same and torch.equal(out.scales.cpu(), again.scales), "the codes are not those of `unquantized`")
    return {"unquantized": Close(rows, ROUNDED)}


QUANTIZE = {
    **scenarios(
        _quantize, one_block={"shape": (1, 128)}, ragged={"shape": (7, 2688)}, wide={"shape": (33, 7168)},
        groups={"shape": (5, 3, 1024)}, rotated={"shape": (30, 2, 4096), "rotate": True},
        extremes={"shape": (3, 256), "infinite": True},
    ),
    **scenarios(_normalise, **{f"norm_of_{size}": {"channels": size} for size in (128, 1536, 2048, 2176)}),
}  # fmt: skip


def _insert(
    bench: Bench, *, layout: int, tokens: int = 23, page_size: int = 5, rotate: bool = False, norm: bool = False
) -> Results:
    channels = bench.dims["channels"]
    name = LAYOUTS[channels][layout]
    cache, slots = (
        bench.cache(name, 7, page_size, channels),
        bench.slots(tokens, 7 * page_size, (torch.int32, torch.int64)[layout % 2]),
    )
    rows = bench.varied(tokens, channels)
    rows[1::4] = torch.nan
    insert_rows(
        cache, slots, rows, gain=bench.gain(channels) if norm else None, **bench.rotation(tokens) if rotate else {},
        hadamard=rotate and channels == 128 and layout > 0, backend=bench.backend,
    )  # fmt: skip
    return {"cache": Close(decoded(cache), REQUANTISED[name]) if norm else cache}


INSERT_ROWS = scenarios(
    _insert,
    one_row={"layout": 0, "tokens": 1, "page_size": 1},
    many_rows={"layout": 1, "tokens": 400, "page_size": 64, "rotate": True},
    **{
        f"{steps}_in_layout_{layout}": {"layout": layout, "rotate": steps != "plain", "norm": steps == "normalised"}
        for steps in ("plain", "rotated", "normalised")
        for layout in range(3)
    },
)


def _gather(bench: Bench, *, layout: str, page_size: int) -> Results:
    channels = 512 if layout == "v4" else 128
    cache, slots = bench.cache(layout, 40, page_size, channels), bench.slots(37, 40 * page_size)
    return {"out": gather_rows(cache, slots, out=bench.buffer(torch.bfloat16, 37, channels), backend=bench.backend)}


def _gather_keys(bench: Bench, *, layout: str, page_size: int) -> Results:
    cache, slots = bench.cache(layout, 40, page_size, 128), bench.slots(37, 40 * page_size, torch.int32)
    codes, scales = (FP8, torch.float32) if layout == "index-fp8" else (torch.uint8, torch.int32)
    out = IndexKeys(bench.buffer(codes, 37, cache.shape[3] - 4), bench.buffer(scales, 1, 37)[0])
    gather_index_keys(cache, slots, out=out, backend=bench.backend)
    return {"codes": out.codes, "scales": out.scales}


_INDEX_CACHES = {f"{name}_{size}": {"layout": name, "page_size": size} for name in LAYOUTS[128][:2] for size in (3, 64)}
GATHER_ROWS = scenarios(_gather, **_INDEX_CACHES, **{f"v4_{n}": {"layout": "v4", "page_size": n} for n in (2, 53)})
GATHER_INDEX_KEYS = scenarios(_gather_keys, **_INDEX_CACHES)


def _queries(
    bench: Bench, *, heads: int = 64, rotate: bool = True, mxfp4: bool = False, hadamard: bool = False
) -> Results:
    def whole(dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return bench.buffer(dtype, 1, torch.Size(shape).numel()).view(shape)

    codes = whole(torch.uint8, 11, heads, 64) if mxfp4 else whole(FP8, 11, heads, 128)
    weights, scales = whole(torch.float32, 11, heads), whole(torch.int32, 11, heads)
    index_queries(
        bench.varied(11, heads, 128), bench.normal(11, heads), **bench.rotation(11) if rotate else {}, mxfp4=mxfp4,
        hadamard=hadamard, out=(codes, weights, scales if mxfp4 else None), backend=bench.backend,
    )  # fmt: skip
    return {"codes": codes, "weights": weights, "scales": scales}


INDEX_QUERIES = scenarios(
    _queries, fp8={}, mxfp4={"mxfp4": True}, unrotated={"rotate": False, "mxfp4": True, "heads": 70},
    fp8_hadamard={"hadamard": True, "heads": 3}, mxfp4_hadamard={"mxfp4": True, "hadamard": True},
)  # fmt: skip
