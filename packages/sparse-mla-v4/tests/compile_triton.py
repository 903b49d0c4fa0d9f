"""Compiles the Triton kernels of some conformance cases for some GPUs, and prints their resources as JSON."""

import contextlib
import json
import sys
from dataclasses import replace

import torch
from cuts import WIDEST, forcing
from triton_compiler import compiling_for

from attn_core._conformance import cases_of
from attn_core._dispatch.discovery import registry
from attn_sparse_mla_v4._backends import schedule
from attn_sparse_mla_v4._backends.triton import tuning
from attn_sparse_mla_v4._plugin import TRITON, TRITON_LOGITS, TRITON_TRAINING

ATTENTION, LOGITS, *TRAINING = (
    replace(each, name="anywhere", supports=replace(each.supports, min_capability=None), evidence={})
    for each in (TRITON, TRITON_LOGITS, *TRITON_TRAINING)
)
registry().implementations += [ATTENTION, LOGITS, *TRAINING]


def main(capability, calls):
    tuning.capability, schedule.multiprocessors = lambda device: divmod(capability, 10), lambda device: 16
    cases = {(case.name, case.dims["d_qk"]): case for case in cases_of(ATTENTION) if case.dtype == torch.bfloat16}
    launched = []
    for case in (cases[tuple(call)] for call in calls):
        for cut in (contextlib.nullcontext(), forcing(WIDEST, 1))[: 1 + (capability == 90)]:
            with compiling_for(capability) as kernels, cut:
                case.scenario(case.inputs(torch.device("cpu"))).launch("anywhere")
            launched.append(kernels)
    for case in (x for x in cases_of(LOGITS) if x.name in ("ranges", "mxfp4_decode") and x.dims["index_heads"] == 64):
        with compiling_for(capability) as kernels:
            case.scenario(case.inputs(torch.device("cpu"))).launch("anywhere")
        launched.append(kernels)
    for case in (case for each in TRAINING * (len(calls) > 1) for case in cases_of(each)):
        is_wanted = case.name in (
            "popular_rows",
            "popular_rows_deterministic",
            "repeated_indices_deterministic",
            "heads_72",
            "ranges",
        )
        if is_wanted and case.dtype == torch.bfloat16 and case.dims.get("d_qk") != 512:
            with compiling_for(capability) as kernels:
                case.scenario(case.inputs(torch.device("cpu"))).launch("anywhere")
            launched.append(kernels)
    return launched


if __name__ == "__main__":
    asked = json.loads(sys.argv[1])
    print(json.dumps({arch: main(int(arch.removeprefix("sm")), calls) for arch, calls in asked.items()}))
