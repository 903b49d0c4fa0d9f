"""Launches one backend's kernels on the test cases, without judging them, for compute-sanitizer.

A second argument names an emulated image, which gets only the short cases. `--no-cublas` leaves out the approximation:
under racecheck one of its GEMMs faults, even if no kernel is instrumented.
"""

import contextlib
import itertools
import sys

import torch
from int8_cases import check_int8_blocks, inputs_on
from video_cases import CASES, draw, results

from attn_core._conformance import cases_of, run_case
from attn_core._dispatch.discovery import registry
from attn_vsa._backends.cuda import kernels

without_cublas = "--no-cublas" in sys.argv
sys.argv = [each for each in sys.argv if each != "--no-cublas"]
(implementation,) = (each for each in registry().named(sys.argv[1]) if each.op == "block_sparse_attention")
sizes, left_out, gpu = ((128, 64), (64, 128), (128, 128)), (), contextlib.nullcontext()
if sys.argv[2:]:
    from emulated import posing

    sizes, left_out, gpu = sizes[:1], ("long", "many", "hot", "scores", "volume", "prefix_"), posing(sys.argv[2])

cases = [
    case
    for case in cases_of(implementation)
    if case.dtype == torch.bfloat16 and tuple(case.dims.values()) in sizes and not case.name.startswith(left_out)
]
videos = [video for name, video in CASES.items() if implementation.images and not name.startswith(left_out)]
kernels.one_pass_is_faster = lambda *sizes: True
modes = (False, True) if implementation.name == "vsa.sm90" else (False,)
with gpu:
    for case, deterministic in itertools.product(cases, modes):
        problem = case.scenario(case.inputs(torch.device("cuda", 0)))
        qkv = [x.requires_grad_() for x in problem.qkv]
        out, _ = problem.function(
            *qkv, **problem.options, return_lse=True, deterministic=deterministic, backend=implementation.name
        )
        torch.autograd.grad(out, qkv, torch.ones_like(out))
    for video, deterministic in itertools.product(videos, modes):
        inputs, grad, options = draw(video)
        results(inputs, grad, **options, deterministic=deterministic, backend=implementation.name)
    if "int8" in implementation.supports.features:
        for head_dim, size in sizes:
            check_int8_blocks(inputs_on("cuda", torch.bfloat16, head_dim), size, implementation.name)
        (approximate,) = (each for each in registry().named(sys.argv[1]) if each.op == "approximate_attention")
        for case in cases_of(approximate):
            if (case.name, case.dtype, case.dims["head_dim"]) == ("text", torch.bfloat16, 128) and not without_cublas:
                run_case(case, torch.device("cuda", 0))
torch.cuda.synchronize()
print(f"launched {len(cases) + len(videos)} cases")
