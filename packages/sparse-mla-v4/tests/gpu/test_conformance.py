"""Both backends on the conformance cases on a real GPU, and under compute-sanitizer."""

from pathlib import Path

import pytest
import rotary_checks
import torch
from cuts import NARROWEST, WIDEST, forcing
from sanitizer import sanitize

from attn_core._conformance import cases_of, run_case
from attn_core.testing import conformance_test
from attn_sparse_mla_v4._plugin import PLUGIN, SM90, TRITON

pytestmark = pytest.mark.gpu
SCENARIOS = Path(__file__).parents[1] / "launch_scenarios.py"
SLOW_OPS = ("index_logits", "fp8_linear", "frontend", "root_fusion")

test_sm90 = conformance_test("mla.sm90")
test_stages_sm90 = conformance_test("v4.sm90")
test_stages_triton = conformance_test("v4.triton")
test_triton = conformance_test("mla.triton")


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(("tiling", "splits"), [(NARROWEST, 1), (1, 2), (WIDEST, 1), (WIDEST, 11)])
@pytest.mark.parametrize("case", cases_of(SM90), ids=str)
def test_sm90_with_any_cut(case, tiling, splits):
    with forcing(tiling, splits):
        run_case(case, torch.device("cuda", 0))


@pytest.mark.parametrize("case", [case for case in cases_of(TRITON) if case.dtype == torch.bfloat16], ids=str)
def test_triton_with_the_most_heads(case):
    with forcing(WIDEST, 1):
        run_case(case, torch.device("cuda", 0))


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("backend", ["mla.sm90", "mla.triton"])
@pytest.mark.parametrize(("tiling", "splits"), [(NARROWEST, 1), (NARROWEST, 2), (WIDEST, 1), (WIDEST, 2)])
def test_a_position_beyond_the_table_gives_nan(backend, tiling, splits):
    with forcing(tiling, splits):
        rotary_checks.check_sparse_mla(backend, "cuda", heads=64)


@pytest.mark.usefixtures("hopper")
def test_a_position_beyond_the_table_gives_nan_in_the_stages():
    rotary_checks.check_stages("v4.sm90", "cuda")


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("cut", ["chosen", "widest"])
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_sm90_under_compute_sanitizer(tool, cut):
    sanitize(tool, "sparse_mla_", SCENARIOS, "mla.sm90", cut)


@pytest.mark.parametrize("cut", ["chosen", "widest"])
def test_triton_under_compute_sanitizer(cut):
    sanitize(
        "memcheck", "^attend|^merge|^await_flags|^row_sums|_factors$|^mix_|^add_in_order", SCENARIOS, "mla.triton", cut
    )


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    "ops", [*([name] for name in SLOW_OPS), [x.name for x in PLUGIN.ops if x.name not in SLOW_OPS]], ids="-".join
)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_stages_under_compute_sanitizer(tool, ops):
    sanitize(tool, "index_logits|learned_topk|v4_", SCENARIOS, "v4.sm90", "chosen", *ops)


def test_triton_logits_under_compute_sanitizer():
    sanitize("memcheck", "^score_keys|^head_sums|_gradients$|^add_in_order", SCENARIOS, "v4.triton", "chosen")
