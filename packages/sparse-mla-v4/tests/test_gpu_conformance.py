"""Both backends on the conformance cases on a real GPU, and under compute-sanitizer."""

from pathlib import Path

import pytest
from sanitizer import sanitize

from attn_core.testing import conformance_test

pytestmark = pytest.mark.gpu
SCENARIOS = Path(__file__).with_name("launch_scenarios.py")

test_sm90 = conformance_test("mla.sm90")
test_triton = conformance_test("mla.triton")


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_sm90_under_compute_sanitizer(tool):
    sanitize(tool, "sparse_mla_", SCENARIOS, "mla.sm90")


def test_triton_under_compute_sanitizer():
    sanitize("memcheck", "^attend|^merge|^await_flags", SCENARIOS, "mla.triton")
