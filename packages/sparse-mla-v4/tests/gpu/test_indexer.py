"""The indexer's kernels at size, and inside a program."""

from functools import partial

import pytest
import torch
from emulated import is_emulated

from attn_core._conformance import cases_of, run_case
from attn_sparse_mla_v4 import index_logits, learned_topk, select_entries, selection_workspace
from attn_sparse_mla_v4._bench.selection import _Logits
from attn_sparse_mla_v4._plugin import PLUGIN

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)
CASES = [case for op in PLUGIN.ops for case in cases_of(op.reference_implementation()) if case.dtype == torch.bfloat16]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_reference_conforms_on_a_gpu(case):
    run_case(case, GPU)


@pytest.mark.parametrize(("rows", "columns", "k"), [(3000, 5000, 512), (4, 2**18, 1024), (70000, 40, 7)])
def test_topk_at_size_with_many_ties(rows, columns, k):
    torch.manual_seed(0)
    logits = (torch.randn(rows, columns, device=GPU) * 8).round()
    ends = torch.randint(columns + 1, (rows,), device=GPU).int()
    ours, expected = (learned_topk(logits, k, row_ends=ends, backend=name) for name in (None, "reference"))
    assert torch.equal(ours, expected)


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
