"""The whole op against a token-by-token restatement of the algorithm, and against dense attention."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.functional import scaled_dot_product_attention

from attn_core._dispatch.discovery import registry
from attn_core.plugin import Support
from attn_vsa import video_sparse_attention
from attn_vsa._ops import coarse
from attn_vsa._ops.tiling import Tiling

CPU = torch.device("cpu")
GRID = (5, 6, 10)
quick = settings(max_examples=20, deadline=None, derandomize=True, database=None)
grids = st.tuples(st.integers(1, 6), st.integers(1, 9), st.integers(1, 11))
tiles = st.sampled_from([(4, 4, 4), (4, 4, 8), (2, 8, 8), (4, 8, 8), (1, 8, 8)])


def draw(tokens=300, heads=(2, 2, 2, 2), batch=2, dtype=torch.float64):
    torch.manual_seed(tokens)
    return [torch.randn(batch, tokens, count, 8, dtype=dtype, requires_grad=True) for count in heads]


def restated(q, k, v, gate, grid, tile, topk, scale, prefix):
    """No tiling and no lists: a tile is the set of tokens that share their coordinates' quotients."""
    owners = [(-1, number, i // math.prod(tile)) for number, tokens in enumerate(prefix) for i in range(tokens)]
    lead = len(set(owners))
    owners += [
        tuple(i // edge for i, edge in zip(at, tile, strict=True)) for at in itertools.product(*map(range, grid))
    ]
    names = sorted(set(owners))
    member = torch.tensor([[owner == name for name in names] for owner in owners], dtype=q.dtype)
    q, k, v = (x.transpose(1, 2).repeat_interleave(q.shape[2] // x.shape[2], 1) for x in (q, k, v))
    q_mean, k_mean, v_mean = ((member / member.sum(0)).T @ x for x in (q, k, v))
    scores = q_mean @ k_mean.mT
    kept = scores >= scores[..., lead:].topk(min(topk, len(names) - lead)).values[..., -1:]
    kept[..., :lead, :] = kept[..., :lead] = True
    fine = scaled_dot_product_attention(q, k, v, member @ kept.to(q.dtype) @ member.T > 0, scale=scale)
    coarse = member @ scaled_dot_product_attention(q_mean, k_mean, v_mean, scale=scale)
    return fine.transpose(1, 2) + gate * coarse.transpose(1, 2)


@quick
@given(
    grids,
    tiles,
    st.integers(1, 8),
    st.sampled_from([(2, 2, 2, 2), (4, 2, 2, 4)]),
    st.sampled_from([None, 0.7]),
    st.lists(st.integers(0, 140), max_size=2),
)
def test_output_and_all_four_gradients(grid, tile, topk, heads, scale, prefix):
    q, k, v, gate = inputs = draw(sum(prefix) + math.prod(grid), heads)
    out = video_sparse_attention(q, k, v, grid=grid, tile=tile, topk=topk, gate=gate, scale=scale, prefix=prefix)
    expected, grad = restated(q, k, v, gate, grid, tile, topk, scale, prefix), torch.randn_like(q)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(torch.autograd.grad(out, inputs, grad), torch.autograd.grad(expected, inputs, grad))


@pytest.mark.parametrize(("grid", "prefix"), [(GRID, 0), ((5, 6, 7), 90), ((0, 6, 10), (200, 100))])
def test_sparsity_zero_without_a_gate_is_dense_attention(grid, prefix):
    q, k, v, _ = draw(dtype=torch.float32)
    dense = scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)
    torch.testing.assert_close(video_sparse_attention(q, k, v, grid=grid, prefix=prefix, sparsity=0), dense)


def test_taking_heads_and_rows_in_parts_changes_nothing(monkeypatch):
    q, k, v, gate = inputs = draw(heads=(18, 9, 9, 18), batch=1)

    def results():
        out = video_sparse_attention(q, k, v, grid=GRID, topk=3, gate=gate)
        return out, *torch.autograd.grad(out.square().sum(), inputs)

    whole = results()
    monkeypatch.setattr("attn_vsa._pipeline._ELEMENTS_TO_SPLIT", 1)
    monkeypatch.setattr("attn_vsa._ops.coarse._ROWS_AT_ONCE", 5)
    torch.testing.assert_close(results(), whole)


def test_the_coarse_gradients_are_those_of_autograd(monkeypatch):
    monkeypatch.setattr("attn_vsa._ops.coarse._ROWS_AT_ONCE", 5)
    *means, grad = (x.transpose(1, 2) for x in draw(12, (4, 2, 2, 4)))
    out = coarse.coarse_output(coarse.block_scores(*means[:2], 0.3), means[2])
    with torch.no_grad():
        got = coarse.coarse_gradients(grad, out, *means, 0.3)
    torch.testing.assert_close(got, torch.autograd.grad(out, means, grad))


def test_clipped_tiles_keep_their_tokens_at_the_front():
    tiling = Tiling.of(GRID, (4, 4, 4), CPU)
    assert tiling.block_lengths.tolist() == [64, 64, 32, 32, 32, 16, 16, 16, 8, 8, 8, 4]
    assert tiling.slots[[0, 4, 10, 59, 60, 299]].tolist() == [0, 64, 4, 323, 16, 707]


def test_wan_480p_has_its_known_block_lengths():
    lengths, counts = Tiling.of((21, 30, 52), (4, 4, 4), CPU).block_lengths.unique(return_counts=True)
    assert dict(zip(lengths.tolist(), counts.tolist(), strict=True)) == {64: 455, 32: 65, 16: 91, 8: 13}


@pytest.mark.parametrize(
    ("sparsity", "blocks", "kept"), [(0.7, 1440, 433), (0.95, 1440, 73), (0.8, 624, 125), (0, 7, 7), (0.999, 7, 1)]
)
def test_how_many_blocks_a_sparsity_keeps(sparsity, blocks, kept):
    assert coarse.topk_for(sparsity, blocks) == kept


def test_ties_go_to_the_lowest_index_and_lists_ascend():
    scores = torch.tensor([[0.0, -0.0, 0.0, 0.0, -0.0], [1, 5, 1, 7, 1], [-0.0, 0.0, 3, 0.0, 0.0]])
    assert coarse.top_blocks(scores, 3).tolist() == [[0, 1, 2], [0, 1, 3], [0, 1, 2]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_inputs_choose_the_blocks_of_fp32(dtype):
    q, k, v, gate = (x.detach().to(dtype) for x in draw())
    exact = video_sparse_attention(q.float(), k.float(), v.float(), grid=GRID, topk=4, gate=gate.float())
    out = video_sparse_attention(q, k, v, grid=GRID, topk=4, gate=gate)
    assert out.dtype == dtype
    assert (out - exact).norm() / exact.norm() < 5e-3
    with torch.autocast("cpu", dtype=dtype):
        assert torch.equal(video_sparse_attention(q.float(), k.float(), v, grid=GRID, topk=4, gate=gate.float()), out)


@pytest.mark.parametrize(("name", "values"), [("topk", (2, 3, 4, 5, 7)), ("sparsity", (0.0, 0.3, 0.5, 0.0, 0.95))])
def test_compiles_as_one_graph_and_a_schedule_stops_recompiling(name, values):
    def function(q, k, v, gate, value):
        return video_sparse_attention(q, k, v, grid=GRID, prefix=70, gate=gate, **{name: value})

    torch.compiler.reset()
    counter, inputs = CompileCounterWithBackend("aot_eager"), draw(370)
    compiled = torch.compile(function, fullgraph=True, backend=counter)
    for value in values:
        results = [
            (out, *torch.autograd.grad(out.sum(), inputs))
            for out in (compiled(*inputs, value), function(*inputs, value))
        ]
        torch.testing.assert_close(*results)
    assert counter.frame_count <= 2


def test_a_sparsity_schedule_also_stops_recompiling_where_graphs_may_break():
    torch.compiler.reset()
    counter, (q, k, v, _), counts = CompileCounterWithBackend("aot_eager"), draw(), []
    compiled = torch.compile(video_sparse_attention, backend=counter)
    for step in range(8):
        out = compiled(q, k, v, grid=GRID, sparsity=step / 10)
        torch.testing.assert_close(out, video_sparse_attention(q, k, v, grid=GRID, sparsity=step / 10))
        counts.append(counter.frame_count)
    assert counts[3] == counts[-1]


@pytest.mark.parametrize(
    ("shape", "grid"), [((0, 300, 2, 8), GRID), ((1, 0, 2, 8), (0, 6, 10)), ((1, 300, 0, 8), GRID)]
)
def test_empty_tensors_give_empty_results(shape, grid):
    x = torch.zeros(shape, requires_grad=True)
    out = video_sparse_attention(x, x, x, grid=grid, sparsity=0.5, gate=x)
    assert out.shape == torch.autograd.grad(out.sum(), x)[0].shape == shape


X = torch.zeros(1, 300, 2, 8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grid": (5, 6, 11)}, r"grid is \(5, 6, 11\), which holds 330 tokens; its product must be q's length, 300"),
        ({"grid": (30, 10)}, r"grid is \(30, 10\); it takes three ints"),
        ({"grid": (-5, -6, 10)}, r"grid is \(-5, -6, 10\)"),
        ({"grid": (5.0, 6, 10)}, r"grid is \(5.0, 6, 10\)"),
        ({"tile": (4, 4, 3)}, r"tile is \(4, 4, 3\), of volume 48; it takes a volume of 64, 128 or 256"),
        ({"tile": 64}, "tile is 64; it takes three ints"),
        ({"sparsity": None}, "sparsity is None and topk is None; give exactly one"),
        ({"topk": 3}, "sparsity is 0.5 and topk is 3; give exactly one"),
        ({"sparsity": 1}, r"sparsity is 1; it takes a number in \[0, 1\)"),
        ({"sparsity": -0.1}, "sparsity is -0.1"),
        ({"sparsity": float("nan")}, "sparsity is nan"),
        ({"sparsity": None, "topk": 0}, "topk is 0; it takes an int from 1"),
        ({"sparsity": None, "topk": 2.5}, "topk is 2.5"),
        ({"prefix": -1}, "prefix is -1; it takes a number of tokens from 0"),
        ({"prefix": (3, 1.5)}, r"prefix is \(3, 1.5\)"),
        ({"prefix": 10}, "its product must be q's length, 300, less the 10 outside the video"),
        ({"gate": X[:, :, :1]}, r"gate has shape \(1, 300, 1, 8\); it takes q's"),
        ({"gate": X.half()}, "gate has dtype float16; it takes float32"),
        ({"k": X[:, :64], "v": X[:, :64]}, "it must have q's length, 300"),
        ({"q": X.long()}, "q has dtype int64"),
        (
            {"backend": "vsa"},
            "backend is 'vsa'; the installed backends are .*reference, .*vsa.sm90 or vsa.triton",
        ),
        ({"backend": "vsa.sm90"}, "device is cpu; needs sm90"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        video_sparse_attention(**{"q": X, "k": X, "v": X, "grid": GRID, "sparsity": 0.5, **change})


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("name", "values"), [("topk", (12, 9, 5, 3, 2)), ("sparsity", (0.0, 0.3, 0.5, 0.0, 0.95))])
def test_the_fused_op_traces_without_a_gpu(name, values, gated, monkeypatch, fresh_state):
    def function(x, value):
        return video_sparse_attention(x, x, x, grid=GRID, prefix=70, gate=x if gated else None, **{name: value})

    anywhere = Support(backward=True)
    ours = [replace(each, name="meta", images=None, supports=anywhere) for each in registry().named("vsa.sm90")]
    monkeypatch.setattr(registry(), "implementations", [*ours, *registry().named("reference")])
    torch.compiler.reset()
    counter, x = CompileCounterWithBackend("aot_eager"), torch.empty(2, 370, 2, 64, device="meta", requires_grad=True)
    compiled = torch.compile(function, fullgraph=True, backend=counter)
    for value in values:
        assert torch.autograd.grad(compiled(x, value).sum(), x)[0].shape == x.shape
    assert counter.frame_count <= 2
