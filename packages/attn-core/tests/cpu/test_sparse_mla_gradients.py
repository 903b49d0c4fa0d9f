"""`sparse_mla` under autograd. The conformance cases of `sparse_mla_backward` check its values further."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from attn_core import Fp8Output, KVPool, QueryRope, Signals, explain, sparse_mla
from attn_core._ops.sparse_mla import autograd

INDICES = torch.tensor([[[0, 2, 2, -1], [7, -3, 99, -1]], [[1, 4, 0, 3], [3, 3, 1, 0]]]).int()
LENGTHS = torch.tensor([[4, 4], [2, 0]]).int()
TABLE = torch.randn(4, 4, generator=torch.Generator().manual_seed(0))


def leaves(dtype=torch.float64):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((2, 2, 3, 8), (3, 2, 1, 8), (5, 8))]


def attend(q, pages, entries, sink=None, **options):
    return sparse_mla(q, KVPool(pages, INDICES, LENGTHS), KVPool(entries, INDICES[..., 2:]), sink=sink, **options)


@pytest.mark.parametrize(
    "options", [{}, {"q_rope": QueryRope(torch.tensor([0, 3, -1, 2]), TABLE)}], ids=["plain", "q_rope"]
)
def test_finite_differences(options):
    sink = torch.tensor([0.5, -torch.inf, -1])
    assert torch.autograd.gradcheck(lambda *x: attend(*x, sink, **options), leaves())


def test_finite_differences_of_the_sink():
    inputs, sink, step = leaves(), torch.tensor([0.5, 2, -1], requires_grad=True), 2**-7
    attend(*inputs, sink).sum().backward()
    up, down = (attend(*inputs, sink.detach() + each).sum((0, 1, 3)) for each in (step, -step))
    torch.testing.assert_close(sink.grad.double(), (up - down) / (2 * step), rtol=1e-4, atol=1e-5)


def test_a_row_that_nobody_selected_gets_zeros_even_if_it_holds_nan():
    q, pages, entries = leaves(torch.float32)
    pages.data[2, 1] = entries.data[4] = torch.nan
    out, lse, top = attend(q, pages, entries, return_lse=True, return_max_logits=True)
    out.sum().backward()
    assert all(x.grad.isfinite().all() for x in (q, pages, entries))
    assert [x.any() for x in (pages.grad[2, 1], entries.grad[4], q.grad[0, 1])] == [False] * 3
    assert (lse.requires_grad, top.requires_grad, lse.dtype) == (False, False, torch.float32)


def test_no_queries():
    q, rows = torch.zeros(0, 2, 8, requires_grad=True), torch.ones(3, 8, requires_grad=True)
    sparse_mla(q, KVPool(rows, torch.zeros(0, 2).int())).sum().backward()
    assert torch.equal(rows.grad, torch.zeros(3, 8))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda function: torch.compile(function, fullgraph=True, backend="aot_eager"),
        lambda function: lambda *x: checkpoint(function, *x, use_reentrant=False),
        torch.autocast("cpu"),
    ],
    ids=["compiled", "checkpointed", "autocast"],
)
def test_the_gradients_stay_the_same(wrap):
    inputs = [*leaves(torch.float32), torch.ones(3, requires_grad=True)]
    got, expected = (torch.autograd.grad(each(*inputs).square().sum(), inputs) for each in (wrap(attend), attend))
    torch.testing.assert_close(got, expected)


def test_pytorchs_deterministic_mode_turns_ours_on(monkeypatch):
    asked, choose = [], autograd.backend_for
    monkeypatch.setattr(
        autograd, "backend_for", lambda demand, pin: asked.append(demand.deterministic) or choose(demand, pin)
    )
    attend(*leaves()), attend(*leaves(), deterministic=True)
    torch.use_deterministic_algorithms(True)
    try:
        attend(*leaves())
    finally:
        torch.use_deterministic_algorithms(False)
    assert asked == [False, True, True]
    assert explain(attend, *leaves()).call.op == "sparse_mla"


def test_an_option_without_gradients_raises_at_once():
    q, indices = torch.ones(2, 8, 512, requires_grad=True), torch.zeros(2, 1).int()
    plain, quantised = KVPool(torch.ones(1, 512), indices), KVPool(torch.zeros(1, 2, 1, 584).byte(), indices)
    for name, options in {
        "a quantised kv.cache": {"kv": quantised},
        "a quantised extra_kv.cache": {"extra_kv": quantised},
        "fp8_out": {"fp8_out": Fp8Output.allocate(q, 1, torch.zeros(2).long(), torch.ones(1, 64))},
        "signals": {"signals": Signals(o_ready=torch.zeros(4).int())},
        "out": {"out": torch.empty(2, 8, 512)},
    }.items():
        with pytest.raises(ValueError, match=f"q requires gradients, which sparse_mla does not give with {name};"):
            sparse_mla(q, **{"kv": plain, **options})
