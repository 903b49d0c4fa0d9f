"""Prepared masks on the libraries that plan for them, and cuDNN's block-sparse attention at size."""

import pytest
import torch

from attn_core import attention, block_sparse_attention, explain, masks

pytestmark = pytest.mark.gpu
PLANNERS = ("flex", "cudnn-flex", "flash-attn-4", "sdpa-flash")


def results(qkv, mask, backend):
    leaves = [x.detach().requires_grad_(torch.is_grad_enabled()) for x in qkv]
    if not explain(attention, *leaves, mask=mask, backend=backend).selected:
        pytest.skip("not installed")
    out = attention(*leaves, mask=mask, backend=backend)
    return [out.detach(), *(torch.autograd.grad(out, leaves, qkv[0]) if out.requires_grad else ())]


def assert_right(got, qkv, mask):
    for x, exact in zip(got, results(qkv.float(), mask.mask, "reference"), strict=True):
        assert (x - exact).norm() <= 2e-2 * exact.norm()


def problem():
    offsets = torch.tensor([0, 300, 1000], dtype=torch.int32, device="cuda")
    qkv = torch.randn(3, 1, 1000, 2, 128, device="cuda", dtype=torch.bfloat16)
    return qkv, offsets, masks.Prepared(masks.documents(offsets))


@pytest.mark.parametrize("backend", PLANNERS)
def test_a_prepared_mask_follows_its_tensors_and_waits_only_to_plan(backend):
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            qkv, offsets, mask = problem()
            assert_right(results(qkv, mask, backend), qkv, mask)
            offsets[1] = 700
            assert_right(results(qkv, mask, backend), qkv, mask)

    qkv, _, mask = problem()
    results(qkv, mask, backend)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results(qkv, mask if backend == "cudnn-flex" else mask.mask, backend)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("backend", PLANNERS)
def test_a_graph_takes_a_prepared_mask(backend):
    qkv, offsets, mask = problem()
    results(qkv, mask, backend)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = results(qkv, mask, backend)
    qkv.normal_()
    if backend != "cudnn-flex":  # which ends with an error
        offsets[1] = 700
    graph.replay()
    assert_right(got, qkv, mask)


def test_cudnns_block_sparse_attention_beyond_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 70 * 2**30:
        pytest.skip("needs 70 GiB of free memory")
    x, blocks = torch.randn(1, 4100 * 64, 64, 128, device="cuda", dtype=torch.bfloat16), 4100
    indices = torch.arange(blocks, dtype=torch.int32, device="cuda")[:, None].expand(1, 64, -1, -1)

    def step(x, indices, backend):
        qkv = [x.detach().requires_grad_() for _ in range(3)]
        if not explain(block_sparse_attention, *qkv, indices, backend=backend).selected:
            pytest.skip("not installed")
        out = block_sparse_attention(*qkv, indices, scale=0.01, backend=backend)
        return [each[:, -128:].float() for each in (out.detach(), *torch.autograd.grad(out, qkv, x))]

    exact = step(x[:, -128:].float(), indices[:, :, :2], "reference")
    for got, wanted in zip(step(x, indices, "cudnn-block-sparse"), exact, strict=True):
        assert (got - wanted).norm() <= 2e-2 * wanted.norm()
