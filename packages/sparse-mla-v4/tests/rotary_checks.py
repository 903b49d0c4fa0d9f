"""Checks, for any backend, that a position beyond the rotary table spoils its own row and no other."""

import torch

import attn_sparse_mla_v4 as v4
from attn_core import Fp8Output, KVPool, QueryRope, sparse_mla

INSIDE, BEYOND = [3, 9, -1, 0, 8, 5], [3, 10, -1, 2**32 + 1, 8, 5]
SPOILED = [1, 3]


def _table(device):
    angles = torch.linspace(0, 40, 320, device=device).view(10, 32)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def _compare(run, device):
    """`run` takes positions and a table, and returns [rows, ..., channels] with the rotary channels last."""
    good, bad = (run(torch.tensor(each, device=device), _table(device)).float() for each in (INSIDE, BEYOND))
    others = [row for row in range(len(INSIDE)) if row not in SPOILED]
    assert good.isfinite().all()
    assert torch.equal(bad[others], good[others])
    assert not bad[SPOILED][..., -64:].isfinite().any()


def check_sparse_mla(backend, device, dtype=torch.bfloat16, heads=16):
    q, cache = (torch.randn(shape, device=device, dtype=dtype) for shape in ((6, heads, 512), (200, 512)))
    kv = KVPool(cache, torch.randint(200, (6, 70), device=device, dtype=torch.int32))

    def fp8_out(positions, table):
        fused = Fp8Output.allocate(q, heads, positions, table)
        sparse_mla(q, kv, fp8_out=fused, backend=backend)
        return fused.values

    _compare(lambda *rotation: sparse_mla(q, kv, q_rope=QueryRope(*rotation), backend=backend), device)
    _compare(fp8_out, device)


def check_stages(backend, device):
    x, slots = torch.randn(6, 512, device=device, dtype=torch.bfloat16), torch.arange(6, device=device)

    def inserted(layout, rows):
        def run(positions, table):
            cache = v4.allocate_cache(1, 64, layout, device=device)
            v4.insert_rows(cache, slots, rows, positions=positions, cos_sin=table, backend=backend)
            return v4.read_cache(cache, slots)

        return run

    def quantized(positions, table):
        return v4.quantize(x, positions=positions, cos_sin=table, backend=backend).values

    def queries(positions, table):
        return v4.index_queries(x.view(6, 4, 128), x[:, :4], positions=positions, cos_sin=table, backend=backend)[0]

    for run in (inserted("v4", x), inserted("index-fp8", x[:, :128]), inserted("index-mxfp4", x[:, :128])):
        _compare(run, device)
    _compare(quantized, device)
    _compare(queries, device)
