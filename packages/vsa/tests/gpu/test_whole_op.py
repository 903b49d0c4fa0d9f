"""The whole op on a GPU: against the fp32 reference, and inside a program."""

import math
from functools import partial

import pytest
import torch
from emulated import is_emulated
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint
from video_cases import CASES, draw, results

from attn_core import use_backend
from attn_core._conformance import hostile_conditions
from attn_core._ops.qkv_problem import laid_out
from attn_vsa import video_sparse_attention
from attn_vsa._ops import coarse
from attn_vsa.compat import fastvideo_kernel as fastvideo

pytestmark = pytest.mark.gpu


def assert_close_by_token(got, exact, limit=2e-2):
    """Row by row, so that a single misplaced token shows."""
    for name, one, other in zip(("out", "dq", "dk", "dv", "dgate"), got, exact, strict=False):
        error, size = (one.float() - other).norm(dim=3), other.norm(dim=3)
        assert (error <= limit * (size + size.mean()) + 1e-5).all(), name
        assert error.norm() <= 1e-2 * size.norm() + 1e-5, name


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("dtype", "head_dim"), [(torch.bfloat16, 128), (torch.float16, 64)])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.usefixtures("each_backward")
def test_output_and_gradients(backend, case, dtype, head_dim, gated):
    inputs, grad, options = draw(CASES[case], dtype, head_dim, gated)
    with hostile_conditions():
        got = results(inputs, grad, **options, backend=backend)
        with torch.no_grad():
            inferred = results(inputs, None, **options, backend=backend)
    assert_close_by_token(got, results([x.float() for x in inputs], grad, **options, backend="reference"))
    assert torch.equal(inferred[0], got[0])


@pytest.mark.parametrize("layout", ["heads_first", "packed", "misaligned"])
def test_the_layout_changes_no_bit(backend, layout):
    inputs, grad, options = draw(CASES["prefix_segments"])
    expected = results(inputs, grad, **options, backend=backend)
    got = results([laid_out(x, layout) for x in inputs], laid_out(grad, layout), **options, backend=backend)
    assert all(map(torch.equal, got, expected))


def test_nan_stays_in_its_own_batch_and_head(backend):
    inputs, grad, options = draw({"grid": (7, 7, 7), "topk": 5, "prefix": 9, "batch": 2})
    expected = results(inputs, grad, **options, backend=backend)
    for x in (*inputs, grad):
        x[0], x[1, :, 1] = torch.nan, torch.inf
    for one, other in zip(results(inputs, grad, **options, backend=backend), expected, strict=True):
        assert torch.equal(one[1, :, 0], other[1, :, 0])


@pytest.mark.parametrize("topk", [1, 5, 33])
def test_a_query_of_zeros_keeps_exactly_the_lowest_tiles(backend, topk):
    grid = (4, 4, 4 * 70)
    (q, k, v), _, _ = draw({"grid": grid}, gated=False)
    out = video_sparse_attention(torch.zeros_like(q), k, v, grid=grid, topk=topk, backend=backend)
    mean = v.unflatten(1, grid)[:, :, :, : 4 * topk].float().mean((1, 2, 3))
    assert_close_by_token([out], [mean[:, None].expand_as(out)], limit=5e-3)


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(("columns", "always"), [(1, 0), (31, 0), (33, 2), (624, 0), (1440, 37), (20000, 1)])
def test_the_selection_kernel_agrees_with_a_stable_sort(columns, always):
    from attn_vsa._backends.cuda.kernels import image_of

    torch.manual_seed(columns)
    scores = torch.randn(2, 3, 7, columns, device="cuda")
    special = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, 1e-42, -1e-42, 1], device="cuda")
    scores[0, 1], scores[0, 2] = scores[0, 1].round(), 1 + scores[0, 2] * 1e-6
    scores[1, 0], scores[1, 1] = special[torch.randint(8, (7, columns))], special[:7, None]
    for topk in {1, max(1, columns // 5), max(1, columns - always - 1), columns - always}:
        indices = torch.full((2, 3, 7, always + topk), -1, dtype=torch.int32, device="cuda")
        image_of(scores.device).top_blocks(scores, always, indices)
        assert torch.equal(indices[..., always:].cpu(), always + coarse.top_blocks(scores[..., always:].cpu(), topk))
        assert (indices[..., :always] == torch.arange(always, device="cuda")).all()


@pytest.mark.parametrize(
    "case", [{"grid": (21, 30, 52), "sparsity": 0.8}, {"grid": (17, 30, 105), "topk": 9, "prefix": 200}]
)
def test_long_sequences(backend, case):
    """Wan 480p, and more blocks than are scored at once. A near tie may go either way, so tokens are not compared."""
    inputs, grad, options = draw(case)
    exact = results([x.float() for x in inputs], grad, **options, backend="reference")
    for one, other in zip(results(inputs, grad, **options, backend=backend), exact, strict=True):
        assert (one - other).norm() / other.norm() < 1e-2


@pytest.mark.parametrize(("grid", "sparsity"), [((21, 30, 52), 0.8), ((21, 30, 52), 0), ((105, 30, 52), 0.95)])
def test_peak_memory_is_a_small_multiple_of_q(backend, grid, sparsity):
    if is_emulated() and sparsity != 0.8:
        pytest.skip("takes minutes under emulation")
    inputs, grad, options = draw({"grid": grid, "sparsity": 0.99 if is_emulated() else sparsity, "heads": (12, 12)})

    def peak(grad, deterministic=False):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        results(inputs, grad, **options, deterministic=deterministic, backend=backend)
        return (torch.cuda.max_memory_allocated() - before) / inputs[0].nbytes

    peak(grad)  # cuBLAS allocates a lasting workspace for each thread
    assert peak(None) <= (4 if backend == "vsa.triton" else 1.5)
    if backend != "vsa.triton":
        assert peak(grad, deterministic=True) <= 7.5  # five of these are results
        assert peak(grad) <= peak(grad, deterministic=True) + 2.1  # dq in fp32


def test_a_cuda_graph_follows_new_inputs(backend):
    inputs, grad, options = draw(CASES["many_items"])
    results(inputs, grad, **options, backend=backend)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = results(inputs, grad, **options, backend=backend)
    for _ in range(2):
        for x in inputs:
            x.normal_()
        graph.replay()
        assert all(map(torch.equal, got, results(inputs, grad, **options, backend=backend)))


@pytest.mark.parametrize(("name", "values"), [("topk", (2, 3, 4, 7)), ("sparsity", (0.0, 0.3, 0.5, 0.0, 0.9))])
def test_compiles_as_one_graph_and_a_schedule_stops_recompiling(backend, name, values):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(video_sparse_attention, fullgraph=True, backend=counter)
    inputs, grad, options = draw({"grid": (5, 6, 10), "prefix": 70, "backend": backend})
    for value in values:
        expected = [x.float() for x in results(inputs, grad, **options, **{name: value})]
        assert_close_by_token(results(inputs, grad, compiled, **options, **{name: value}), expected)
    assert counter.frame_count <= 2


@pytest.mark.parametrize("way", ["autocast", "checkpoint", "reentrant", "deterministic mode"])
def test_training_tools_change_no_bit(backend, way):
    inputs, grad, options = draw({**CASES["prefix"], "backend": backend})
    expected = results(inputs, grad, **options)

    def attend(q, k, v, gate):
        return video_sparse_attention(q, k, v, gate=gate, **options)

    leaves = [(x.float() if way == "autocast" else x).requires_grad_() for x in inputs]
    run = {
        "checkpoint": partial(checkpoint, attend, use_reentrant=False),
        "reentrant": partial(checkpoint, attend, use_reentrant=True),
    }
    torch.use_deterministic_algorithms(way == "deterministic mode")
    try:
        with torch.autocast("cuda", torch.bfloat16, enabled=way == "autocast"):
            out = run.get(way, attend)(*leaves)
        out.backward(grad)
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, [out, *(x.grad.bfloat16() for x in leaves)], expected))


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("block_size", "topk"), [(64, 3), (256, 2), (128, 9)])
@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.usefixtures("each_backward")
def test_on_padded_tensors_through_fastvideos_names(backend, block_size, topk, heads_first, gated):
    k_sizes = torch.tensor([block_size, 9, 0, block_size - 20, 33], device="cuda")
    q_sizes = k_sizes[[3, 0, 1, 4]].int()
    (q, k, v, gate), grad, _ = draw({"grid": (5 * block_size,), "batch": 2})
    q, gate, grad = (x[:, : 4 * block_size] for x in (q, gate, grad))
    valid = [(torch.arange(block_size, device="cuda") < each[:, None]).view(-1, 1, 1) for each in (q_sizes, k_sizes)]
    inputs = [q * valid[0], k * valid[1], v * valid[1], gate][: 3 + gated]

    def attend(*qkv, gate):
        if not heads_first:
            return fastvideo.video_sparse_attn_bshd(*qkv, k_sizes, q_sizes, topk, block_size, gate)
        qkv, gate = [x.transpose(1, 2) for x in qkv], None if gate is None else gate.transpose(1, 2)
        return fastvideo.video_sparse_attn(*qkv, k_sizes, q_sizes, topk, block_size, gate).transpose(1, 2)

    with hostile_conditions(), use_backend(backend):
        got = results(inputs, grad, attend)
    with use_backend("reference"):
        assert_close_by_token(got, results([x.float() for x in inputs], grad, attend))
