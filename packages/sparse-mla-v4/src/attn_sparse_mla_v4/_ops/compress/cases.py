"""Conformance scenarios of the compressor."""

from typing import Any

import torch

from attn_sparse_mla_v4._ops.cache.cases import LAYOUTS
from attn_sparse_mla_v4._ops.compress.api import compress, save_state
from attn_sparse_mla_v4._ops.compress.args import Compressor
from attn_sparse_mla_v4._ops.problem import FAR_OUT, REQUANTISED, Bench, Close, Results, decoded, scenarios

_PAGE = 8


def compressor_of(bench: Bench, channels: int, ratio: int, layout: str, *, ring: bool = False) -> Compressor:
    """For three sequences, with 600 slots for entries."""
    width = channels * (2 if ratio == 4 else 1)
    if ring:
        state, table = (3, ratio * width // channels), bench.placed(torch.arange(3).int())[:, None].expand(3, 200)
    else:
        state, table = (40, _PAGE), bench.integers(0, 40, 3, 70, dtype=torch.int32)
        table[1, 2], table[1, 15] = -1, FAR_OUT
    return Compressor(
        ape=bench.normal(ratio, width, dtype=torch.float32),
        gain=bench.gain(channels),
        eps=1e-3,
        block_table=table,
        state=bench.normal(*state, 2 * width, dtype=torch.float32),
        cache=bench.cache(layout, 300, 2, channels),
        hadamard=layout == "index-mxfp4",
    )


def packed(bench: Bench, *chunks: tuple[int, int, int]) -> tuple[torch.Tensor, torch.Tensor]:
    """The positions and sequences of chunks, each a sequence and its span."""
    positions = torch.cat([torch.arange(start, end) for _, start, end in chunks])
    sequences = torch.cat([torch.full((end - start,), sequence) for sequence, start, end in chunks])
    return bench.placed(positions), bench.placed(sequences)


def _save(bench: Bench, *, ratio: int, tokens: int) -> Results:
    compressor = compressor_of(bench, bench.dims["channels"], ratio, "bf16")
    values, gates = bench.normal(tokens, 2 * compressor.ape.shape[1]).chunk(2, dim=1)
    positions, slots = bench.integers(-9, 500, tokens), bench.slots(tokens, 40 * _PAGE)
    save_state(compressor, values, gates, positions=positions, slots=slots, backend=bench.backend)
    return {"state": compressor.state}


def _compress(
    bench: Bench, *, ratio: int, layout: int, with_rows: bool = True, ring: bool = False, steep: bool = False
) -> Results:
    channels = bench.dims["channels"]
    name = LAYOUTS[channels][layout]
    compressor = compressor_of(bench, channels, ratio, name, ring=ring)
    # Chunks that begin a sequence, follow on from another's last position, decode, and name no sequence.
    positions, sequences = packed(bench, (0, -2, 131), (1, 131, 260), (2, 383, 384), (1, 18, 24), (7, 120, 128))
    rows: Any = bench.normal(len(positions), 2 * compressor.ape.shape[1]).chunk(2, dim=1)
    if steep:
        rows[1].mul_(64)
    slots = torch.arange(len(positions), device=bench.device) * 2
    slots[9], slots[13] = -1, 600
    compress(
        compressor,
        *rows if with_rows else (),
        positions=positions,
        sequences=sequences,
        slots=slots,
        cos_sin=bench.cos_sin(),
        backend=bench.backend,
    )
    return {"cache": Close(decoded(compressor.cache), REQUANTISED[name]), "state": compressor.state}


SAVE_STATE = scenarios(
    _save, csa={"ratio": 4, "tokens": 50}, hca={"ratio": 128, "tokens": 50}, one={"ratio": 4, "tokens": 1}
)
COMPRESS = scenarios(
    _compress,
    **{
        f"{kind}_{name}": {"ratio": ratio, **options}
        for kind, ratio in (("csa", 4), ("hca", 128))
        for name, options in {
            "paged": {"layout": 0},
            "from_the_state": {"layout": 1, "with_rows": False},
            "ring": {"layout": 2, "ring": True},
            "steep_gates": {"layout": 2, "steep": True},
        }.items()
    },
)
