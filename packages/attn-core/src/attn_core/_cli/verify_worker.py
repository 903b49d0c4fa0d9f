"""The subprocess of `attn verify`: `python -m attn_core._cli.verify_worker OP BACKEND DEVICE`.

It prints one JSON line as each case starts and one as it ends, so that a crash or a hang has a name.
"""

import json
import sys

import torch

from attn_core._conformance import Declined, cases_of, run_case
from attn_core._dispatch.discovery import registry

PREFIX = "attn-verify "


def _report(**event: object) -> None:
    print(f"\n{PREFIX}{json.dumps(event)}", flush=True)


def main(op: str, backend: str, device: str) -> None:
    cases = cases_of(next(each for each in registry().named(backend) if each.op == op))
    for case in cases:
        _report(case=str(case), status="started", total=len(cases))
        try:
            run_case(case, torch.device(device))
        except Declined:
            _report(case=str(case), status="declined")
        except AssertionError as error:
            _report(case=str(case), status="failed", message=str(error))
        else:
            _report(case=str(case), status="passed")
    _report(case="shutdown", status="finished")


if __name__ == "__main__":
    main(*sys.argv[1:])
