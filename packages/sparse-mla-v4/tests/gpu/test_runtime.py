"""How the GPU backends behave inside a program: sizes, graphs, compilation and other streams."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from emulated import is_emulated

from attn_core import KVPool, Signals, sparse_mla
from attn_core._ops.sparse_mla.problem import OUT_LIMITS, judge
from attn_sparse_mla_v4 import allocate_cache, write_cache

pytestmark = pytest.mark.gpu


def normal(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16) / 10


def zeros(count):
    return torch.zeros(count, dtype=torch.int32, device="cuda")


def draw(rows, heads=64, width=300, slots=1024):
    write_cache(cache := allocate_cache(slots // 64, 64, device="cuda"), torch.arange(slots).cuda(), normal(slots, 512))
    return normal(rows, heads, 512) * 10, KVPool(cache, torch.randint(slots, (rows, width), device="cuda").int())


def assert_matches_reference(out, q, kv):
    judge("out", out, sparse_mla(q.float(), kv, backend="reference"), OUT_LIMITS)


@pytest.fixture
def signalled(backend):
    if backend == "mla.sm80":
        pytest.skip("takes no signals")
    return backend


def test_70000_queries(backend):
    q, kv = draw(70000, heads=8, width=40)
    assert_matches_reference(sparse_mla(q, kv, backend=backend), q, kv)


@pytest.mark.parametrize("is_fp8", [False, True])
def test_a_pool_beyond_4_gib(backend, is_fp8):
    slots, q = 2**23 if is_fp8 else 2**22 + 256, normal(4, 64, 512)
    last, rows = torch.arange(slots - 256, slots, device="cuda"), normal(256, 512)
    if is_fp8:
        write_cache(cache := allocate_cache(slots // 64, 64, device="cuda"), last, rows)
    else:
        cache = q.new_full((slots, 512), torch.nan).index_copy_(0, last, rows)
    indices = last.int().view(4, 64)
    end = KVPool(cache[-4:] if is_fp8 else rows.float(), indices - (slots - 256))
    assert_matches_reference(sparse_mla(q, KVPool(cache, indices), backend=backend), q, end)


@pytest.mark.parametrize("rows", [2, 300])
def test_a_cuda_graph_follows_new_selections_and_cache_writes(backend, rows):
    (q, kv), slots, new_rows = draw(rows), torch.arange(-2, 500, device="cuda"), normal(502, 512)
    kv = replace(kv, lengths=zeros(rows))
    sparse_mla(q, kv, backend=backend)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        write_cache(kv.cache, slots, new_rows)
        out = sparse_mla(q, kv, backend=backend)
    for _ in range(3):
        kv.indices.random_(-1, 1024)
        kv.lengths.random_(301)
        new_rows.copy_(normal(502, 512))
        graph.replay()
        assert_matches_reference(out, q, kv)


def test_compiles_as_one_graph(backend):
    q, kv = draw(5)
    compiled = torch.compile(sparse_mla, fullgraph=True)
    assert all(map(torch.equal, *(run(q, kv, return_lse=True, backend=backend) for run in (compiled, sparse_mla))))


@pytest.mark.parametrize(("rows", "heads"), [(400, 128), (900, 16), (16, 128), (1, 64)])
@pytest.mark.parametrize("is_fp8", [False, True])
def test_repeats_bit_for_bit_from_a_cold_start(backend, rows, heads, is_fp8):
    q, kv = draw(rows, heads)
    kv = kv if is_fp8 else replace(kv, cache=normal(1024, 512))
    first, evictor = sparse_mla(q, kv, backend=backend), torch.empty(2**25, device="cuda")
    for _ in range(3 if is_emulated() else 300):
        evictor.zero_()
        assert torch.equal(sparse_mla(q, kv, backend=backend), first)


def assert_a_graph_agrees_with_calls_in_turn(chain):
    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = chain(lambda: None)
    graph.replay()
    assert torch.equal(out, expected)


@pytest.mark.parametrize(("rows", "heads"), [(1, 64), (16, 128), (200, 64)])
def test_a_call_that_starts_early_waits_for_the_one_before(backend, rows, heads):
    q, kv = draw(rows, heads)

    def chain(between):
        out = q
        for _ in range(20):
            out = sparse_mla(out, kv, scale=30.0, backend=backend)
            between()
        return out

    assert_a_graph_agrees_with_calls_in_turn(chain)


def test_the_merge_waits_for_a_sink_that_the_call_before_writes(backend):
    q, kv = draw(1)

    def chain(between):
        results = [(q, torch.zeros(1, 64, device="cuda"))]
        for step in range(1, 20):
            results.append(sparse_mla(q, kv, sink=results[-1][1][0], scale=step / 20, return_lse=True, backend=backend))
            between()
        return torch.stack([out for out, _ in results])

    assert_a_graph_agrees_with_calls_in_turn(chain)


@pytest.mark.parametrize("heads", [16, 128])
def test_overlaps_with_a_producer_on_another_stream(signalled, heads):
    q, kv = draw(64, heads)
    late_q, late = torch.empty_like(q), replace(kv, indices=torch.empty_like(kv.indices))
    signals = Signals(q_ready=zeros(8), status=zeros(1), o_ready=zeros(128), rows_per_flag=8, timeout=5.0)
    producer, raised_before = torch.cuda.Stream(), zeros(128)

    def produce():
        for flag, rows in enumerate(slice(first, first + 8) for first in range(0, 64, 8)):
            torch.cuda._sleep(100_000_000 if is_emulated() else 2_000_000)
            raised_before.copy_(signals.o_ready)
            late_q[rows], late.indices[rows] = q[rows], kv.indices[rows]
            signals.q_ready[flag : flag + 1].fill_(1)

    # Loading a kernel can wait for the device, so each of them runs once before anything waits.
    produce()
    expected = sparse_mla(late_q, late, signals=signals, max_sms=16, backend=signalled)
    late_q.fill_(torch.nan)
    late.indices.fill_(-1)
    signals.reset()
    torch.cuda.synchronize()

    out = sparse_mla(late_q, late, signals=signals, max_sms=16, backend=signalled)
    with torch.cuda.stream(producer):
        produce()
    torch.cuda.synchronize()
    signals.check()
    assert_matches_reference(expected, q, kv)
    assert torch.equal(out, expected)
    assert signals.o_ready.all()
    assert not raised_before[112:].any()
    assert raised_before[:96].all() == (signalled != "mla.triton")


@pytest.mark.parametrize("heads", [64, 128])
def test_a_flag_that_never_comes_leaves_the_context_usable(signalled, heads):
    q, kv = draw(500, heads)
    signals = Signals(q_ready=zeros(500) + 1, status=zeros(1), o_ready=zeros(1000), timeout=0.05)
    signals.q_ready[137] = 0
    sparse_mla(q, kv, signals=signals, max_sms=100 if signalled == "mla.sm100" else None, backend=signalled)
    with pytest.raises(TimeoutError, match=r"q_ready\[137\]"):
        signals.check()
    assert not signals.o_ready[274:276].any()
    assert_matches_reference(sparse_mla(q, kv, backend=signalled), q, kv)


AOT_PROGRAM = """
import os, sys, torch
os.environ["ATTN_AOT_ONLY"] = "1"
q = torch.randn(2, 64, 512, device="cuda", dtype=torch.bfloat16)
started = []
spawning = ("subprocess.Popen", "os.system", "os.posix_spawn")
sys.addaudithook(lambda event, args: event in spawning and started.append(args))
from attn_core import KVPool, sparse_mla
assert sparse_mla(q, KVPool(q[0], torch.zeros(2, 300).int().cuda()), backend="mla.sm90").isfinite().all()
print(started, "triton" in sys.modules)
"""


@pytest.mark.usefixtures("hopper")
def test_the_image_needs_no_compiler():
    assert subprocess.check_output([sys.executable, "-c", AOT_PROGRAM], text=True).strip() == "[] False"
