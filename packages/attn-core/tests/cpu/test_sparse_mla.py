"""The `sparse_mla` op on its reference: against oracles, inside a program, and with bad input."""

import threading
import time
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from attn_core import Fp8Output, KVPool, QueryRope, Signals, sparse_mla
from attn_core._conformance import cases_of, run_case
from attn_core._dispatch.discovery import registry
from attn_sparse_mla_v4.distributed import merge_weights

CASES = [case for case in cases_of(registry().ranked("sparse_mla")[-1]) if case.dtype == torch.bfloat16]
quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_reference_passes_its_cases(case):
    run_case(case, torch.device("cpu"))


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def draw(queries=4, heads=3, dim=16, slots=20, width=6):
    torch.manual_seed(0)
    indices = torch.rand(queries, slots).argsort()[:, :width].int()
    return torch.randn(queries, heads, dim, dtype=torch.float64), KVPool(torch.randn(slots, dim).double(), indices)


@quick
@given(st.integers(1, 5), st.integers(1, 4), st.sampled_from([8, 32, 576]), st.integers(1, 20))
def test_equals_sdpa_with_the_sink_as_a_key_without_value(queries, heads, dim, width):
    (q, kv), sink = draw(queries, heads, dim, width=width), torch.randn(heads)
    rows = torch.cat([kv.cache, kv.cache.new_zeros(1, dim)]).expand(heads, -1, -1)
    bias = q.new_full((queries, 21), -torch.inf).scatter(1, kv.indices.long(), 0).repeat(heads, 1, 1)
    bias[..., -1] = sink[:, None]
    expected = scaled_dot_product_attention(q.transpose(0, 1), rows, rows[..., :512], bias).transpose(0, 1)
    torch.testing.assert_close(sparse_mla(q, kv, sink=sink), expected)


@quick
@given(st.integers(0, 6), st.sampled_from([0.3, torch.inf, -torch.inf]))
def test_parts_merge_into_the_whole(cut, logit):
    (q, kv), sink = draw(), torch.full((3,), logit)
    kv.indices[0] = -1
    outs, lses = zip(
        *(sparse_mla(q, KVPool(kv.cache, x), return_lse=True) for x in kv.indices.tensor_split([cut], 1)), strict=True
    )
    weights, lse = merge_weights(torch.stack(lses), sink)
    merged = (torch.stack(outs) * weights[..., None]).sum(0)
    torch.testing.assert_close((merged, lse), sparse_mla(q, kv, sink=sink, return_lse=True), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("shape", [(0, 3, 16), (4, 0, 16), (2, 0, 3, 16)])
def test_empty_queries_give_empty_results(shape):
    indices = torch.zeros(*shape[:-2], 5, dtype=torch.int32)
    out, lse = sparse_mla(torch.zeros(shape), KVPool(torch.zeros(9, 16), indices), return_lse=True)
    assert (out.shape, lse.shape) == (shape, shape[:-1])


def test_waits_for_a_producer_on_another_thread():
    q, kv = draw()
    late, signals = torch.full_like(q, torch.nan), Signals(q_ready=ints(0, 0), status=ints(0), rows_per_flag=2)

    def produce():
        for flag in range(2):
            time.sleep(0.02)
            late[2 * flag :][:2] = q[2 * flag :][:2]
            signals.q_ready[flag] = 1

    (producer := threading.Thread(target=produce)).start()
    assert torch.equal(sparse_mla(late, kv, signals=signals), sparse_mla(q, kv))
    producer.join()
    signals.check()


def test_a_flag_that_never_comes_ends_in_an_error_that_can_be_read():
    signals = Signals(q_ready=ints(1, 1, 0, 1), status=ints(0), o_ready=ints(*[0] * 8), timeout=0.01)
    sparse_mla(*draw(), signals=signals)
    with pytest.raises(TimeoutError, match=r"q_ready\[2\] was not raised within 0.01 s"):
        signals.check()
    assert not signals.o_ready.any()
    signals.reset()
    assert not signals.q_ready.any()
    signals.check()


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_as_one_graph_with_every_option(dynamic):
    (case,) = [case for case in CASES if case.name == "all_fused" and case.dims["d_qk"] == 512]
    problem = case.scenario(case.inputs(torch.device("cpu")))
    pools, fused = [pool.argument for pool in problem.pools], problem.options["fp8_out"]

    def run(function):
        signals = Signals(q_ready=ints(1, 1), status=ints(0), o_ready=ints(*[0] * 12), rows_per_flag=3)
        buffers = Fp8Output.allocate(problem.q, 16, fused.positions, fused.cos_sin)
        options = {**problem.options, "fp8_out": buffers, "out": torch.zeros_like(problem.q), "signals": signals}
        _, lse = function(problem.q, *pools, **options, max_sms=2, return_lse=True)
        return options["out"], lse, buffers.values.view(torch.uint8), buffers.scales, signals.o_ready

    torch.compiler.reset()
    compiled = torch.compile(sparse_mla, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    assert all(map(torch.equal, run(compiled), run(sparse_mla)))


Q = torch.zeros(4, 8, 512, dtype=torch.bfloat16)
KV = KVPool(Q.new_zeros(10, 512), torch.zeros(4, 3, dtype=torch.int32))
PAGES = torch.zeros(2, 4, 1, 584, dtype=torch.uint8)
POSITIONS, TABLE = torch.zeros(4, dtype=torch.int64), torch.zeros(9, 64)
FUSED = Fp8Output.allocate(Q, 2, POSITIONS, TABLE)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": Q[0]}, r"q has shape \(8, 512\); it takes \[tokens, heads, D\]"),
        ({"q": Q.new_zeros(4, 8, 516)[..., :512]}, "q has strides .* multiples of 8"),
        ({"q": Q.new_zeros(4, 8, 520)[..., 2:514]}, "q starts 4 bytes past a multiple of 16"),
        ({"kv": KV.cache}, "kv has type Tensor; it takes an attn_core.KVPool"),
        ({"kv": replace(KV, cache=KV.cache.half())}, "kv.cache has dtype float16; it takes bfloat16, uint8"),
        ({"kv": replace(KV, cache=Q)}, r"kv.cache has shape \(4, 8, 512\); it takes \[slots, 512\]"),
        ({"kv": replace(KV, cache=PAGES.new_zeros(2, 4, 1, 528))}, "kv.layout is None, and rows of 528 bytes can have"),
        ({"kv": replace(KV, cache=PAGES, layout="v5")}, "kv.layout is 'v5'; here it takes 'v4', "),
        (
            {"kv": replace(KV, cache=PAGES.new_zeros(2, 4, 1, 656))},
            r"the layout 'v3.2', of 576 channels; it takes one of q's 512",
        ),
        ({"kv": replace(KV, cache=PAGES[:, ::2])}, "kv.cache has strides"),
        ({"kv": replace(KV, cache=PAGES.new_zeros(2, 3, 1, 584))}, "a page stride that is a multiple of 16 from 1752"),
        ({"extra_kv": replace(KV, indices=KV.indices.long())}, "extra_kv.indices has dtype int64; it takes int32"),
        ({"extra_kv": replace(KV, indices=None)}, "extra_kv.indices has type NoneType"),
        ({"kv": replace(KV, indices=KV.indices[:2])}, r"kv.indices has shape \(2, 3\); it takes q's \(4,\)"),
        ({"kv": replace(KV, lengths=ints(1))}, r"kv.lengths has shape \(1,\); it takes \(4,\)"),
        ({"sink": torch.zeros(7)}, r"sink has shape \(7,\)"),
        ({"out": Q[:, :4].clone()}, r"out has shape \(4, 4, 512\); it takes the result's, \(4, 8, 512\)"),
        ({"out": Q}, "out overlaps q in memory"),
        ({"out": Q.clone()[:1].expand_as(Q)}, "out has shape .* its elements must not overlap"),
        ({"q_rope": QueryRope(POSITIONS, None)}, "q_rope.cos_sin has type NoneType"),
        ({"q_rope": QueryRope(POSITIONS[:3], TABLE)}, r"q_rope.positions has shape \(3,\)"),
        ({"q_rope": QueryRope(POSITIONS, TABLE[:, :7])}, "with an even R up to 512"),
        ({"q_rope": QueryRope(POSITIONS, TABLE, -1)}, "q_rope.eps is -1"),
        ({"q_rope": QueryRope(POSITIONS, TABLE[:, :32]), "fp8_out": FUSED}, "fp8_out.cos_sin has 64 columns"),
        ({"fp8_out": replace(FUSED, scales=None)}, "fp8_out.scales has type NoneType"),
        ({"fp8_out": replace(FUSED, values=FUSED.values[:, :1])}, r"fp8_out.values has shape \(4, 1, 2048\)"),
        ({"signals": Signals(q_ready=ints(1, 1, 1, 1))}, "signals.status is None"),
        ({"signals": Signals(q_ready=ints(1), status=ints(0))}, "signals.q_ready .* at least 4 contiguous"),
        ({"signals": Signals(o_ready=ints(0, 0, 0, 0))}, "signals.o_ready .* at least 8 contiguous"),
        ({"signals": Signals(timeout=torch.inf)}, "signals.timeout is inf"),
        ({"max_sms": 0}, "max_sms is 0; it takes an int from 1"),
        ({"scale": 0}, "scale is 0"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(change, message):
    out = torch.ones_like(Q)
    with pytest.raises((TypeError, ValueError), match=message):
        sparse_mla(**{"q": Q, "kv": KV, "out": out, **change})
    assert out.all()


def test_attn_check_names_the_first_bad_entry(monkeypatch):
    monkeypatch.setenv("ATTN_CHECK", "1")
    indices = ints([0, -1, 99], [0, 10, 3], [0, 0, 0], [0, 0, 0])
    with pytest.raises(ValueError, match=r"kv.indices\[1, 1\] is 10; it takes -1 to 9"):
        sparse_mla(Q, KVPool(KV.cache, indices, ints(2, 3, 0, 1)))
    with pytest.raises(ValueError, match=r"q_rope.positions\[0\] is 9"):
        sparse_mla(Q, KV, q_rope=QueryRope(POSITIONS + 9, TABLE))
