"""Both backends against the fp32 reference on a real GPU, and under compute-sanitizer."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from attn_core._conformance.runner import cases_of, run_case
from attn_core.testing import conformance_test
from attn_vsa._plugin import SM90, TRITON

pytestmark = pytest.mark.gpu

test_sm90 = conformance_test("vsa.sm90")
test_triton = conformance_test("vsa.triton")


@pytest.mark.parametrize(
    "case",
    [case for case in cases_of(TRITON) if case.dims["head_dim"] == 128 and case.dtype == torch.bfloat16],
    ids=str,
)
def test_triton_with_the_tiles_of_other_gpus(case, monkeypatch):
    monkeypatch.setattr("attn_vsa.backends.triton_kernels.tuning.capability", lambda device: (12, 0))
    run_case(case, torch.device("cuda", 0))


@pytest.mark.parametrize(
    ("implementation", "tool"),
    [(SM90, "memcheck"), (SM90, "racecheck"), (SM90, "synccheck"), (TRITON, "memcheck")],
    ids=lambda value: getattr(value, "name", value),
)
def test_under_compute_sanitizer(implementation, tool):
    if implementation is SM90 and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer, of the CUDA toolkit, is not on the path")
    command = [
        *("compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--print-limit", "5"),
        *("--kernel-name", "regex=4attn3vsa|^forward|_gradient", "--show-backtrace", "no"),
        # The tool keeps earlier kernels' barriers too. When its table overflows it reports errors, or hangs.
        *(("--num-cuda-barriers", "2048") if tool == "synccheck" else ()),
        *(sys.executable, Path(__file__).with_name("launch_scenarios.py"), implementation.name),
    ]
    # Without the caching allocator, a stray access lands outside any allocation.
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900, check=False)
    assert result.returncode == 0, result.stdout[:3000] + result.stderr[:1000]
    assert "launched" in result.stdout
