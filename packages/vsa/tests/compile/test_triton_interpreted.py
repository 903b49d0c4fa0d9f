"""The Triton kernels in Triton's interpreter, which computes fp16 but not bf16 correctly."""

from dataclasses import replace

import pytest
import torch

from attn_core._conformance import cases_of, run_case
from attn_core._dispatch.discovery import registry
from attn_vsa._plugin import TRITON

pytest.importorskip("triton")
pytestmark = [
    pytest.mark.usefixtures("quick_interpreter"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU tests run these kernels for real"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning"),
]

INTERPRETED = replace(
    TRITON, name="vsa.interpreted", supports=replace(TRITON.supports, min_capability=None, dtypes=(torch.float16,))
)
AT_OTHER_SIZES = (
    ("partial_blocks", 128, 64),
    ("partial_blocks", 128, 128),
    ("short_last_blocks", 128, 64),
    ("short_last_blocks", 64, 256),
)
CASES = [
    case
    for case in cases_of(INTERPRETED)
    if case.dims == {"head_dim": 64, "block_size": 64} or (case.name, *case.dims.values()) in AT_OTHER_SIZES
]


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    monkeypatch.setattr(registry(), "implementations", [*registry().implementations, INTERPRETED])


@pytest.mark.parametrize("case", CASES, ids=str)
def test_conformance(case):
    run_case(case, torch.device("cpu"))


def test_short_steps_of_gpus_with_little_shared_memory(monkeypatch):
    monkeypatch.setattr("attn_vsa._backends.triton.tuning.capability", lambda device: (12, 0))
    case = next(each for each in CASES if each.name == "partial_blocks" and each.dims["head_dim"] == 128)
    run_case(case, torch.device("cpu"))
