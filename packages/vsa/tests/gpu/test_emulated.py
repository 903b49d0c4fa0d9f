"""The Blackwell kernels on a Hopper GPU, through the emulator. The `backend` fixture gives them other tests too."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from compiled import with_helpers
from emulated import TIMINGS, built, posing
from planted_faults import FAULTS
from sanitizer import sanitize
from video_cases import draw, results

from attn_core import BackendWarning, UnsupportedError, explain
from attn_core._conformance import cases_of, run_case
from attn_core._dispatch import choice, devices, verdicts
from attn_core.plugin.bench import run_race
from attn_vsa._bench import block_sparse as bench
from attn_vsa._bench.workloads import Shape
from attn_vsa._plugin import PLUGIN, SM100
from attn_vsa.compat.fastvideo_kernel import block_sparse_attn_bwd_sm100a as fastvideo

pytestmark = pytest.mark.gpu
HERE, GPU = Path(__file__).parents[1], torch.device("cuda", 0)
(APPROXIMATE,) = (x for x in PLUGIN.implementations if (x.name, x.op) == (SM100.name, "approximate_attention"))


@pytest.mark.parametrize("timing", TIMINGS)
@pytest.mark.parametrize("case", cases_of(SM100), ids=str)
def test_conformance(case, timing):
    with posing(f"vsa-{timing}"):
        run_case(case, GPU)


@pytest.mark.parametrize("case", [case for case in cases_of(APPROXIMATE) if case.dtype == torch.bfloat16], ids=str)
def test_approximate_attention(case):
    with posing("vsa-delayed"):
        run_case(case, GPU)


@pytest.mark.parametrize("timing", TIMINGS)
def test_wan_480p(timing, record_property):
    inputs, grad, options = draw({"grid": (21, 30, 52), "sparsity": 0.8})
    exact = results([x.float() for x in inputs], grad, **options, backend="reference")
    with posing(f"vsa-{timing}"):
        got = results(inputs, grad, **options, backend="vsa.sm100")
    errors = [((one - other).norm() / other.norm()).item() for one, other in zip(got, exact, strict=True)]
    record_property("errors", errors)
    assert all(error < 1e-2 for error in errors)


@pytest.mark.parametrize("fault", ["delayed", *FAULTS])
def test_a_planted_fault_is_caught(fault, record_property):
    """The first image has none."""
    command = [sys.executable, HERE / "planted_faults.py", built(f"vsa-{fault}").name]
    result = subprocess.run(command, capture_output=True, env=with_helpers(), text=True, timeout=120)
    assert "running" in result.stdout, result.stderr
    verdict = re.search(r"Assertion `.*|^AssertionError: .*|CUDA error: .*|launch failure", result.stderr, re.MULTILINE)
    record_property("verdict", verdict and verdict[0])
    assert bool(result.returncode) == bool(verdict) == (fault in FAULTS), result.stderr


def test_under_compute_sanitizer():
    """Its other tools cannot follow the emulator's threads, which do each other's work."""
    sanitize("memcheck", "4attn3vsa", HERE / "launch_scenarios.py", "vsa.sm100", built("vsa-immediate").name)


@pytest.mark.usefixtures("without_libraries")
def test_it_is_chosen_only_once_verified():
    inputs, grad, options = draw({"grid": (4, 4, 8), "topk": 1})
    with posing("vsa-immediate"):
        with pytest.warns(BackendWarning, match="run `attn verify vsa.sm100`"):
            results(inputs, None, **options)
        verdicts.record(SM100, devices.query(GPU), passed=True)
        choice.forget_choices()
        assert explain(results, inputs, grad, **options).selected == "vsa.sm100"
        assert fastvideo.is_supported(inputs[0].transpose(1, 2), torch.full((2,), 64, device=GPU))


@pytest.mark.usefixtures("without_libraries")
def test_an_image_is_not_launched_on_another_architecture():
    inputs, _, options = draw({"grid": (4, 4, 8), "topk": 1})
    expected = results(inputs, None, **options, backend="vsa.triton")
    with posing("vsa-immediate", (10, 3)):
        with pytest.warns(BackendWarning, match='reinstall it with TORCH_CUDA_ARCH_LIST="10.3"') as warnings:
            got = [results(inputs, None, **options)[0] for _ in range(2)]
        assert [each.category for each in warnings].count(BackendWarning) == 1
        assert torch.equal(got[1], expected[0])
        assert fastvideo.is_supported(inputs[0].transpose(1, 2), torch.full((2,), 64, device=GPU))
        with pytest.raises(UnsupportedError, match="has no image for sm103"):
            results(inputs, None, **options, backend="vsa.sm100")


def test_the_benchmark_pins_it(monkeypatch):
    monkeypatch.setattr(bench, "_OF_GB300", [Shape(heads=2, tokens=512, topk=2)])
    with posing("vsa-immediate"):
        rows = [run_race(build(), GPU, 1) for build in bench.blackwell(GPU).races]
    assert [[(each.name, each.failure) for each in row.entries[:2]] for row in rows] == [
        [("vsa.sm100", None), ("vsa.triton", None)]
    ] * 2
