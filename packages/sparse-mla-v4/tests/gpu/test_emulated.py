"""The Blackwell image on a Hopper GPU, through the emulator. The `backend` and `stages` fixtures give it more tests."""

import contextlib
import copy
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from cuts import NARROWEST, WIDEST, forcing
from emulated import TIMINGS, built, posing
from sanitizer import sanitize

from attn_core import sparse_mla
from attn_core._conformance import Declined, cases_of, run_case
from attn_core._ops.sparse_mla.problem import OUT_LIMITS, judge
from attn_core.plugin.bench import relative_error, run_race
from attn_sparse_mla_v4 import V4Attention, V4Config, V4State
from attn_sparse_mla_v4._bench import suites
from attn_sparse_mla_v4._bench.layer_workload import ERROR_LIMIT, _Recorder, _Selecting
from attn_sparse_mla_v4._layer import steps
from attn_sparse_mla_v4._layer.checkpoint import random_checkpoint
from attn_sparse_mla_v4._plugin import PLUGIN, SM100

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)


def cases(backend):
    return [case for each in PLUGIN.implementations if each.name == backend for case in cases_of(each)]


@pytest.mark.parametrize("timing", TIMINGS)
@pytest.mark.parametrize("cut", [None, (NARROWEST, 1), (WIDEST, 1), (WIDEST, 3)], ids=str)
@pytest.mark.parametrize("case", cases_of(SM100), ids=str)
def test_attention(case, cut, timing):
    with posing(f"v4-{timing}"), forcing(*cut) if cut else contextlib.nullcontext():
        run_case(case, GPU)


@pytest.mark.parametrize("timing", TIMINGS)
@pytest.mark.parametrize("case", cases("v4.sm100"), ids=str)
def test_gemms_and_logits(case, timing):
    is_declined = case.name.endswith("pages_of_32")
    with posing(f"v4-{timing}"), pytest.raises(Declined) if is_declined else contextlib.nullcontext():
        run_case(case, GPU)


@pytest.mark.parametrize("case", cases("v4.cuda"), ids=str)
def test_the_other_stages(case):
    """They have no asynchronous results."""
    with posing("v4-immediate"):
        try:
            run_case(case, GPU)
        except Declined as reason:
            pytest.skip(str(reason))


@pytest.mark.parametrize(("backend", "cut"), [("mla.sm100", "chosen"), ("mla.sm100", "widest"), ("v4.sm100", "chosen")])
def test_under_compute_sanitizer(backend, cut):
    built("v4-immediate")
    sanitize(
        "memcheck", "sparse_mla_|index_logits|v4_", Path(__file__).parents[1] / "launch_scenarios.py", backend, cut
    )


@pytest.mark.usefixtures("without_libraries")
def test_the_benchmark_takes_it_once_verified():
    with posing("v4-immediate", verified=True):
        ours = run_race(replace(suites.decode(GPU).races[0](), replays=False), GPU, 1).entries[0]
    assert (ours.name, ours.failure) == ("mla.sm100", None)


class Run:
    """Two chunks of a prefill and a decode step, with the given selections or else its own."""

    def __init__(self, layer, config, text, mxfp4, selections=(None,) * 3):
        state = V4State(config, sequences=1, pages=2, max_length=512, max_batch=512, mxfp4=mxfp4, device=GPU)
        self.calls, self.attended, self.selections, self.outs = [], [], [], []
        with torch.no_grad(), mock.patch.object(steps, "sparse_mla", self.attend), _Recorder() as recorder:
            for x, given in zip(text.split([300, 83, 1]), selections, strict=True):
                state.advance({0: len(x)})
                step = _Selecting(state, 0, layer._weights())
                step.given = given
                self.outs.append(step.run(x))
                self.selections.append(step.own)
        self.served = {call.func.name().partition("::")[2] for call in recorder.calls if call.func.namespace != "aten"}

    def attend(self, *arguments, fp8_out=None, **options):
        self.calls.append(copy.deepcopy((arguments, options)))
        self.attended.append(sparse_mla(*arguments, **options))
        return sparse_mla(*arguments, **options, fp8_out=fp8_out)


@pytest.mark.parametrize("fp8", [False, True], ids=["bf16_weights", "fp8_weights"])
@pytest.mark.parametrize("ratio", [4, 128], ids=["csa", "hca"])
@pytest.mark.parametrize("config", [V4Config.flash(), V4Config.pro()], ids=["flash", "pro"])
def test_a_layer_agrees_with_hopper(config, ratio, fp8, monkeypatch, record_property):
    """The keys have the size of those that FlashMLA's limits are for. The indexer is made to start early."""
    monkeypatch.setenv("ATTN_AOT_ONLY", "1")
    config, is_pro = replace(config, ratios=(ratio,), index_topk=64), config.heads > 64
    layer, checkpoint = V4Attention(config, 0, fp8=fp8, device=GPU), random_checkpoint(config, 0, GPU)
    for name in ("kv_norm", "compressor.norm"):
        checkpoint[f"layers.0.attn.{name}.weight"] /= 10
    layer.load_checkpoint(checkpoint)
    torch.manual_seed(0)
    text = torch.randn(384, config.hidden_size, device=GPU, dtype=torch.bfloat16)

    hopper = Run(layer, config, text, is_pro)
    with posing("v4-delayed", verified=True):
        (prepared := copy.deepcopy(layer)).load_checkpoint(checkpoint)
        ours = Run(prepared, config, text, is_pro, hopper.selections)
    assert not fp8 or prepared._fastest("wo_b").scales.dtype == torch.int32
    assert ours.served == {name.replace("sm90", "sm100") for name in hopper.served}
    assert not any("reference" in name for name in ours.served)
    assert ("cuda_root_fusion" in ours.served) == (fp8 and ratio == 4)
    for own, given in zip(ours.selections, hopper.selections, strict=True):
        assert torch.isin(own[-1], given[-1]).float().mean() > 0.9

    with forcing(NARROWEST, 2):  # another order of the same sums, for a scale of what rounding does to the output
        control = Run(layer, config, text, is_pro, hopper.selections)
    replayed = [sparse_mla(*arguments, **options) for arguments, options in ours.calls]
    compared = {
        "attention": (ours.attended, replayed),
        "out": (ours.outs, hopper.outs),
        "control": (control.outs, hopper.outs),
    }
    for name, (got, wanted) in compared.items():
        record_property(name, [round(float(relative_error(*pair)), 5) for pair in zip(got, wanted, strict=True)])
    for step in range(3):
        judge("attention on equal inputs", ours.attended[step], replayed[step], OUT_LIMITS)
        # An FP8 product's rounding moves codes in the quantisers after it.
        if not fp8:
            judge("attention", ours.attended[step], hopper.attended[step], OUT_LIMITS)
        assert relative_error(ours.outs[step], hopper.outs[step]) < (ERROR_LIMIT if fp8 else 2**-7)
