"""Launches one backend's kernels on the conformance scenarios, without judging them, for compute-sanitizer."""

import contextlib
import sys

import torch
from cuts import WIDEST, forcing

from attn_core import explain
from attn_core._conformance.runner import cases_of
from attn_core._registry import registry

backend = sys.argv[1]
implementations = [each for each in registry().named(backend) if each.op in sys.argv[3:] or not sys.argv[3:]]
cases = [case for each in implementations for case in cases_of(each) if case.dtype != torch.float16]
with forcing(WIDEST, 1) if sys.argv[2] == "widest" else contextlib.nullcontext():
    for case in cases:
        problem = case.scenario(case.inputs(torch.device("cuda", 0)))
        if explain(problem.launch, backend).selected:
            problem.launch(backend)
torch.cuda.synchronize()
print(f"launched {len(cases)} cases")
