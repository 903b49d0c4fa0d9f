"""Conformance scenarios of the GEMMs."""

import torch

from attn_core import Signals
from attn_sparse_mla_v4._codecs import to_mxfp4
from attn_sparse_mla_v4._ops import quantized
from attn_sparse_mla_v4._ops.compress.cases import compressor_of, packed
from attn_sparse_mla_v4._ops.gemm.api import fp8_linear, frontend, root_fusion
from attn_sparse_mla_v4._ops.problem import REQUANTISED, ROUNDED, Bench, Close, Results, decoded, scenarios
from attn_sparse_mla_v4._ops.quantize.args import QuantizeArgs
from attn_sparse_mla_v4._ops.quantize.reference import quantize
from attn_sparse_mla_v4._ops.quantized import Quantized


def _operand(bench: Bench, form: str, *shape: int) -> Quantized:
    """Its scales differ along both axes."""
    sizes = bench.drawn(-(-shape[0] // 64), *shape[1:-1], shape[-1] // 32).exp2()
    x = bench.drawn(*shape) * sizes.repeat_interleave(64, 0)[: shape[0]].repeat_interleave(32, -1) / 32
    if form == "mxfp4":
        codes, exponents = to_mxfp4(x)
        operand = Quantized(codes, exponents.view(torch.int32))
    elif form == "by_block":
        operand = quantized.by_block(x)
    else:
        operand = quantized.allocate(x, shape)
        quantize(QuantizeArgs(x, None, None, None, operand.values, operand.scales, None, 0))
    return Quantized(bench.placed(operand.values), bench.placed(operand.scales.transpose(0, -1)).transpose(0, -1))


def _linear(
    bench: Bench,
    *,
    lead: tuple[int, ...] = (70,),
    columns: int = 384,
    channels: int = 640,
    form: str = "by_block",
    rows_per_flag: int = 0,
    max_sms: int | None = None,
) -> Results:
    x = _operand(bench, "by_row", *lead, channels)
    weight = _operand(bench, form, torch.Size(lead[1:]).numel() * columns, channels)
    flags = bench.buffer(torch.int32, 1, -(-lead[0] // (rows_per_flag or 1)))[0].zero_()
    out = fp8_linear(
        x,
        weight,
        out=bench.buffer(bench.dtype, *lead, columns),
        max_sms=max_sms,
        backend=bench.backend,
        signals=Signals(q_ready=flags, rows_per_flag=rows_per_flag) if rows_per_flag else None,
    )
    return {"out": Close(out, ROUNDED), "flags": flags}


# Few SMs make a small call take the wider tiles, and several of them.
FP8_LINEAR = scenarios(
    _linear,
    one_row={"lead": (1,), "columns": 128, "channels": 128},
    deep={"lead": (64,), "channels": 7168},
    groups={"lead": (65, 3), "columns": 128},
    **{f"on_{sms}_sms": {"max_sms": sms} for sms in (6, 12)},
    large={"lead": (700,), "max_sms": 5},
    large_groups={"lead": (250, 2), "max_sms": 1, "channels": 128},
    several_bands={"lead": (2400,), "columns": 512, "channels": 128, "max_sms": 6},
    **{form: {"form": form} for form in ("by_row", "mxfp4")},
    **{
        f"ready_{form}": {"form": form, "lead": (600,), "rows_per_flag": 128, "max_sms": 4}
        for form in ("by_block", "by_row", "mxfp4")
    },
    deep_groups_by_row={"form": "by_row", "lead": (300, 2), "channels": 2304, "max_sms": 2},
    ready_on_one_sm={"form": "by_row", "lead": (200,), "rows_per_flag": 96, "max_sms": 1},
    **{f"flags_of_{rows}": {"lead": (520,), "rows_per_flag": rows} for rows in (1, 300)},
    **{
        f"many_tiles_{form}": {"form": form, "lead": (2300,), "columns": 2176, "channels": 256}
        for form in ("by_block", "by_row")
    },
)


def _stem(bench: Bench, tokens: int, rank: int) -> tuple[torch.Tensor, Quantized, dict[str, torch.Tensor]]:
    gains = {"q_gain": bench.gain(rank), "kv_gain": bench.gain(512)}
    return bench.normal(tokens, 640), _operand(bench, "by_block", rank + 512, 640), gains


def _of_stem(latent: Quantized, keys: torch.Tensor) -> dict[str, Close]:
    rows = quantized.widened(latent.values, latent.scales)
    return {"latent": Close(rows, REQUANTISED["v4"]), "keys": Close(keys, 2 * ROUNDED)}


def _frontend(bench: Bench, *, tokens: int, rank: int) -> Results:
    x, stacked, gains = _stem(bench, tokens, rank)
    out = bench.quantized(tokens, rank), bench.buffer(x.dtype, tokens, 512), bench.buffer(x.dtype, tokens, 1152)
    wq_b = _operand(bench, "by_block", 1152, rank)
    frontend(x, stacked, wq_b, **gains, **bench.rotation(tokens), eps=0.01, out=out, backend=bench.backend)
    return {**_of_stem(*out[:2]), "q": Close(out[2], REQUANTISED["v4"])}


def _root(bench: Bench, *, chunks: list[tuple[int, int, int]], layout: str, heads: int = 64) -> Results:
    positions, sequences = packed(bench, *chunks)
    tokens, compressor = len(positions), compressor_of(bench, 128, 4, layout, ring=True)
    x, stacked, gains = _stem(bench, tokens, 1024)
    ends = torch.tensor([end for _, start, end in chunks for _ in range(start, end)], device=bench.device)
    out = (
        bench.quantized(tokens, 1024),
        bench.buffer(x.dtype, tokens, 512),
        bench.buffer(x.dtype, tokens, 1024),
        bench.buffer(x.dtype, tokens, 512 + heads),
    )
    root_fusion(
        x,
        stacked,
        bench.normal(512 + heads, 640).div_(32),
        compressor,
        **gains,
        positions=positions,
        sequences=sequences,
        entry_slots=torch.arange(tokens, device=bench.device),
        cos_sin=bench.cos_sin(),
        eps=0.01,
        state_slots=(sequences * 8 + positions % 8).where(positions >= ends - 8, -1),
        out=out,
        backend=bench.backend,
    )
    return {
        **_of_stem(*out[:2]),
        "unquantized": Close(out[2], 2 * ROUNDED),
        "index_rows": Close(out[3], ROUNDED),
        "state": Close(compressor.state, ROUNDED),
        "cache": Close(decoded(compressor.cache), REQUANTISED[layout]),
    }


FRONTEND = scenarios(
    _frontend,
    one_token={"tokens": 1, "rank": 128},
    decode={"tokens": 61, "rank": 1536},
    flash={"tokens": 257, "rank": 1024},
    pro={"tokens": 600, "rank": 1536},
)
ROOT_FUSION = scenarios(
    _root,
    one_token={"chunks": [(1, 7, 8)], "layout": "index-fp8", "heads": 8},
    short={"chunks": [(0, 13, 130), (2, 3, 4), (1, 90, 92)], "layout": "index-mxfp4", "heads": 72},
    prefill={"chunks": [(2, 0, 530)], "layout": "index-mxfp4"},
    mixed={"chunks": [(0, 13, 300), (2, 3, 4), (1, 90, 92)], "layout": "index-fp8", "heads": 72},
)
