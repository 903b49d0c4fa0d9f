"""Our FastVideo interface against the real package, where that is installed."""

import importlib
import inspect
import subprocess
import sys

import pytest
import torch

from attn_vsa._stand_ins import FASTVIDEO_KERNEL
from attn_vsa.compat import fastvideo_kernel as ours
from attn_vsa.compat.fastvideo_kernel import block_sparse_attn_sm100a
from attn_vsa.compat.fastvideo_kernel._conventions import lists_of
from attn_vsa.compat.fastvideo_kernel.block_sparse_attn_bwd_sm100a import block_sparse_attn_backward_sm100a

pytestmark = pytest.mark.gpu
GRID = (9, 14, 22)


@pytest.fixture
def theirs(monkeypatch):
    """With its Triton kernels, the only ones that take any batch and return a base-2 lse."""
    torch.manual_seed(0)
    package = pytest.importorskip("fastvideo_kernel")
    monkeypatch.setattr(sys.modules["fastvideo_kernel.block_sparse_attn"], "_force_triton", lambda: True)
    return package


def both(theirs, submodule):
    return [importlib.import_module(f"{package.__name__}.{submodule}") for package in (ours, theirs)]


def normal(*shape, count=3):
    return [torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in range(count)]


def assert_near(got, expected, inputs=(), limit=1e-2):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    grad = torch.randn_like(got)
    results = [
        (out, *(torch.autograd.grad(out, inputs, grad, retain_graph=True) if inputs else ())) for out in (got, expected)
    ]
    for one, other in zip(*results, strict=True):
        assert (one.float() - other.float()).norm() / other.float().norm() < limit


def test_signatures(theirs):
    compared = 0
    for submodule in (each.name.partition(".")[2] for each in FASTVIDEO_KERNEL.modules[1:]):
        if importlib.util.find_spec(f"fastvideo_kernel.{submodule}"):
            mine, real = both(theirs, submodule)
            for name in (name for name in mine.__all__ if callable(getattr(real, name, None))):
                signatures = [inspect.signature(getattr(module, name)).parameters.values() for module in (mine, real)]
                first, second = ([(each.name, each.default) for each in signature] for signature in signatures)
                assert first == second, name
                compared += 1
    assert compared >= 17


def test_metadata_and_lists(theirs):
    mine, real = (package.build_vsa_metadata(GRID) for package in (ours, theirs))
    torch.testing.assert_close(mine, real, rtol=0, atol=0)
    block_map = torch.rand(2, 3, 20, 30, device="cuda") < 0.3
    mine, real = both(theirs, "triton_kernels.index")
    lists = real.map_to_index(block_map)
    torch.testing.assert_close(mine.map_to_index(block_map), lists)
    inverted, counts = real.invert_indices(*lists, 30)
    used = torch.arange(20, device="cuda") < counts[..., None]
    torch.testing.assert_close(
        mine.invert_indices(*lists, 30), (inverted.where(used, 99).sort().values.where(used, -1), counts)
    )


def test_coarse_helpers(theirs):
    mine, real = both(theirs, "triton_kernels.fused_compress_topk")
    (x,), sizes = normal(2, 2, 640, 128, count=1), torch.randint(1, 65, (10,), device="cuda", dtype=torch.int32)
    assert_near(mine.fused_block_mean(x, sizes, 64), real.fused_block_mean(x, sizes, 64), [x])
    scores = torch.rand(1, 2, 50, 200, device="cuda").add(1).bfloat16()
    assert torch.equal(mine.fused_topk_mask(scores, 31), real.fused_topk_mask(scores, 31))


@pytest.mark.parametrize("force_triton", ["0", "1"])
def test_fine_stage(theirs, force_triton, monkeypatch):
    monkeypatch.setenv("FASTVIDEO_VSA_TRITON", force_triton)
    sizes = ours.build_vsa_metadata(GRID)["variable_block_sizes"]
    qkv = normal(2, 2, len(sizes) * 64, 128)
    block_map = torch.rand(2, 2, len(sizes), len(sizes), device="cuda") < 0.3
    (out, lse), (expected, expected_lse) = (each.block_sparse_attn(*qkv, block_map, sizes) for each in (ours, theirs))
    assert_near(out, expected, qkv)
    torch.testing.assert_close(lse, expected_lse.detach(), rtol=0, atol=0.05)
    grad, lists = torch.randn_like(out), lists_of(block_map)
    grads = block_sparse_attn_backward_sm100a(grad, *qkv, expected, expected_lse, *lists, sizes)
    for got, theirs_too in zip(grads, torch.autograd.grad(expected, qkv, grad), strict=True):
        assert_near(got, theirs_too)
    assert block_sparse_attn_sm100a.is_supported(qkv[0], sizes)
    assert not block_sparse_attn_sm100a.is_supported(qkv[0].float(), sizes)


@pytest.mark.parametrize("gated", [True, False])
def test_whole_op(theirs, gated):
    sizes = ours.build_vsa_metadata(GRID)["variable_block_sizes"]
    inputs = normal(1, 2, len(sizes) * 64, 128, count=3 + gated)
    with torch.no_grad():  # rank the tiles by a wide margin, since FastVideo rounds the coarse scores to bf16
        inputs[0][..., 0] = 4
        inputs[1][..., 0] = (torch.randperm(len(sizes), device="cuda") < 20).repeat_interleave(64) * 4
    valid = (torch.arange(64, device="cuda") < sizes[:, None]).flatten()[:, None]
    q, k, v, *gate = (x * valid for x in inputs)
    got, expected = (
        each.video_sparse_attn(q, k, v, sizes, sizes, 20, (4, 4, 4), *gate) * valid for each in (ours, theirs)
    )
    assert_near(got, expected, inputs, limit=2e-2)


def test_varlen(theirs):
    sizes = [torch.tensor(each, device="cuda", dtype=torch.int32) for each in ([64, 20, 64, 7], [33, 64])]
    bounds, qkv = torch.tensor([0, 155, 252], device="cuda", dtype=torch.int32), normal(252, 2, 128)
    lists = [torch.rand(1, 2, len(each), len(each), device="cuda").topk(2).indices.int() for each in sizes]
    counts = [torch.full(each.shape[:3], 2, device="cuda", dtype=torch.int32) for each in lists]
    got, expected = (
        each.block_sparse_attn_varlen(*qkv, bounds, bounds, lists, counts, sizes, sizes) for each in (ours, theirs)
    )
    assert_near(got, expected, qkv)


def test_install_beside_the_real_package(theirs):
    program = """
from attn_vsa.compat.fastvideo_kernel import install
install()
from fastvideo_kernel import sliding_tile_attention, video_sparse_attn, block_sparse_attn
print(*(each.__module__.partition(".")[0] for each in (sliding_tile_attention, video_sparse_attn, block_sparse_attn)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split()[-3:] == [
        "fastvideo_kernel",
        "attn_vsa",
        "attn_vsa",
    ]
