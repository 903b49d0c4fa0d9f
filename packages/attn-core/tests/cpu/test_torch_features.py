"""The ops under torch.compile, autocast, checkpointing and fake tensors."""

import subprocess
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from attn_core import UnsupportedError, attention, block_sparse_attention, use_backend
from attn_core.plugin import Support


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


def both_ops(q, k, indices, counts):
    out, lse = block_sparse_attention(q, k, k, indices, counts, return_lse=True)
    return attention(out, k, k, causal=True, window=(90, None)) + lse[..., None].clamp(min=0)


def draw(blocks=3, width=2, grad=True):
    q, k = (torch.randn(1, blocks * 64 - 1, heads, 16, requires_grad=grad) for heads in (4, 2))
    return q, k, torch.randint(blocks, (1, 4, blocks, width)), torch.randint(width + 1, (1, 4, blocks))


def with_gradients(function, inputs):
    out = function(*inputs)
    return out, torch.autograd.grad(out.square().sum(), inputs[:2])


def test_one_graph_serves_any_lengths_and_lists():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(both_ops, fullgraph=True, dynamic=True, backend=counter)
    for blocks, width in ((3, 5), (6, 2), (7, 3)):
        inputs = draw(blocks, width)
        torch.testing.assert_close(with_gradients(compiled, inputs), with_gradients(both_ops, inputs))
    assert counter.frame_count == 1


def test_the_first_call_of_a_process_may_be_compiled():
    program = """
import torch, attn_core
x = torch.ones(1, 64, 1, 8)
call = lambda x: attn_core.block_sparse_attention(x, x, x, torch.zeros(1, 1, 1, 1, dtype=torch.int32))
print(torch.equal(torch.compile(call, fullgraph=True, backend="aot_eager")(x), x))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "True"


def test_compiled_code_follows_a_pin(declare):
    declare("half", Support(dtypes={torch.float16}))
    compiled, x = torch.compile(lambda x: attention(x, x, x), backend="eager"), torch.ones(1, 4, 1, 8)
    assert torch.equal(compiled(x), x)
    with use_backend("half"), pytest.raises(Exception, match="dtype is float32; takes float16") as caught:
        compiled(x)
    assert UnsupportedError.__name__ in f"{caught.value!r}"


def test_the_custom_ops_keep_torch_librarys_contract():
    q, k, indices, counts = draw()
    arguments = (q, k, k.detach().clone(), indices.int(), counts.int(), None, 64, 0.25, True, False, False)
    assert set(torch.library.opcheck(torch.ops.attn_core.block_sparse_reference, arguments).values()) == {"SUCCESS"}
    arguments = (q, k, k.detach().clone(), None, 5, 0, 0.25)
    assert set(torch.library.opcheck(torch.ops.attn_core.attention_reference, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_tracers_see_the_ops_without_gradients(mode):
    graph = make_fx(both_ops, tracing_mode=mode)(*draw(grad=False))
    assert "block_sparse_reference" in graph.code or "attn_vsa.cpu_forward" in graph.code
    inputs = draw(grad=False)
    torch.testing.assert_close(graph(*inputs), both_ops(*inputs))


def test_meta_tensors_give_shapes():
    assert both_ops(*(x.to("meta") for x in draw(grad=False))).shape == (1, 191, 4, 16)


def test_autocast_casts_the_inputs_and_nothing_else():
    q, k, indices, _ = draw(grad=False)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        out = block_sparse_attention(q, k.bfloat16(), k, indices)
    assert torch.equal(out, block_sparse_attention(q.bfloat16(), k.bfloat16(), k.bfloat16(), indices))


def test_activation_checkpointing():
    inputs = draw()
    recomputed = with_gradients(lambda *x: checkpoint(both_ops, *x, use_reentrant=False), inputs)
    torch.testing.assert_close(recomputed, with_gradients(both_ops, inputs))
