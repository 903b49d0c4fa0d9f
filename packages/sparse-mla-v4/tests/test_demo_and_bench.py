import re

import pytest
import torch

from attn_sparse_mla_v4.bench import peers
from attn_sparse_mla_v4.bench.workloads import Shape, Workload
from attn_sparse_mla_v4.compat import flash_mla


def test_the_demo(attn):
    report = attn("demo", "mla", "--context", 400, "--heads", 8)
    assert "a window of 128, and 100 of 100 entries" in report
    assert 0 < float(re.search(r"error +([\d.]+)%", report)[1]) < 0.5


def test_the_suites_say_that_they_need_a_gpu(attn):
    assert "none of these suites can run" in attn("bench", "mla-prefill", "mla-triton", status=1)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("requests", [0, 2])
def test_both_sides_of_a_race_are_checked(requests, fused, monkeypatch):
    """Our own FlashMLA interface stands in for the peer."""
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    shape = Shape(heads=64 if fused else 16, topk=20, keys=64, requests=requests, tokens=3, fused=fused)
    workload = Workload(shape, torch.device("cpu"))
    ours = workload.run(None)
    assert workload.error(ours) < 5e-3
    assert workload.error(peers.prepare(flash_mla, workload)()) < 5e-3
    workload.q.neg_()
    assert workload.error(ours) > 0.1
