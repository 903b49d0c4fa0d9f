"""What needs no GPU of the Blackwell backend."""

import json
from pathlib import Path

import pytest
from planted_faults import FAULTS


@pytest.mark.parametrize(
    ("gpu", "wanted"), [("B200", "vsa.sm100"), ("GB300", "vsa.sm100"), ("H100", "vsa.sm90"), ("12.0", "vsa.triton")]
)
def test_training_is_native_where_there_is_an_image(attn, gpu, wanted):
    answer = attn("explain", "--op", "block_sparse_attention", "--gpu", gpu, "--training", "--json")
    assert json.loads(answer)["selected"] == wanted


def test_each_planted_fault_still_has_its_place():
    for name, (path, right, _) in FAULTS.items():
        assert (Path(__file__).parents[2] / path).read_text().count(right) == 1, name
