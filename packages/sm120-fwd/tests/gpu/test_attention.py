"""The kernels on a real GPU."""

import itertools
from pathlib import Path

import pytest
import torch
from sanitizer import sanitize

from attn_core import Sequences, attention, masks
from attn_core._conformance import Declined, cases_of, run_case
from attn_core.testing import conformance_test
from attn_sm120_fwd import prepare_mask
from attn_sm120_fwd._backends.mma import tiling
from attn_sm120_fwd._backends.mma.plan import plan_for
from attn_sm120_fwd._demo import classes_of_cells, classes_of_plan
from attn_sm120_fwd._plugin import FLEX, MMA

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)

test_mma = conformance_test("sm120.mma")


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=GPU, dtype=dtype)


@pytest.mark.parametrize("shared_kib", [100, 228])
@pytest.mark.parametrize(
    "case", [x for x in cases_of(MMA) if x.dtype == torch.bfloat16 and x.dims["head_dim"] <= 128], ids=str
)
def test_the_tall_tiles(case, shared_kib, monkeypatch):
    """On a machine of one SM, small calls take them too."""
    monkeypatch.setattr(tiling, "machine_of", lambda _: tiling.Machine(1, shared_kib * 1024))
    try:
        run_case(case, GPU)
    except Declined as reason:
        pytest.skip(str(reason))


@pytest.mark.parametrize("name", ["score_mod", "mask_mod", "causal_fewer_keys", "window"])
@pytest.mark.parametrize(("dtype", "dim"), [(torch.bfloat16, 64), (torch.float16, 128)])
def test_flex(name, dtype, dim):
    torch.compiler.reset()
    run_case(next(x for x in cases_of(FLEX) if (x.name, x.dtype, x.dims["head_dim"]) == (name, dtype, dim)), GPU)


def plain(q, k, v, causal):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q * q.shape[2] ** -0.5, k)
    hidden = torch.ones(len(q), len(k), dtype=torch.bool, device=GPU).triu(1) & causal
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(2), v)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("dim", [8, 64, 72, 96, 128, 200, 256])
@pytest.mark.parametrize("heads", [(6, 6), (16, 2), (4, 1)])
def test_every_element_is_within_twice_the_error_of_plain_pytorch(heads, dim, dtype):
    torch.manual_seed(0)
    for batch, length, causal, is_packed in itertools.product((1, 3), (1, 113, 1025), (False, True), (False, True)):
        lengths = [max(1, length - 47 * b * is_packed) for b in range(batch)]
        qkv = [normal(sum(lengths), count, dim, dtype=dtype) for count in (*heads, heads[1])]
        if is_packed:
            offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=GPU)
            got = attention(
                *qkv, causal=causal, sequences=Sequences(q_offsets=offsets, k_offsets=offsets), backend=MMA.name
            )
        else:
            got = attention(*(x.view(batch, length, -1, dim) for x in qkv), causal=causal, backend=MMA.name).flatten(
                0, 1
            )
        parts = list(zip(*(x.split(lengths) for x in qkv), strict=True))
        exact, theirs = (
            torch.cat([plain(*(x.to(kind) for x in part), causal) for part in parts]) for kind in (torch.float32, dtype)
        )
        assert (got - exact).abs().max() <= 2 * (theirs - exact).abs().max(), (batch, length, causal, is_packed)


@pytest.mark.parametrize("form", ["slices", "intervals", "dense"])
def test_the_plan_has_the_classes_of_the_cells_and_serves_other_shapes_as_the_mask(form):
    tokens = 4500
    mask = (
        masks.hstu(300, 2500, 1700, group=200, device=GPU)
        if form == "intervals"
        else masks.documents(torch.tensor([0, 99, 3000, tokens], device=GPU))
    )
    cells, q = masks.dense(mask, tokens, tokens), normal(1, tokens, 8, 128)
    prepared = prepare_mask(cells if form == "dense" else mask, q, q)
    made = plan_for(prepared.mask, q, q)
    assert torch.equal(classes_of_plan(made), classes_of_cells(cells[0, 0], *made.made_for[2:4]))
    for k in (q, q[:, :, :2]):
        assert torch.equal(attention(q, k, k, mask=prepared), attention(q, k, k, mask=cells))


def test_a_graph_follows_a_new_mask_and_a_compiled_call_agrees():
    q, k, mask = normal(1, 12, 16, 128), normal(1, 4096, 2, 128), masks.multi_token_step(4090, 4084, device=GPU)
    compiled = torch.compile(lambda q, k: attention(q, k, k, mask=mask), fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(q, k), attention(q, k, k, mask=mask))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attention(q, k, k, mask=mask)
    mask.k_ranges.copy_(masks.multi_token_step(1000, 994).k_ranges)
    graph.replay()
    torch.testing.assert_close(out, attention(q, k, k, mask=mask, backend="reference"), rtol=0, atol=4e-3)


@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_under_compute_sanitizer(tool):
    sanitize(tool, "attention_(forward|plan|merge)", Path(__file__).parents[1] / "launch_attention.py")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("form", ["dense", "slices"])
def test_a_prepared_mask_follows_its_tensors(form, mode):
    q = normal(1, 1024, 2, 64)
    with mode():
        old, new = (masks.documents(torch.tensor([0, cut, 1024], device=GPU)) for cut in (256, 700))
        old, new = (masks.dense(each, 1024, 1024) if form == "dense" else each for each in (old, new))
        prepared = prepare_mask(old, q, q)
        attention(q, q, q, mask=prepared)
        tensors = [[each] if form == "dense" else vars(each).values() for each in (old, new)]
        for target, source in zip(*tensors, strict=True):
            if isinstance(target, torch.Tensor):
                target.copy_(source)
        assert torch.equal(attention(q, q, q, mask=prepared), attention(q, q, q, mask=new))
