"""The indexer's kernels at size, and inside a program."""

from functools import partial

import pytest
import torch
from emulated import is_emulated

from attn_core._conformance import cases_of, run_case
from attn_sparse_mla_v4 import index_logits, learned_topk, select_entries, selection_workspace
from attn_sparse_mla_v4._backends.cuda import topk
from attn_sparse_mla_v4._bench.selection import _Logits
from attn_sparse_mla_v4._plugin import PLUGIN

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)
CASES = [case for op in PLUGIN.ops for case in cases_of(op.reference_implementation()) if case.dtype == torch.bfloat16]
(TOPK,) = (each for each in PLUGIN.implementations if (each.name, each.op) == ("v4.sm90", "learned_topk"))
TOPK_CASES = [case for case in cases_of(TOPK) if case.name != "k_2049"]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_reference_conforms_on_a_gpu(case):
    run_case(case, GPU)


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("cut", [(256, 0), (512, 0), (512, 1), (512, 4)], ids=str)
@pytest.mark.parametrize("case", TOPK_CASES, ids=str)
def test_topk_with_any_cut(case, cut, monkeypatch):
    monkeypatch.setattr(topk, "best_cut", lambda *_: cut)
    run_case(case, GPU)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("levels", [8, 1e6])
@pytest.mark.parametrize(
    ("rows", "columns", "k"),
    [(3000, 15001, 512), (4, 2**18, 1024), (70000, 40, 7), (20, 2**20 + 3, 2048), (2, 2**26, 1)],
)
def test_topk_at_size_with_and_without_many_ties(rows, columns, k, levels, dtype):
    torch.manual_seed(0)
    logits = (torch.randn(rows, columns, device=GPU) * levels).round().to(dtype)
    ends = torch.randint(columns + 1, (rows,), device=GPU).int()
    ours, expected = (learned_topk(logits, k, row_ends=ends, backend=name) for name in (None, "reference"))
    assert torch.equal(ours, expected)
    assert torch.equal(learned_topk(logits, k, row_ends=ends, ordered=False).sort().values, expected.sort().values)


@pytest.mark.parametrize("heads", [32, 64])
def test_logits_of_one_long_request_among_short_ones(heads):
    workload = _Logits(64, 1, 2**17, GPU, heads=heads, others=256)
    workload.out.fill_(-torch.inf)
    exact = index_logits(workload.q, workload.keys, workload.weights, row_ends=workload.ends, backend="reference")
    got, seen = workload.run(), exact.isfinite()
    assert torch.equal(got.isfinite(), seen)
    assert (got - exact)[seen].norm() < 1e-3 * exact[seen].norm()


@pytest.mark.parametrize("mxfp4", [False, True])
@pytest.mark.parametrize(("requests", "tokens"), [(0, 1500), (40, 1), (40, 2)])
def test_logits_repeat_bit_for_bit_and_match_the_reference(stages, requests, tokens, mxfp4):
    workload, evictor = _Logits(requests, tokens, 4096, GPU, mxfp4=mxfp4), torch.empty(2**25, device=GPU)
    call = partial(
        index_logits, workload.q, workload.keys, workload.weights, q_scales=workload.q_scales, row_ends=workload.ends
    )
    first, exact = call(backend=stages), call(backend="reference")
    seen = exact.isfinite()
    assert torch.equal(first.isfinite(), seen)
    assert (first - exact)[seen].norm() < 1e-3 * exact[seen].norm()
    for _ in range(2 if is_emulated() else 100):
        evictor.zero_()
        assert torch.equal(call(), first)


@pytest.mark.usefixtures("stages")
def test_a_cuda_graph_follows_new_context_lengths():
    workload = _Logits(5, 1, 4096, GPU)
    ends = workload.ends.flatten()
    learned_topk(workload.run(), 512, row_ends=ends)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        chosen = learned_topk(workload.run(), 512, row_ends=ends)
    for lengths in ([4096, 0, 513, 100, 3000], [0] * 5):
        ends.copy_(torch.tensor(lengths))
        workload.out.fill_(torch.nan)
        graph.replay()
        logits = index_logits(workload.q, workload.keys, workload.weights, row_ends=workload.ends)
        assert torch.equal(chosen, learned_topk(logits, 512, row_ends=ends, backend="reference"))
    assert (chosen == -1).all()


def test_a_million_tokens_of_context_stay_within_the_workspace():
    workload, keys = _Logits(0, 4096, 2**18, GPU), 2**18
    last, out = workload.run()[-40:].clone(), torch.empty(4096, 1024, dtype=torch.int32, device=GPU)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    select_entries(workload.q, workload.keys, workload.weights, 1024, row_ends=workload.ends, out=out)
    assert torch.cuda.max_memory_allocated() - before == selection_workspace(4096, keys) <= 2**28
    assert torch.equal(out[-40:], learned_topk(last, 1024, row_ends=workload.ends[-40:], backend="reference"))
