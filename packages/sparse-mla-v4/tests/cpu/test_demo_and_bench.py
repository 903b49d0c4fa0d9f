import re
from functools import partial

import pytest
import torch

from attn_core.plugin import caches
from attn_sparse_mla_v4 import learned_topk
from attn_sparse_mla_v4._bench import layer, peers
from attn_sparse_mla_v4._bench.gemms import Stems
from attn_sparse_mla_v4._bench.layer_workload import LayerWorkload
from attn_sparse_mla_v4._bench.workloads import Shape, Workload
from attn_sparse_mla_v4._demo import _SMALL
from attn_sparse_mla_v4.compat import deep_gemm, flash_mla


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


def test_the_layer_demo(attn):
    report = attn("demo", "v4", "--prefill", 300, "--requests", 2, "--context", 403)
    assert re.search(r"stages +(\d+) calls, \1 of them on the reference, on the CPU", report)
    assert "error    0.00%" in report


class DeepGemm:
    """Our own interface, and plain products."""

    fp8_mqa_logits = staticmethod(deep_gemm.fp8_mqa_logits)
    fp8_paged_mqa_logits = staticmethod(deep_gemm.fp8_paged_mqa_logits)
    get_paged_mqa_logits_metadata = staticmethod(deep_gemm.get_paged_mqa_logits_metadata)

    def get_num_sms(self):
        return 1

    def fp8_gemm_nt(self, x, weight, out):
        self.fp8_einsum("br,dr->bd", x, weight, out)

    def fp8_einsum(self, expression, x, weight, out):
        wide = caches.from_fp8(weight[0], weight[1].repeat_interleave(128, -2))
        out.copy_(torch.einsum(expression, caches.from_fp8(*x), wide))


class SglangTopk:
    """Our own top-k, under its signatures."""

    def plan_topk_v2(self, seq_lens):
        return None

    def topk_transform_ragged_v2(self, scores, seq_lens, *, out_offsets, out_indices):
        learned_topk(scores, out_indices.shape[1], row_ends=seq_lens, out=out_indices)

    def topk_transform_paged_v2(self, scores, seq_lens, page_tables, out_page_indices, page_size, _, out_raw_indices):
        select = partial(learned_topk, scores, out_raw_indices.shape[1], row_ends=seq_lens)
        select(out=out_raw_indices)
        select(out=out_page_indices, block_table=page_tables, page_size=page_size)


@pytest.mark.parametrize("chunks", [[(0, 320)], [(400 + number, 1) for number in range(4)]], ids=["prefill", "decode"])
def test_the_assembled_layer_is_the_same_layer(chunks, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    workload = LayerWorkload(_SMALL, chunks, torch.device("cpu"))
    race = layer.race("", workload, [flash_mla, DeepGemm(), SglangTopk()])
    out, selection = race.contenders["assembled"]()
    assert race.error("assembled", (out, selection)) < race.error_limit
    assert race.error("V4Attention", race.contenders["V4Attention"]()) == 0
    assert race.error("assembled", (out, selection // 2)) > race.error_limit
    assert race.error("assembled", (out.flip(0), selection)) > race.error_limit
    labels = [each.label for each in layer.stage_races("step", workload)]
    assert labels[2:4] == ["step, 3: mm", "step, 4: reference_compress"]


def test_the_fusions_references_are_their_stages():
    stems = Stems(LayerWorkload(_SMALL, [(0, 21)], torch.device("cpu")))
    for fused, unfused in ((stems.frontend(), stems.unfused_frontend()), (stems.root(), stems.unfused_root())):
        assert torch.equal(fused[0].values.view(torch.uint8), unfused[0].values.view(torch.uint8))
        torch.testing.assert_close(fused[1:], unfused[1:])
