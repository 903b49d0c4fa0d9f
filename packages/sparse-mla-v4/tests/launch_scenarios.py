"""Launches one backend's kernels on the conformance scenarios, without judging them, for compute-sanitizer."""

import contextlib
import sys

import torch
from cuts import WIDEST, forcing

from attn_core._conformance.runner import cases_of
from attn_core._registry import registry

(implementation,) = registry().named(sys.argv[1])
cases = [case for case in cases_of(implementation) if case.dtype == torch.bfloat16]
with forcing(WIDEST, 1) if sys.argv[2] == "widest" else contextlib.nullcontext():
    for case in cases:
        case.scenario(case.inputs(torch.device("cuda", 0))).launch(implementation.name)
torch.cuda.synchronize()
print(f"launched {len(cases)} cases")
