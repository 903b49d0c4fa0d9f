"""The CPU backend of `block_sparse_attention`, and the reference of `approximate_attention`."""

import pytest
import torch

from attn_core._conformance import cases_of, run_case
from attn_vsa._plugin import APPROXIMATE, CPU

SIZES = ((torch.float32, 64, 64), (torch.bfloat16, 64, 128), (torch.bfloat16, 64))
CASES = [
    case
    for each in (CPU, APPROXIMATE.reference_implementation())
    for case in cases_of(each)
    if (case.dtype, *case.dims.values()) in SIZES
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_conformance(case):
    run_case(case, torch.device("cpu"))
