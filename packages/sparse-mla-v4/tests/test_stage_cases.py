"""The stages' conformance scenarios run on the reference, and leave what surrounds their results alone."""

import pytest
import torch

from attn_core._conformance.runner import cases_of, run_case
from attn_sparse_mla_v4._plugin import PLUGIN

CASES = [
    case
    for op in PLUGIN.ops
    if op.name not in ("index_logits", "learned_topk")
    for case in cases_of(op.reference_implementation())
    if case.dtype == torch.bfloat16
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_reference_conforms(case):
    run_case(case, torch.device("cpu"))
