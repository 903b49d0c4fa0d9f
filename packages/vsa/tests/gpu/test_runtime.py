"""How the GPU backends behave inside a program: streams, graphs, compilation, syncs and sizes."""

import contextlib
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from emulated import is_emulated

import attn_core
from attn_core import block_sparse_attention
from attn_vsa import video_sparse_attention

pytestmark = pytest.mark.gpu


def normal(tokens, heads=2, count=3, **options):
    return [torch.randn(1, tokens, heads, 128, device="cuda", dtype=torch.bfloat16, **options) for _ in range(count)]


def lists(q_blocks, k_blocks, listed, heads=2):
    return torch.rand(1, heads, q_blocks, k_blocks, device="cuda").topk(listed).indices.int()


def assert_matches_reference(out, q, k, v, *rest, **options):
    exact = block_sparse_attention(q.float(), k.float(), v.float(), *rest, **options, backend="reference")
    assert ((out - exact).norm(dim=3) / exact.norm(dim=3).clamp(min=1e-9)).max() < 2e-2


@contextlib.contextmanager
def no_device_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_the_best_backend_is_chosen():
    explanation = attn_core.explain(block_sparse_attention, *normal(128, requires_grad=True), lists(2, 2, 1))
    is_verified = next(each.supported for each in explanation.candidates if each.name == "vsa.sm100")
    is_hopper = torch.cuda.get_device_capability() == (9, 0)
    assert explanation.selected == ("vsa.sm90" if is_hopper else "vsa.sm100" if is_verified else "vsa.triton")


@pytest.mark.parametrize("block_size", [64, 128, 256])
@pytest.mark.parametrize("gain", [1, 4, 16])
def test_within_fastvideos_tolerances(backend, block_size, gain):
    q, k, v, grad = normal(8192, count=4)
    blocks = 8192 // block_size
    indices = lists(blocks, blocks, blocks // 4)
    lengths = torch.randint(block_size // 4, block_size + 1, (blocks,), device="cuda")

    def run(name, dtype):
        qkv = [x.to(dtype).requires_grad_() for x in (q * gain, k * gain, v.clone())]
        options = {"block_size": block_size, "block_lengths": lengths, "return_lse": True, "backend": name}
        out, lse = block_sparse_attention(*qkv, indices, **options)
        return [x.float() for x in (out, lse, *torch.autograd.grad(out, qkv, grad.to(dtype)))]

    (out, lse, *grads), (exact_out, exact_lse, *exact_grads) = (
        run(backend, torch.bfloat16),
        run("reference", torch.float32),
    )
    assert (out - exact_out).norm() / exact_out.norm() < 2e-2
    assert (lse - exact_lse).abs().max() < 0.05
    for got, exact in zip(grads, exact_grads, strict=True):
        assert (got - exact).norm() / exact.norm() < 5e-2
        assert abs(got.norm() / exact.norm() - 1) < 0.02
    if gain == 1:
        assert (out - exact_out).abs().max() < 0.02
        for got, exact, mean, peak in [
            (out, exact_out, 1e-3, 0.2),
            *((*pair, 2e-2, 0.5) for pair in zip(grads, exact_grads, strict=True)),
        ]:
            assert (got - exact).abs().mean() < mean
            assert (got - exact).abs().max() / exact.abs().mean() < peak


def test_new_lists_cost_no_sync_and_no_compilation(backend, monkeypatch):
    import triton

    q, k, v = normal(20 * 64, requires_grad=True)
    masks = [(lists(20, 20, width), torch.randint(width + 1, (1, 2, 20), device="cuda")) for width in (3, 1, 16, 7)]

    def step(topk, indices, counts):
        block_sparse_attention(q, k, v, indices, counts, backend=backend).sum().backward()
        video_sparse_attention(q, k, v, grid=(5, 16, 16), topk=topk, gate=v, backend=backend).sum().backward()

    step(2, *masks[0])
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **event: compiled.append(event["repr"]))
    with no_device_sync():
        for topk, mask in zip((1, 16, 5, 32), masks, strict=True):
            step(topk, *mask)
    assert compiled == []


@pytest.mark.parametrize("heads", [2, 64])
@pytest.mark.usefixtures("always_one_pass")
def test_a_cuda_graph_follows_new_lists(backend, heads):
    qkv = normal(24 * 64, heads)
    indices, counts = lists(24, 24, 6, heads), torch.zeros(1, heads, 24, dtype=torch.int32, device="cuda")
    with_gradients(qkv, indices, counts, backend=backend)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = with_gradients(qkv, indices, counts, backend=backend)
    for _ in range(3):
        indices.copy_(lists(24, 24, 6, heads))
        counts.random_(7)
        graph.replay()
        assert_gradients_match_reference(results, qkv, indices, counts)


def test_runs_on_the_current_stream(backend):
    q, k, v = normal(512)
    indices, late_q = lists(8, 8, 3), torch.zeros_like(q)
    block_sparse_attention(q, k, v, indices, backend=backend)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        out = block_sparse_attention(late_q.copy_(q), k, v, indices, backend=backend)
    torch.cuda.synchronize()
    assert_matches_reference(out, q, k, v, indices)


def test_runs_in_a_fresh_thread(backend):
    arguments = (*normal(512), lists(8, 8, 3))
    block_sparse_attention(*arguments, backend=backend)
    with ThreadPoolExecutor(1) as pool:
        out = pool.submit(block_sparse_attention, *arguments, backend=backend).result()
    assert_matches_reference(out, *arguments)


def test_runs_on_the_tensors_own_device(backend):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    arguments = [x.to("cuda:1") for x in (*normal(512), lists(8, 8, 3))]
    assert_matches_reference(block_sparse_attention(*arguments, backend=backend), *arguments)
    assert torch.cuda.current_device() == 0


def with_gradients(qkv, *rest, **options):
    leaves = [x.detach().requires_grad_() for x in qkv]
    out = block_sparse_attention(*leaves, *rest, **options)
    return out.detach(), *torch.autograd.grad(out, leaves, qkv[0])


def assert_gradients_match_reference(got, qkv, *rest, **options):
    exact = with_gradients([x.float() for x in qkv], *rest, **options, backend="reference")
    for one, other in zip(got, exact, strict=True):
        assert ((one - other).norm(dim=3) <= 2e-2 * (other.norm(dim=3) + other.norm(dim=3).mean())).all()


@pytest.mark.parametrize("deterministic", [False, True])
def test_repeats_bit_for_bit_from_a_cold_start(backend, deterministic):
    """Cold caches stretch the gaps between a kernel's warps, which is when a missing fence shows."""
    if not deterministic and backend != "vsa.sm90":
        pytest.skip("has only the deterministic backward")
    qkv, indices = normal(8192, heads=8), lists(128, 128, 32, heads=8)
    first = with_gradients(qkv, indices, deterministic=deterministic, backend=backend)
    assert_gradients_match_reference(first, qkv, indices)
    evictor = torch.empty(2**25, device="cuda")
    for _ in range(3 if is_emulated() else 1000):
        evictor[: 2**12].normal_().sort()
        evictor.zero_()
        time.sleep(1e-4)
        out, dq, dk, dv = with_gradients(qkv, indices, deterministic=deterministic, backend=backend)
        assert all(map(torch.equal, (out, dk, dv), (first[0], *first[2:])))
        # The one-pass backward adds to dq in any order.
        assert torch.allclose(dq, first[1], rtol=0 if deterministic else 2**-7, atol=0 if deterministic else 1e-5)


@pytest.mark.parametrize(("heads", "blocks", "listed", "hot"), [(1, 700, 3, 1), (3, 300, 8, 5), (12, 200, 30, 2)])
@pytest.mark.parametrize("block_size", [64, 128])
@pytest.mark.usefixtures("always_one_pass")
def test_columns_that_every_query_lists(backend, heads, blocks, listed, hot, block_size):
    """The native kernels cut these among several SMs, or start them first."""
    qkv, indices = normal(blocks * block_size, heads), lists(blocks, blocks, listed, heads)
    indices[..., :hot] = torch.arange(hot, device="cuda") * 7
    first = with_gradients(qkv, indices, block_size=block_size, deterministic=True, backend=backend)
    assert_gradients_match_reference(first, qkv, indices, block_size=block_size)
    assert_gradients_match_reference(
        with_gradients(qkv, indices, block_size=block_size, backend=backend), qkv, indices, block_size=block_size
    )
    for _ in range(2 if is_emulated() else 20):
        again = with_gradients(qkv, indices, block_size=block_size, deterministic=True, backend=backend)
        assert all(map(torch.equal, again, first))


def test_pytorchs_deterministic_mode_is_honoured(backend):
    qkv, indices = normal(4096, heads=8), lists(64, 64, 32, heads=8)
    asked = with_gradients(qkv, indices, deterministic=True, backend=backend)
    torch.use_deterministic_algorithms(True)
    try:
        assert all(map(torch.equal, with_gradients(qkv, indices, backend=backend), asked))
    finally:
        torch.use_deterministic_algorithms(False)


def test_the_reference_is_deterministic_too():
    qkv, indices = [x.float() for x in normal(2048)], lists(32, 32, 8)
    with no_device_sync():
        first, *others = (with_gradients(qkv, indices, deterministic=True, backend="reference") for _ in range(5))
    assert all(all(map(torch.equal, other, first)) for other in others)


@pytest.mark.parametrize("block_size", [64, 256])
def test_half_a_million_keys(backend, block_size):
    keys = 9000 * 64 - 5
    blocks = -(-keys // block_size)
    (q,), (k, v) = normal(4 * block_size, heads=1, count=1), normal(keys, heads=1, count=2)
    indices = lists(4, blocks, blocks // 3, heads=1)
    edge = 4096 * 64 // block_size
    indices[..., :4] = torch.tensor([edge - 1, edge, blocks - 1, 2 * edge])
    results = with_gradients((q, k, v), indices, block_size=block_size, backend=backend)
    assert_matches_reference(results[0], q, k, v, indices, block_size=block_size)
    assert_gradients_match_reference(results, (q, k, v), indices, block_size=block_size)


@pytest.mark.usefixtures("always_one_pass")
def test_offsets_beyond_32_bits(backend):
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB")
    heads, blocks = 64, 4100
    (x,) = normal(blocks * 64, heads, count=1)
    assert x.numel() > 2**31
    indices = torch.tensor([blocks - 1, blocks - 2], device="cuda", dtype=torch.int32).expand(1, heads, blocks, 2)
    x.requires_grad_()
    out = block_sparse_attention(x, x.detach(), x.detach(), indices, backend=backend, scale=0.01)
    (grad,) = torch.autograd.grad(out, x, x.detach())

    tail = x.detach()[:, -128:].float()
    q = tail.clone().requires_grad_()
    exact = block_sparse_attention(q, tail, tail, indices[:, :, :2] - blocks + 2, backend="reference", scale=0.01)
    for got, expected in ((out, exact), (grad, torch.autograd.grad(exact, q, tail)[0])):
        assert (got[:, -128:] - expected).norm() / expected.norm() < 2e-2


def test_the_reference_agrees_with_fastvideo():
    fastvideo = pytest.importorskip("fastvideo_kernel")
    grid, heads = (9, 14, 22), 2
    meta = fastvideo.build_vsa_metadata(grid)
    sizes, slots = meta["variable_block_sizes"], meta["non_pad_index"][meta["reverse_tile_partition_indices"]]
    torch.manual_seed(0)
    q, k, v, gate = normal(len(slots), count=4)
    # Rank the tiles by wide margins, since FastVideo rounds the coarse scores to bf16.
    q[..., 0], k[..., 0] = 16, (torch.randperm(len(sizes), device="cuda")[slots // 64, None] < 20) * 8.0
    tiled = [
        x.new_zeros(1, heads, len(sizes) * 64, 128).index_copy(2, slots, x.transpose(1, 2)) for x in (q, k, v, gate)
    ]
    theirs = fastvideo.video_sparse_attn(*tiled[:3], sizes, sizes, 20, (4, 4, 4), tiled[3]).transpose(1, 2)[:, slots]
    ours = video_sparse_attention(
        q.float(), k.float(), v.float(), grid=grid, topk=20, gate=gate.float(), backend="reference"
    )
    assert (theirs - ours).norm() / ours.norm() < 5e-2


AOT_PROGRAM = """
import os, sys, torch
os.environ["ATTN_AOT_ONLY"] = "1"
q = torch.randn(1, 512, 2, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
started = []
spawning = ("subprocess.Popen", "os.system", "os.posix_spawn")
sys.addaudithook(lambda event, args: event in spawning and started.append(args))
import attn_core, attn_vsa
call = lambda: attn_vsa.video_sparse_attention(q, q, q, grid=(8, 8, 8), topk=2, gate=q)
assert torch.autograd.grad(call().sum(), q)[0].isfinite().all()
print(attn_core.explain(call).selected, started, "triton" in sys.modules)
"""


@pytest.mark.usefixtures("hopper")
def test_the_image_needs_no_compiler():
    assert subprocess.check_output([sys.executable, "-c", AOT_PROGRAM], text=True).strip() == "vsa.sm90 [] False"
