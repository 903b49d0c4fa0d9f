"""The Triton kernels in Triton's interpreter, which computes fp16 but not bf16 correctly."""

from dataclasses import replace

import pytest
import torch
from int8_cases import check_int8_blocks, check_steps_against_the_reference, inputs_on

from attn_core._conformance import cases_of, run_case
from attn_core._dispatch.discovery import registry
from attn_vsa._plugin import TRITON, TRITON_APPROXIMATE

pytest.importorskip("triton")
pytestmark = [
    pytest.mark.usefixtures("quick_interpreter"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU tests run these kernels for real"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning"),
]

INTERPRETED, APPROXIMATE = (
    replace(each, name="vsa.interpreted", supports=replace(each.supports, min_capability=None, dtypes=(torch.float16,)))
    for each in (TRITON, TRITON_APPROXIMATE)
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
    monkeypatch.setattr(registry(), "implementations", [*registry().implementations, INTERPRETED, APPROXIMATE])


@pytest.mark.parametrize("case", CASES, ids=str)
def test_conformance(case):
    run_case(case, torch.device("cpu"))


def test_short_steps_of_gpus_with_little_shared_memory(monkeypatch):
    monkeypatch.setattr("attn_vsa._backends.triton.tuning.capability", lambda device: (12, 0))
    case = next(each for each in CASES if each.name == "partial_blocks" and each.dims["head_dim"] == 128)
    run_case(case, torch.device("cpu"))


@pytest.mark.parametrize("size", [64, 128])
def test_int8_blocks(size):
    check_int8_blocks(inputs_on("cpu", torch.float16, 64), size, INTERPRETED.name)


def test_the_approximation_s_steps_against_the_reference():
    check_steps_against_the_reference(inputs_on("cpu", torch.float16, 64), APPROXIMATE.name, 1200)


def test_a_whole_approximation():
    run_case(next(each for each in cases_of(APPROXIMATE) if each.name == "budget"), torch.device("cpu"))
