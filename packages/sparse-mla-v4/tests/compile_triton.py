"""Compiles the Triton kernels of some conformance cases for one GPU, and prints their resources as JSON."""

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
from attn_sparse_mla_v4._plugin import TRITON, TRITON_LOGITS


def main(capability, calls):
    tuning.capability, schedule.multiprocessors = lambda device: divmod(capability, 10), lambda device: 16
    anywhere = replace(TRITON, name="anywhere", supports=replace(TRITON.supports, min_capability=None))
    registry().implementations.append(anywhere)
    cases = {(case.name, case.dims["d_qk"]): case for case in cases_of(anywhere) if case.dtype == torch.bfloat16}
    launched = []
    for case in (cases[tuple(call)] for call in calls):
        for cut in (contextlib.nullcontext(), forcing(WIDEST, 1))[: 1 + (capability == 90)]:
            with compiling_for(capability) as kernels, cut:
                case.scenario(case.inputs(torch.device("cpu"))).launch("anywhere")
            launched.append(kernels)
    logits = replace(TRITON_LOGITS, name="anywhere", supports=replace(TRITON_LOGITS.supports, min_capability=None))
    registry().implementations.append(logits)
    for case in (x for x in cases_of(logits) if x.name in ("ranges", "mxfp4_decode") and x.dims["index_heads"] == 64):
        with compiling_for(capability) as kernels:
            case.scenario(case.inputs(torch.device("cpu"))).launch("anywhere")
        launched.append(kernels)
    print(json.dumps(launched))


if __name__ == "__main__":
    main(int(sys.argv[1]), json.loads(sys.argv[2]))
