"""The references against each scenario's own dense restatement, in fp64."""

import pytest
import torch

from attn_core._conformance import cases_of, run_case
from attn_core._dispatch.discovery import registry

CPU = torch.device("cpu")
CASES = [
    case
    for implementation in registry().named("reference")
    if implementation.op in ("attention", "block_sparse_attention")
    for case in cases_of(implementation)
    if case.dims.get("head_dim") == 64 and (case.dims.get("block_size", 64) == 64 or case.name == "partial_blocks")
]


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.dtype == torch.float32 and "dropout" not in case.name], ids=str
)
def test_equals_dense_attention_in_fp64(case):
    problem = case.scenario(case.inputs(CPU))
    qkv = [x.double().requires_grad_() for x in problem.qkv]
    out, expected = problem.function(*qkv, **problem.options, backend="reference"), problem.plain(*qkv)
    grad = torch.randn(out.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(torch.autograd.grad(out, qkv, grad), torch.autograd.grad(expected, qkv, grad))


@pytest.mark.parametrize("case", [case for case in CASES if "dropout" in case.name], ids=str)
def test_dropout_equals_dense_attention_with_the_weights_that_it_kept(case):
    run_case(case, CPU)
