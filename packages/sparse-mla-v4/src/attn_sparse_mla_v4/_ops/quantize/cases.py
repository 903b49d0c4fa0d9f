"""Conformance scenarios of the quantisers."""

import torch

from attn_core.plugin.conformance import require
from attn_sparse_mla_v4._ops.problem import ROUNDED, Bench, Close, Results, scenarios
from attn_sparse_mla_v4._ops.quantize.api import index_queries, quantize
from attn_sparse_mla_v4._ops.quantized import FP8, widened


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
        _quantize,
        one_block={"shape": (1, 128)},
        ragged={"shape": (7, 2688)},
        wide={"shape": (33, 7168)},
        groups={"shape": (5, 3, 1024)},
        rotated={"shape": (30, 2, 4096), "rotate": True},
        extremes={"shape": (3, 256), "infinite": True},
    ),
    **scenarios(_normalise, **{f"norm_of_{size}": {"channels": size} for size in (128, 1536, 2048, 2176)}),
}


def _queries(
    bench: Bench, *, heads: int = 64, rotate: bool = True, mxfp4: bool = False, hadamard: bool = False
) -> Results:
    def whole(dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return bench.buffer(dtype, 1, torch.Size(shape).numel()).view(shape)

    codes = whole(torch.uint8, 11, heads, 64) if mxfp4 else whole(FP8, 11, heads, 128)
    weights, scales = whole(torch.float32, 11, heads), whole(torch.int32, 11, heads)
    index_queries(
        bench.varied(11, heads, 128),
        bench.normal(11, heads),
        **bench.rotation(11) if rotate else {},
        mxfp4=mxfp4,
        hadamard=hadamard,
        out=(codes, weights, scales if mxfp4 else None),
        backend=bench.backend,
    )
    return {"codes": codes, "weights": weights, "scales": scales}


INDEX_QUERIES = scenarios(
    _queries,
    fp8={},
    mxfp4={"mxfp4": True},
    unrotated={"rotate": False, "mxfp4": True, "heads": 70},
    fp8_hadamard={"hadamard": True, "heads": 3},
    mxfp4_hadamard={"mxfp4": True, "hadamard": True},
)
