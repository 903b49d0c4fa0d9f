from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from attn_core import BackendWarning, UnsupportedError, attention, block_sparse_attention, explain, use_backend
from attn_core._dispatch.declarations import Call
from attn_core._dispatch.devices import Device, describe
from attn_core._dispatch.resolution import choose, explain_call
from attn_core.plugin import Support

X = torch.ones(1, 4, 2, 16)
H100 = Device("cuda", (9, 0), "H100")


def selected(x=X, **options):
    return explain(attention, x, x, x, **options).selected


def reasons(name, device=H100, dtype=torch.bfloat16, features=(), needs_grad=False):
    call = Call("attention", device, dtype, (("head_dim", 96),), features, needs_grad)
    return next(each.reasons for each in explain_call(call, None).candidates if each.name == name)


def test_the_highest_priority_that_accepts_serves(declare):
    declare("half", Support(dtypes={torch.float16}), priority=9)
    declare("b", priority=5)
    declare("a", priority=5)
    declare("low", Support(backward=True), priority=-5)
    assert selected() == "a"
    assert selected(X.half()) == "half"
    assert selected(X.clone().requires_grad_()) == "low"
    assert selected(causal=True) == "reference"
    with torch.no_grad():
        assert selected(X.clone().requires_grad_()) == "a"


def test_every_reason_gives_the_value_and_what_is_taken(declare):
    declare("picky", Support(archs={"sm100", "sm103"}, dtypes={torch.float16}, dims={"head_dim": {128, 64}}))
    declare("new", Support(min_capability=(10, 0)))
    declare("host", Support(devices={"cpu"}))
    assert reasons("picky", features=("gqa",), needs_grad=True) == (
        "device is sm90; needs sm100 or sm103",
        "dtype is bfloat16; takes float16",
        "head_dim is 96; takes 64 or 128",
        "does not implement gqa",
        "gradients are needed; has no backward",
    )
    assert reasons("new") == ("device is sm90; needs sm100 or later",)
    assert reasons("new", describe("sm_120a")) == ()
    assert reasons("host") == ("device is sm90; needs cpu",)


def test_pins_from_the_call_then_the_context_then_the_environment(declare, monkeypatch):
    for name in ("best", "call", "context", "environment"):
        declare(name, priority=name == "best")
    monkeypatch.setenv("ATTN_BACKEND", "environment")
    assert selected() == "environment"
    with use_backend("context"):
        assert selected() == "context"
        assert selected(backend="call") == "call"
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(selected).result() == "environment"
    monkeypatch.delenv("ATTN_BACKEND")
    assert selected() == "best"


def test_a_pinned_backend_that_cannot_serve_raises(declare):
    declare("half", Support(dtypes={torch.float16}))
    declare("other", op="block_sparse_attention")
    attention(X, X, X)
    with use_backend("half"), pytest.raises(UnsupportedError, match=r"half +dtype is float32; takes float16"):
        attention(X, X, X)
    with pytest.raises(UnsupportedError, match="implements block_sparse_attention, not attention"):
        attention(X, X, X, backend="other")
    with pytest.raises(
        UnsupportedError, match="backend is 'hlaf'; the installed backends are half, other or reference"
    ):
        use_backend("hlaf").__enter__()
    assert selected(backend="half") is None


def test_aot_only_removes_what_compiles(declare, monkeypatch):
    declare("jit", Support(backward=True), compiles=True)
    declare("aot", Support(backward=True), priority=1)
    assert reasons("aot", needs_grad=True) == ()
    monkeypatch.setenv("ATTN_AOT_ONLY", "1")
    assert reasons("jit") == ("compiles at run time, which ATTN_AOT_ONLY=1 forbids",)
    assert reasons("aot") == ()


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"requires": ["no_such_module"]}, "needs no_such_module"), ({"forward": "no_such_module:f"}, "fails to load")],
)
def test_a_backend_that_cannot_load_is_passed_over_with_one_warning(declare, fields, message):
    declare("broken", **fields)
    with pytest.warns(BackendWarning, match=message):
        assert torch.equal(attention(X, X, X), X)
    assert torch.equal(attention(X.double(), X.double(), X.double()), X.double())


def test_the_reference_on_a_gpu_warns_once_with_the_reasons(declare):
    declare("narrow", Support(dims={"head_dim": [64]}))
    explanation = explain_call(Call("attention", H100, torch.bfloat16, (("head_dim", 96),)), None)
    with pytest.warns(BackendWarning, match=r"slow on sm90.\s+narrow: head_dim is 96; takes 64"):
        assert choose(explanation).name == "reference"
    assert choose(explanation).name == "reference"


def test_a_repeated_call_is_not_resolved_again(monkeypatch):
    attention(X, X, X)
    monkeypatch.setattr("attn_core._dispatch.resolution.explain_call", None)
    longer = torch.ones(1, 7, 2, 16)  # within the same power of two
    assert torch.equal(attention(longer, longer, longer), longer)


def test_explain_needs_a_function_that_attends():
    with pytest.raises(ValueError, match="called no attention op"):
        explain(torch.relu, X)
    with pytest.raises(TypeError, match="function is 'attention'"):
        explain("attention")


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("v", lambda v: v[:, :64]),
        ("v", lambda v: v.double()),
        ("v", lambda v: v.to("meta")),
        ("v", lambda v: v.mT.contiguous().mT),
        ("indices", lambda indices: indices[:, :, :1]),
        ("indices", lambda indices: indices.float()),
    ],
)
def test_a_remembered_call_excuses_no_other(name, change):
    q, k, v = torch.randn(3, 1, 128, 2, 64)
    arguments = {"v": v, "indices": torch.zeros(1, 2, 2, 1, dtype=torch.int32)}
    block_sparse_attention(q, k, **arguments)
    with pytest.raises(ValueError, match=f"^{name} "):
        block_sparse_attention(q, k, **arguments | {name: change(arguments[name])})
