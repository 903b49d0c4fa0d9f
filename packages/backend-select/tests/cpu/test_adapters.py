"""The adapters, on the CPU, against fakes."""

import ast
import importlib
import inspect
import sys
from types import ModuleType

import fake_libraries
import libraries
import pytest
import torch

from attn_core import Sequences, UnsupportedError, attention, explain, use_backend
from attn_core._conformance import Declined, cases_of, run_case
from attn_core._dispatch.discovery import registry
from attn_core.plugin.stand_ins import Module, StandIn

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
    monkeypatch.setattr("attn_core.plugin.checks.reads_contents", lambda _: False)  # as on a GPU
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
        StandIn(name="ours", modules=[Module("flash_attn.cute", "ours")]).install()
    from flash_attn.cute import flash_attn_func

    with use_backend("flash-attn-4"):
        flash_attn_func(*torch.randn(3, 1, 4, 2, 64).half())
    assert flash_attn_func is attention
    assert fake_libraries.calls == ["flash-attn-4"]


@pytest.mark.parametrize("kind", ["func", "varlen_func"])
@pytest.mark.parametrize(
    ("family", "library", "file"),
    [
        ("flash_2", "flash-attn", "flash_attn/flash_attn_interface.py"),
        ("flash_3", "flash-attn", "hopper/flash_attn_interface.py"),
        ("flash_4", "flash-attn-4", "flash_attn/cute/interface.py"),
    ],
)
def test_the_fakes_take_their_arguments_as_the_libraries_do(family, library, file, kind):
    """Their kernels need a GPU, where test_gpu_backends.py runs them."""
    tree = ast.parse((libraries.folder(library) / file).read_text())
    (function,) = (each for each in tree.body if getattr(each, "name", None) == f"flash_attn_{kind}")
    theirs = [each.arg for each in function.args.args] + ["return_attn_probs"] * (family == "flash_3")  # added since
    for place, each in enumerate(inspect.signature(getattr(fake_libraries, f"{family}_{kind}")).parameters.values()):
        assert each.name in theirs if each.kind is each.KEYWORD_ONLY else each.name == theirs[place]


@pytest.mark.parametrize("backend", ["flash-attn-2", "flash-attn-3", "flash-attn-4"])
def test_a_sequence_beyond_longest_is_nan_and_the_others_are_right(install, pretend, monkeypatch, backend):
    pretend("H100")
    install(*RELEASES[backend])
    x, offsets = torch.randn(30, 2, 64).half(), torch.tensor([0, 5, 30], dtype=torch.int32)
    sequences = Sequences(q_offsets=offsets, k_offsets=offsets, longest=10)
    with pytest.raises(ValueError, match=r"longest=10, .* is 25"):
        attention(x, x, x, sequences=sequences, backend=backend)
    monkeypatch.setattr("attn_core.plugin.checks.reads_contents", lambda _: False)  # as on a GPU
    out = attention(x, x, x, sequences=sequences, backend=backend)
    assert out[5:].isnan().all()
    torch.testing.assert_close(out[:5], attention(*[x[None, :5]] * 3, backend="reference")[0], atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("backend", ["flash-attn-2", "sdpa-math"])
@pytest.mark.parametrize(("batch", "kv_heads"), [(3, 2), (1, 4), (1, 1)])
def test_a_call_too_large_for_32_bits_is_cut(install, pretend, monkeypatch, backend, batch, kv_heads):
    pretend("H100")
    install(*RELEASES["flash-attn-2"])
    q, k, v = (torch.randn(batch, 9, heads, 64).half() for heads in (4, kv_heads, kv_heads))
    monkeypatch.setattr("attn_backend_select._backends._layout.MOST_ELEMENTS", 9 * 64 + 1)
    got, exact = (attention(q, k, v, causal=True, backend=name) for name in (backend, "reference"))
    torch.testing.assert_close(got, exact, atol=2e-3, rtol=2e-3)
    assert len(fake_libraries.calls) == 4 * batch * (backend == "flash-attn-2")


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


def test_a_flash_attention_3_without_an_lse_is_refused_for_one(install, pretend, monkeypatch):
    pretend("H100")
    install(*RELEASES["flash-attn-3"])
    monkeypatch.setattr(
        importlib.import_module("attn_backend_select._backends.flash_attn_3"), "_dense", lambda q, k, v: None
    )
    with pytest.raises(UnsupportedError, match="returns no lse"):
        attention(*torch.randn(3, 1, 4, 2, 64).half(), return_lse=True, backend="flash-attn-3")


@pytest.mark.parametrize(("added", "is_refused"), [("", False), ("enable_batch_invariant=False", True)])
def test_flashmla_is_told_from_its_release_without_our_kernels(tmp_path, added, is_refused):
    functions = "flash_mla_sparse_fwd = get_mla_metadata = flash_mla_with_kvcache"
    (tmp_path / "flash_mla.py").write_text(f"{functions} = lambda q, {added}: None")
    program = f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        from attn_backend_select._backends.flashmla import lacks_kernels
        print(*lacks_kernels(None))
    """
    assert ("2026-09-30" in libraries.run(program)) == is_refused
