"""The indexer's stages on the CPU. test_gpu_indexer.py has their kernels."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attn_core._conformance import cases_of, run_case
from attn_core._dispatch.discovery import registry
from attn_sparse_mla_v4 import IndexKeys, allocate_cache, index_logits, learned_topk, read_cache, write_cache
from attn_sparse_mla_v4._bench import selection
from attn_sparse_mla_v4._ops.topk.cases import selection as sorted_selection

CASES = [
    case
    for op in ("index_logits", "learned_topk")
    for case in cases_of(registry().op(op).reference_implementation())
    if case.dtype == torch.float32
]


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def fp8(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(torch.float8_e4m3fn)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_reference_conforms(case):
    run_case(case, torch.device("cpu"))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats(width=16), max_size=30), st.integers(0, 33), st.sampled_from([torch.half, torch.double]))
def test_topk_of_any_values(values, k, dtype):
    assert learned_topk(torch.tensor([values], dtype=dtype), k).tolist() == [sorted_selection(values, k)]


def test_topk_selects_what_torch_does_where_nothing_ties():
    logits = torch.randperm(4000).view(4, -1).float()
    logits[0, 17], logits[1, 5] = math.nan, math.inf
    assert torch.equal(learned_topk(logits, 40), logits.topk(40).indices.sort().values.int())


def test_zeros_fill_a_selection_from_the_lowest_index():
    logits = torch.zeros(1, 8320)
    logits[0, 8000:8100], logits[0, :1000:2] = 1, -0.0
    assert learned_topk(logits, 2048).tolist() == [[*range(1948), *range(8000, 8100)]]


def test_topk_counts_from_the_start_and_pads_short_rows():
    logits = torch.tensor([[9.0, 1, 3, 2, 9]] * 3)
    result = learned_topk(logits, 2, row_starts=ints(1, 3, 2), row_ends=ints(4, 4, 2))
    assert result.tolist() == [[1, 2], [0, -1], [-1, -1]]


def test_logits_of_a_written_cache():
    cache, table = allocate_cache(3, 2, "index-fp8"), ints([2, 0])
    write_cache(cache, torch.arange(6), fp8(6, 128).float() * 37)
    q, weights = fp8(1, 4, 128), torch.tensor([[1.0, -2, 3, 0.5]])
    expected = weights @ (q[0].float() @ read_cache(cache, ints(4, 5, 0)).float().T).relu()
    logits = index_logits(q, IndexKeys.from_cache(cache, table), weights, row_ends=ints(3))
    torch.testing.assert_close(logits, torch.nn.functional.pad(expected, (0, 1), value=-math.inf))


def test_a_batch_without_context_selects_nothing():
    keys, ends = IndexKeys.from_cache(allocate_cache(1, 64, "index-fp8"), ints([-1], [-1])), ints(0, 0)
    logits = index_logits(fp8(2, 64, 128), keys, torch.ones(2, 64), row_ends=ends)
    assert learned_topk(logits, 4, row_ends=ends).tolist() == [[-1] * 4] * 2


def test_both_stages_compile_as_one_graph():
    def select(q, codes, weights, ends):
        logits = index_logits(q, IndexKeys(codes, torch.ones(len(codes))), weights, row_ends=ends)
        return learned_topk(logits, 5, row_ends=ends)

    compiled = torch.compile(select, fullgraph=True, backend="aot_eager")
    for count in (20, 33):
        arguments = fp8(2, 4, 16), fp8(count, 16), torch.ones(2, 4), ints(3, count)
        assert torch.equal(compiled(*arguments), select(*arguments))


@pytest.mark.parametrize("requests", [0, 2])
def test_the_logits_benchmark_notices_a_wrong_result(requests):
    workload = selection._Logits(requests, 2, 128, torch.device("cpu"))
    assert workload.error("", workload.run()) < 1e-5
    assert workload.error("", -workload.run()) > 1


LOGITS = torch.zeros(2, 8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"logits": LOGITS[0]}, r"logits has shape \(8,\); it takes 2 dimensions"),
        ({"logits": LOGITS[:, ::2]}, r"logits has strides \(8, 2\)"),
        ({"logits": LOGITS.int()}, "logits has dtype int32"),
        ({"k": -1}, "k is -1; it takes an int from 0"),
        ({"k": 2.0}, "k is 2.0"),
        ({"row_starts": torch.tensor([0, 0])}, "row_starts has dtype int64; it takes int32"),
        ({"row_ends": ints(1, 2, 3)}, r"row_ends has shape \(3,\)"),
        ({"row_ends": ints(1, 2).to("meta")}, "row_ends is on device meta"),
        ({"out": ints([0, 0])}, r"out has shape \(1, 2\); it takes \[T, k\], \(2, 2\)"),
        ({"out": ints([0, 0]).expand(2, 2)}, "its elements must not overlap"),
        ({"out": LOGITS.view(torch.int32)[:, :2]}, "out overlaps logits"),
    ],
)
def test_bad_input_to_topk(changes, message):
    with pytest.raises(ValueError, match=message):
        learned_topk(**{"logits": LOGITS, "k": 2, **changes})
    assert not LOGITS.any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": fp8(2, 4, 16).float()}, "q has dtype float32; it takes float8_e4m3fn"),
        ({"q": fp8(2, 4, 8)}, "D a multiple of 16"),
        ({"keys": (fp8(8, 16), torch.ones(8))}, "keys has type tuple"),
        ({"keys": IndexKeys(fp8(8, 32), torch.ones(8))}, r"keys.codes has shape \(8, 32\); it takes \[N, 16\]"),
        ({"keys": IndexKeys(fp8(8, 24)[:, :16], torch.ones(8))}, r"keys.codes has strides \(24, 1\)"),
        ({"keys": IndexKeys(fp8(8, 16), torch.ones(7))}, r"keys.scales has shape \(7,\)"),
        (
            {"keys": IndexKeys(fp8(1, 8, 16), torch.ones(1, 8), ints([0]))},
            r"block_table has shape \(1, 1\); it takes 2",
        ),
        ({"keys": IndexKeys(fp8(0, 8, 16), torch.ones(0, 8), ints([0], [0]))}, "needs at least one page"),
        ({"weights": torch.ones(2, 3)}, r"weights has shape \(2, 3\)"),
        ({"row_starts": ints(0)}, r"row_starts has shape \(1,\)"),
        ({"relative": 1}, "relative is 1"),
        ({"max_sms": 0}, "max_sms is 0"),
        ({"out": LOGITS[:1]}, r"out has shape \(1, 8\)"),
        ({"keys": IndexKeys(fp8(8, 16), LOGITS[0])}, "out overlaps scales"),
    ],
)
def test_bad_input_to_logits(changes, message):
    good = {
        "q": fp8(2, 4, 16),
        "keys": IndexKeys(fp8(8, 16), torch.ones(8)),
        "weights": torch.ones(2, 4),
        "out": LOGITS,
    }
    with pytest.raises((TypeError, ValueError), match=message):
        index_logits(**{**good, **changes})
    assert not LOGITS.any()


def test_attn_check_names_a_bound_out_of_range(monkeypatch):
    monkeypatch.setenv("ATTN_CHECK", "1")
    with pytest.raises(ValueError, match=r"row_ends\[1\] is 9; it takes 0 to 8"):
        learned_topk(LOGITS, 2, row_ends=ints(8, 9))
