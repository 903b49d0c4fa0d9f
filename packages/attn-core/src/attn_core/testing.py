"""The conformance cases as a pytest test. See docs/guide/plugins.md."""

from collections.abc import Callable

import pytest
import torch

from attn_core._conformance import Case, Declined, cases_of, run_case
from attn_core._dispatch import devices, discovery

__all__ = ["conformance_test"]


def conformance_test(backend: str, *, device: torch.device | str | None = None) -> Callable[..., None]:
    """A test of every case that the backend's declaration covers: `test_it = conformance_test("my.backend")`.

    It runs on `device`; by default on the current GPU if there is one that the backend supports, else on the CPU.
    Cases that the declaration rules out are skipped with its reasons.
    """
    cases = [case for implementation in discovery.registry().named(backend) for case in cases_of(implementation)]

    @pytest.mark.parametrize("case", cases, ids=str)
    def test(case: Case) -> None:
        refusals = case.implementation.supports.device_refusals
        choices = [torch.empty(0, device=device).device] if device else [devices.default_device(), torch.device("cpu")]
        usable = [each for each in choices if not refusals(devices.query(each))]
        if not usable:
            pytest.skip(refusals(devices.query(choices[0]))[0])
        try:
            run_case(case, usable[0])
        except Declined as reason:
            pytest.skip(str(reason))

    return test
