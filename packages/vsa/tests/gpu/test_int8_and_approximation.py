"""INT8 scores, and what `approximate_attention` promises on a GPU. Its results are judged with the CPU tests."""

import pytest
import torch
from int8_cases import check_int8_blocks, check_steps_against_the_reference, inputs_on
from video_cases import CASES, draw

from attn_core import block_sparse_attention
from attn_core._conformance import hostile_conditions
from attn_vsa import approximate_attention, video_sparse_attention
from attn_vsa._ops.approximate.cases import clustered, dense_attention, relative_errors

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["vsa.sm90", "vsa.triton"])
def backend(request):
    if request.param == "vsa.sm90":
        request.getfixturevalue("hopper")
    return request.param


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize(("dtype", "head_dim"), [(torch.bfloat16, 128), (torch.float16, 128), (torch.float16, 64)])
def test_int8_blocks(backend, dtype, head_dim, size):
    with hostile_conditions():
        check_int8_blocks(inputs_on("cuda", dtype, head_dim), size, backend)


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_int8_videos(backend, name):
    inputs, _, options = draw(CASES[name])
    *qkv, gate = [*inputs, None][:4]
    with hostile_conditions():
        out, exact = (
            video_sparse_attention(*qkv, gate=gate, **options, int8=x, backend=backend) for x in (True, False)
        )
    assert 0 < relative_errors(out, exact.double()).max() < 0.03


def test_nan_does_not_pass_for_a_number_in_int8(backend):
    q, k, v = inputs_on("cuda", torch.bfloat16, 128).qkv(1, 192, 192, 1, 1)
    q[0, 5, 0, 9] = k[0, 130, 0, 9] = torch.nan
    own_block = torch.arange(3, device="cuda").view(1, 1, 3, 1)
    is_nan = block_sparse_attention(q, k, v, own_block, int8=True, backend=backend)[0, :, 0].isnan().any(1)
    assert is_nan.nonzero()[:, 0].tolist() == [5, *range(128, 192)]


@pytest.mark.parametrize("head_dim", [64, 128])
def test_the_steps_against_the_reference(backend, head_dim):
    with hostile_conditions():
        check_steps_against_the_reference(inputs_on("cuda", torch.bfloat16, head_dim), backend, 5000)


def test_with_the_tiles_of_other_gpus(monkeypatch):
    monkeypatch.setattr("attn_vsa._backends.triton.tuning.capability", lambda device: (12, 0))
    check_steps_against_the_reference(inputs_on("cuda", torch.bfloat16, 128), "vsa.triton", 5000)


def test_long_rows_and_offsets_beyond_2_to_the_31(backend):
    """The last heads of a fused projection. Rows of 131k keys must keep their precision, too."""
    tokens, fused = 2**17 + 37, torch.empty(1, 2**17 + 37, 3, 48, 128, device="cuda", dtype=torch.bfloat16)
    qkv = fused[:, :, :, 47:].unbind(2)
    for x, values in zip(qkv, clustered(inputs_on("cuda", torch.bfloat16, 128), 1, tokens, 1, 1), strict=True):
        x.copy_(values)
    exact = dense_attention(qkv[0][:, -512:], *qkv[1:])
    for options, limit in (({}, 0.06), ({"density": 0.999}, 6e-3)):
        assert relative_errors(approximate_attention(*qkv, **options, backend=backend)[:, -512:], exact).max() < limit


def test_no_wait_and_a_graph_that_follows_its_inputs(backend):
    inputs = inputs_on("cuda", torch.bfloat16, 128)
    qkv, lengths = clustered(inputs, 2, 2010, 2, 2), torch.tensor([3, 10], device="cuda")

    def call(**options):
        text = {"prefix": 10, "prefix_lengths": lengths, "grid": (5, 20, 20)}
        return approximate_attention(*qkv, **text, **options, return_state=True, backend=backend)

    call(density=0.3, state=call()[1])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, state = call()
        call(density=0.3, state=state)
    for x, noise in zip(qkv, inputs.qkv(2, 2010, 2010, 2, 2), strict=True):
        x[1] = noise[1]
    graph.replay()
    assert torch.equal(out, call()[0])
    assert state.density[0].max() < 0.5 < state.density[1].min()


def test_peak_memory(backend):
    qkv = torch.randn(3, 1, 32760, 12, 128, device="cuda", dtype=torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    approximate_attention(*qkv, grid=(21, 30, 52), backend=backend)
    assert torch.cuda.max_memory_allocated() - before < 3.5 * qkv[0].nbytes
