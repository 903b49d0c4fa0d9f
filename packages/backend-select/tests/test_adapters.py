"""The adapters, on the CPU, against fakes."""

import sys
from types import ModuleType

import fake_libraries
import pytest
import torch

from attn_core import Sequences, _stand_in, attention, explain, use_backend
from attn_core._conformance.runner import Declined, cases_of, run_case
from attn_core._registry import registry

RELEASES = {
    "flash-attn-2": ("flash-attn", "2.8.3"),
    "flash-attn-3": ("flash-attn-3", "3.0.0+local"),
    "flash-attn-4": ("flash-attn-4", "4.0.0b43"),
    "flashinfer": ("flashinfer-python", "0.6.18"),
}


@pytest.mark.parametrize(
    ("backend", "least"),
    [("flash-attn-2", 28), ("flash-attn-3", 24), ("flash-attn-4", 24), ("flashinfer", 16), ("sdpa-math", 36)],
)
def test_conformance(install, pretend, backend, least):
    pretend("H100")
    if backend in RELEASES:
        install(*RELEASES[backend])
    passed = 0
    for case in cases_of(registry().named(backend)[0]):
        if str(case).endswith("-bfloat16-head_dim64"):
            try:
                run_case(case, torch.device("cpu"))
                passed += 1
            except Declined:
                continue
            except AssertionError as error:
                pytest.fail(f"{case}: {error}")
    assert passed >= least, passed
    assert set(fake_libraries.calls) == {backend} & set(RELEASES)


def results(backend, q, k, v, **options):
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out, lse = attention(*leaves, **options, return_lse=True, backend=backend)
    return out, lse, *torch.autograd.grad(out, leaves, torch.ones_like(out))


@pytest.mark.parametrize("backend", ["flash-attn-2", "flash-attn-3", "flash-attn-4"])
@pytest.mark.parametrize(("ends", "longest"), [((9, 12), None), ((9, 12), 7), ((2**31 - 1, 99), None)])
@pytest.mark.parametrize("widths", [(20, 20), (192, 256), (192, 128)])
def test_tokens_after_the_last_sequence_and_unlike_widths(
    install, pretend, monkeypatch, backend, ends, longest, widths
):
    monkeypatch.setattr("attn_core._ops.checks.reads_contents", lambda _: False)  # as on a GPU
    pretend("H100")
    install(*RELEASES[backend])
    torch.manual_seed(0)
    q, k, v = (torch.randn(shape).half() for shape in ((30, 2, widths[0]), (41, 1, widths[0]), (41, 1, widths[1])))
    q_offsets, k_offsets = (torch.tensor([0, 5, end], dtype=torch.int32) for end in ends)
    sequences = Sequences(q_offsets=q_offsets, k_offsets=k_offsets, longest=longest)
    got, exact = (results(name, q, k, v, sequences=sequences, causal=True) for name in (backend, "reference"))
    torch.testing.assert_close(got, exact, atol=2e-3, rtol=2e-3)


def test_the_original_is_called_when_ours_stands_in_its_place(install, pretend, monkeypatch):
    pretend("H100")
    install(*RELEASES["flash-attn-4"])
    ours = ModuleType("ours")
    vars(ours).update(__all__=["flash_attn_func"], flash_attn_func=attention)
    monkeypatch.setitem(sys.modules, "ours", ours)
    for _ in range(2):
        _stand_in.install("flash_attn.cute", "ours", ())
    from flash_attn.cute import flash_attn_func

    with use_backend("flash-attn-4"):
        flash_attn_func(*torch.randn(3, 1, 4, 2, 64).half())
    assert flash_attn_func is attention
    assert fake_libraries.calls == ["flash-attn-4"]


def test_our_stand_in_is_never_taken_for_the_library(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_mla", sys.modules["attn_core"])
    with pytest.raises(ImportError, match="flash_mla has no attention of its own"):
        _stand_in.original("flash_mla", "attention")


def test_a_build_without_a_backward_is_passed_over(install, pretend):
    pretend("H100")
    config = "CONFIG = {'build_flags': {'FLASHATTENTION_DISABLE_BACKWARD': True, 'FLASHATTENTION_DISABLE_FP16': False}}"
    install("flash-attn-3", "3.0.0", {"flash_attn_config.py": config})
    x = torch.zeros(1, 4, 2, 64, dtype=torch.float16)
    assert explain(attention, x, x, x).selected == "flash-attn-3"
    training = explain(attention, x.requires_grad_(), x, x)
    assert training.selected == "sdpa-math"
    assert "was built with FLASH_ATTENTION_DISABLE_BACKWARD" in str(training)


def test_slopes_that_need_gradients_get_them(install, pretend):
    pretend("H100")
    install(*RELEASES["flash-attn-2"])
    x, slopes = torch.zeros(1, 4, 2, 64, dtype=torch.float16), torch.ones(2)
    assert explain(attention, x, x, x, alibi_slopes=slopes).selected == "flash-attn-2"
    assert explain(attention, x, x, x, alibi_slopes=slopes.requires_grad_()).selected == "reference"
