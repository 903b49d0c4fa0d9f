"""FastVideo's interface against dense attention under a mask, and against our own op."""

import math

import libraries
import pytest
import torch

from attn_vsa import video_sparse_attention
from attn_vsa.compat import fastvideo_kernel as fv
from attn_vsa.compat.fastvideo_kernel import block_sparse_attn_256 as large
from attn_vsa.compat.fastvideo_kernel import block_sparse_attn_bwd_sm100a as backward
from attn_vsa.compat.fastvideo_kernel import block_sparse_attn_sm100a as forward
from attn_vsa.compat.fastvideo_kernel.triton_kernels import fused_compress_topk, index

GRID = (5, 6, 10)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def normal(*shape, count=3):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for _ in range(count)]


def dense(q, k, v, block_map, sizes, size):
    visible = (
        block_map.repeat_interleave(size, 2).repeat_interleave(size, 3)
        & (torch.arange(size) < sizes[:, None]).flatten()
    )
    scores = (q @ k.mT / math.sqrt(q.shape[3])).masked_fill(~visible, -torch.inf)
    weights = scores.where(visible.any(3, keepdim=True), 0).softmax(3) * visible
    return weights @ v, (scores.logsumexp(3) / math.log(2)).float().detach()


def problem(size):
    (q,), (k, v) = normal(1, 2, 2 * size, 8, count=1), normal(1, 2, 3 * size, 8, count=2)
    block_map = torch.tensor([[[[1, 0, 1], [0, 0, 0]], [[1, 1, 0], [0, 1, 1]]]]).bool()
    return q, k, v, block_map, torch.tensor([0, size, 5])


def assert_same(got, expected, inputs):
    grad = torch.randn_like(expected)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(torch.autograd.grad(got, inputs, grad), torch.autograd.grad(expected, inputs, grad))


def bshd(function):
    def call(q, k, v, *rest):
        out, lse = function(*(x.transpose(1, 2) for x in (q, k, v)), *rest)
        return out.transpose(1, 2).contiguous(), lse

    return call


def with_lists(function):
    return lambda q, k, v, block_map, sizes: function(q, k, v, *index.map_to_index(block_map), sizes)


@pytest.mark.parametrize(
    ("function", "size"),
    [
        (fv.block_sparse_attn, 64),
        (lambda q, k, v, block_map, sizes: fv.block_sparse_attn(q, k, v, block_map[0].float(), sizes), 64),
        (with_lists(fv.block_sparse_attn_from_indices), 64),
        (with_lists(forward.block_sparse_attn_sm100a), 128),
        (large.block_sparse_attn_128, 128),
        (large.block_sparse_attn_256, 256),
        (bshd(large.block_sparse_attn_128_bshd), 128),
        (bshd(large.block_sparse_attn_256_bshd), 256),
    ],
)
def test_the_fine_stage_and_its_base_two_lse(function, size):
    arguments = problem(size)
    (out, lse), (expected, expected_lse) = function(*arguments), dense(*arguments, size)
    assert out.is_contiguous()
    torch.testing.assert_close(lse, expected_lse)
    assert_same(out, expected, arguments[:3])


def test_the_blackwell_names():
    q, k, v, block_map, sizes = problem(64)
    lists = index.map_to_index(block_map)
    out, lse = dense(q, k, v, block_map, sizes, 64)
    grad = torch.randn_like(out)
    expected = torch.autograd.grad(out, (q, k, v), grad)
    with torch.no_grad():
        torch.testing.assert_close(
            backward.block_sparse_attn_backward_sm100a(grad, q, k, v, out, lse, *lists, sizes), expected
        )
        torch.testing.assert_close(
            backward.block_sparse_attn_backward_sm100a(grad, q, k, v, None, None, *lists, sizes), expected
        )
        inverted = index.invert_indices(*lists, 3)
        got = backward.block_sparse_attn_backward_sm100a_from_k2q(grad, q, k, v, out, lse, *inverted, sizes)
    torch.testing.assert_close(got, expected)
    assert forward.block_sparse_attn_sm100a(q, k, v, *lists, sizes, need_lse=False)[1] is None
    assert not forward.is_supported(k, sizes)


@pytest.mark.parametrize(
    ("tile", "block_size"), [((4, 4, 4), 64), ((4, 4, 4), 4), ((2, 8, 8), (2, 8, 8)), ((4, 8, 8), 256)]
)
@pytest.mark.parametrize("gated", [True, False])
def test_the_whole_op_through_the_metadata(tile, block_size, gated):
    meta = fv.build_vsa_metadata(GRID, tile, "cpu")
    sizes, slots = meta["variable_block_sizes"], meta["non_pad_index"][meta["reverse_tile_partition_indices"]]
    inputs = normal(1, 300, 2, 8, count=4 if gated else 3)
    tiled = [x.new_zeros(1, len(sizes) * meta["max_block_size"], 2, 8).index_copy(1, slots, x) for x in inputs]
    gate = inputs[3] if gated else torch.ones_like(inputs[0])
    expected = video_sparse_attention(*inputs[:3], grid=GRID, tile=tile, topk=2, gate=gate)

    out = fv.video_sparse_attn_bshd(*tiled[:3], sizes, sizes, 2, block_size, *tiled[3:])
    heads_first = [x.transpose(1, 2) for x in tiled]
    torch.testing.assert_close(
        fv.video_sparse_attn(*heads_first[:3], sizes, sizes, 2, block_size, *heads_first[3:]), out.transpose(1, 2)
    )
    assert_same(out[:, slots], expected, inputs)


def test_the_metadata():
    meta = fv.build_vsa_metadata(GRID, device="cpu")
    order, sizes = (
        fv.get_tile_partition_indices(GRID, (4, 4, 4), "cpu"),
        fv.construct_variable_block_sizes(GRID, (2, 2, 3), "cpu"),
    )
    slots = fv.get_non_pad_index(sizes, 64)[fv.get_reverse_tile_partition_indices(GRID, (4, 4, 4), "cpu")]
    assert slots[[0, 4, 10, 59, 60, 299]].tolist() == [0, 64, 4, 323, 16, 707]
    assert order[:6].tolist() == [0, 1, 2, 3, 10, 11]
    assert (meta["num_tiles"], meta["max_block_size"], sizes.dtype) == ((2, 2, 3), 64, torch.int32)


def test_lists_and_maps():
    block_map = torch.tensor([[[[0, 1, 1], [0, 0, 0], [1, 0, 1]]]]).bool()
    lists, counts = index.map_to_index(block_map)
    assert (lists[0, 0].tolist(), counts[0, 0].tolist()) == ([[1, 2, -1], [-1, -1, -1], [0, 2, -1]], [2, 0, 2])
    assert torch.equal(index.topk_index_to_map(lists, 3), block_map)
    inverted, counts = index.invert_indices(lists.abs(), counts, 3)
    assert (inverted[0, 0].tolist(), counts[0, 0].tolist()) == ([[2, -1, -1], [0, -1, -1], [0, 2, -1]], [1, 1, 2])


def test_means_and_exact_topk():
    x = torch.tensor([1.0, 3, 5, 0]).view(1, 1, 4, 1)
    assert fused_compress_topk.fused_block_mean(x, torch.tensor([2, 1]), 2).flatten().tolist() == [2, 5]
    assert fused_compress_topk.fused_topk_mask(torch.zeros(1, 1, 1, 4), 2).flatten().tolist() == [
        True,
        True,
        False,
        False,
    ]


@pytest.mark.parametrize("ragged_queries", [True, False])
def test_varlen_equals_separate_sequences(ragged_queries):
    q_sizes = [[40, 64], [], [64, 7]] if ragged_queries else [[64, 40], [], [64, 7]]
    k_sizes, cut_k_sizes = [[64, 10, 64], [3], [0, 20]], [[64, 10, 30], [3], [0, 20]]
    (q,), (k, v) = normal(175, 2, 8, count=1), normal(127, 2, 8, count=2)
    lists = [torch.tensor([[0, 2, 3], [1, 2, 0]]), torch.zeros(0, 1).long(), torch.tensor([[1, -1], [0, 1]])]
    counts = [torch.tensor([3, 2]), torch.zeros(0).long(), torch.tensor([2, 2])]
    out = fv.block_sparse_attn_varlen(
        *(q, k, v, torch.tensor([0, 104, 104, 175]), torch.tensor([0, 104, 107, 127])),
        [each.expand(1, 2, -1, -1) for each in lists],
        [each.expand(1, 2, -1) for each in counts],
        [torch.tensor(each) for each in k_sizes],
        [torch.tensor(each) for each in q_sizes] if ragged_queries else None,
    )

    def blocks(x, sizes):
        pieces = iter(x.transpose(0, 1).split([size for each in sizes for size in each], dim=1))
        return [[next(pieces) for _ in each] for each in sizes]

    expected = []
    for queries, keys, values, listed in zip(
        blocks(q, q_sizes),
        blocks(k, cut_k_sizes),
        blocks(v, cut_k_sizes),
        [[[0, 2], [1, 2]], [], [[1], [0, 1]]],
        strict=True,
    ):
        for rows, chosen in zip(queries, listed, strict=True):
            seen = (torch.cat([x[n] for n in chosen], dim=1) for x in (keys, values))
            expected.append(torch.nn.functional.scaled_dot_product_attention(rows, *seen))
    assert_same(out, torch.cat(expected, dim=1).transpose(0, 1), (q, k, v))


X, SIZES = torch.zeros(1, 2, 128, 8), torch.tensor([64, 64])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: fv.video_sparse_attn(X, X[:, :1], X[:, :1], SIZES, SIZES, 1),
            "k and v have 1 heads; they must have q's 2",
        ),
        (lambda: fv.video_sparse_attn(X, X, X[:, :, :64], SIZES, SIZES, 1), r"v has shape .*\[B, S, H, D\]"),
        (
            lambda: fv.video_sparse_attn(X[:, :, :100], X, X, SIZES, SIZES, 1),
            "q_variable_block_sizes has 2 entries for 100",
        ),
        (lambda: fv.video_sparse_attn(X, X, X, SIZES[:1], SIZES, 1), "variable_block_sizes has 1 entries for 128"),
        (lambda: fv.video_sparse_attn(X, X, X, SIZES, SIZES, 0), "topk is 0"),
        (lambda: fv.video_sparse_attn(X, X, X, SIZES, SIZES, 1, 3), "block_size is .* of volume 27"),
        (lambda: fv.video_sparse_attn(X, X, X, SIZES, SIZES, 1, 64, X[:, :1]), "compress_attn_weight has shape"),
        (lambda: fv.block_sparse_attn(X, X, X, torch.ones(1, 2, 2, 3), SIZES), "block_map has shape .* each of the 2"),
        (lambda: fv.build_vsa_metadata(GRID, (2, 2, 2), "cpu"), "tile_size is .* of volume 8"),
        (lambda: fv.construct_variable_block_sizes(GRID, (1, 1, 1), "cpu"), r"num_tiles is \(1, 1, 1\)"),
        (lambda: fv.block_sparse_attn_varlen(X[0], X[0], X[0], SIZES, SIZES, [], [], []), "q2k_idx_list has 0 entries"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


BESIDE_FASTVIDEO = """
import importlib.metadata, importlib.util, multiprocessing, sys
from unittest import mock
import torch
from libraries import hollow, stub


def run_its_backend():
    hollow("fastvideo", "fastvideo.attention", "fastvideo.attention.backends")
    stub("fastvideo_kernel._C", "fastvideo.distributed", "fastvideo.logger")
    with mock.patch("triton.runtime.driver"), mock.patch("triton.autotune", lambda *_, **__: lambda kernel: kernel):
        from fastvideo.attention.backends import video_sparse_attn as theirs
    from attn_vsa import video_sparse_attention
    from fastvideo_kernel import block_sparse_attn_sm100a as blackwell

    torch.manual_seed(0)
    q, k, v, gate = torch.randn(4, 1, 5 * 6 * 9, 2, 64)
    plan = theirs.VideoSparseAttentionMetadataBuilder().build(0, (5, 6, 9), (1, 1, 1), 0.5, q.device, False)
    layer = theirs.VideoSparseAttentionImpl(2, 64, False, 0.125)
    out = layer.postprocess_output(layer.forward(*(layer.preprocess_qkv(x, plan) for x in (q, k, v, gate)), plan), plan)
    torch.testing.assert_close(out, video_sparse_attention(q, k, v, gate=gate, grid=(5, 6, 9), sparsity=0.5))

    x, everything = q[:, :256].transpose(1, 2), torch.ones(1, 2, 4, 4, dtype=torch.bool)
    out, _ = blackwell.block_sparse_attn_sm100a_from_mask(x, x, x, everything, torch.full((4,), 64).int())
    torch.testing.assert_close(out, torch.nn.functional.scaled_dot_product_attention(x, x, x))
    assert blackwell._HAS_VSA_SM100A
    assert importlib.util.find_spec("fastvideo_kernel.ops") and importlib.metadata.version("fastvideo-kernel")
    print(getattr(getattr(sys.modules["fastvideo_kernel"], "sliding_tile_attention", None), "__module__", None))


if __name__ == "__main__":
    from attn_vsa.compat.fastvideo_kernel import install

    install()
    worker = multiprocessing.get_context("spawn").Process(target=run_its_backend)
    worker.start()
    worker.join()
    sys.exit(worker.exitcode)
"""


@pytest.mark.parametrize(("beside", "others"), [((), "None"), (("fastvideo-kernel",), "fastvideo_kernel.ops")])
def test_fastvideos_backend_in_a_spawned_worker(tmp_path, beside, others):
    (tmp_path / "program.py").write_text(BESIDE_FASTVIDEO)
    assert libraries.run(tmp_path / "program.py", "fastvideo", *beside).split()[-1] == others
