"""Launches one backend's kernels on the conformance scenarios, without judging them, for compute-sanitizer.

On Hopper a Blackwell backend is emulated, and gets only the short cases. "mla.sm80@sm89" names a stand-in's target.
"""

import contextlib
import sys

import torch
from cuts import WIDEST, forcing
from emulated import is_emulated, serving

from attn_core import explain
from attn_core._conformance import cases_of
from attn_core._dispatch.discovery import registry
from attn_sparse_mla_v4._backends.cuda import gemm

LONG = ("many", "long", "batch", "deep", "bands", "one_sm", "two_sms", "ready", "large", "pro", "prefill")
gemm.MOST_FOR_ROOT = 2**20  # its stages call cuBLAS, whose GEMM faults under racecheck
backend, _, target = sys.argv[1].partition("@")
implementations = [each for each in registry().named(backend) if each.op in sys.argv[3:] or not sys.argv[3:]]
cases = [case for each in implementations for case in cases_of(each) if case.dtype != torch.float16]
cut = forcing(WIDEST, 1) if sys.argv[2] == "widest" else contextlib.nullcontext()
with serving(backend, "v4-immediate", target=target or "sm86", verified=True), cut:
    if is_emulated() and backend.endswith("sm100"):
        cases = [case for case in cases if not any(word in case.name for word in LONG)]
    for case in cases:
        problem = case.scenario(case.inputs(torch.device("cuda", 0)))
        if explain(problem.launch, backend).selected:
            problem.launch(backend)
torch.cuda.synchronize()
print(f"launched {len(cases)} cases")
