"""Each backend against the fp32 reference on a real GPU, and under compute-sanitizer."""

from pathlib import Path

import pytest
import torch
from sanitizer import sanitize

from attn_core import block_sparse_attention
from attn_core._conformance import cases_of, run_case
from attn_core._dispatch import devices
from attn_core.testing import conformance_test
from attn_vsa._plugin import SM90, SM100, TRITON

pytestmark = pytest.mark.gpu

test_sm90 = conformance_test("vsa.sm90")
test_sm100 = conformance_test("vsa.sm100")
test_triton = conformance_test("vsa.triton")


@pytest.mark.usefixtures("hopper", "always_one_pass")
@pytest.mark.parametrize("case", cases_of(SM90), ids=str)
def test_the_one_pass_backward(case):
    # Its unused rows of shared memory must not reach dq, so they are first filled with NaN.
    x = torch.full((1, 2048, 64, 128), torch.nan, device="cuda", dtype=torch.bfloat16)
    block_sparse_attention(x, x, x, torch.arange(32, device="cuda").expand(1, 64, 32, 32), backend="vsa.sm90")
    run_case(case, torch.device("cuda", 0))


@pytest.mark.parametrize(
    "case",
    [case for case in cases_of(TRITON) if case.dims["head_dim"] == 128 and case.dtype == torch.bfloat16],
    ids=str,
)
def test_triton_with_the_tiles_of_other_gpus(case, monkeypatch):
    monkeypatch.setattr("attn_vsa._backends.triton.tuning.capability", lambda device: (12, 0))
    run_case(case, torch.device("cuda", 0))


@pytest.mark.parametrize(
    ("implementation", "tool"),
    [(SM90, "memcheck"), (SM90, "racecheck"), (SM90, "synccheck"), (SM100, "memcheck"), (TRITON, "memcheck")],
    ids=lambda value: getattr(value, "name", value),
)
def test_under_compute_sanitizer(implementation, tool):
    if refusals := implementation.supports.device_refusals(devices.query(devices.default_device())):
        pytest.skip(refusals[0])
    kernels = "4attn3vsa"
    if implementation is TRITON:
        kernels = "^(forward|pack|find_|project|halve|score|list_blocks|add_skipped|mix_levels)|_each_block|_gradient"
    sanitize(
        tool,
        kernels,
        Path(__file__).parents[1] / "launch_scenarios.py",
        implementation.name,
        *["--no-cublas"] * (tool == "racecheck"),
    )
