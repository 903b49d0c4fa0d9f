"""Launches one backend's kernels on the conformance scenarios, without judging them, for compute-sanitizer."""

import sys

import torch

from attn_core._conformance.runner import cases_of
from attn_core._registry import registry

(implementation,) = registry().named(sys.argv[1])
with_backward = not implementation.backward_from
SIZES = ((128, 64), (64, 128))

cases = [
    case for case in cases_of(implementation) if case.dtype == torch.bfloat16 and tuple(case.dims.values()) in SIZES
]
for case in cases:
    problem = case.scenario(case.inputs(torch.device("cuda", 0)))
    qkv = [x.requires_grad_(with_backward) for x in problem.qkv]
    out, _ = problem.function(*qkv, **problem.options, return_lse=True, backend=implementation.name)
    if with_backward:
        torch.autograd.grad(out, qkv, torch.ones_like(out))
torch.cuda.synchronize()
print(f"launched {len(cases)} cases")
