"""The references against PyTorch's own attention, FlexAttention and finite differences, on drawn inputs."""

import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import AuxRequest, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from attn_core import attention, block_sparse_attention

quick = settings(max_examples=30, deadline=None, derandomize=True, database=None)
lengths = st.integers(1, 200)
head_counts = st.sampled_from([(1, 1), (2, 2), (4, 2), (3, 1)])


def draw_qkv(queries, keys, heads, batch=2, dim=8):
    torch.manual_seed(queries * 1000 + keys)
    shapes = [(queries, heads[0]), (keys, heads[1]), (keys, heads[1])]
    return [torch.randn(batch, *shape, dim, dtype=torch.float64, requires_grad=True) for shape in shapes]


def sdpa(q, k, v, mask):
    return scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), mask, enable_gqa=True).transpose(1, 2)


def assert_same_with_gradients(out, expected, qkv):
    grad = torch.randn_like(out)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(torch.autograd.grad(out, qkv, grad), torch.autograd.grad(expected, qkv, grad))


@quick
@given(lengths, lengths, head_counts, st.sampled_from([64, 128]), st.integers(1, 4))
def test_block_sparse_equals_sdpa(queries, keys, heads, size, width):
    qkv = draw_qkv(queries, keys, heads)
    q_blocks, k_blocks = -(-queries // size), -(-keys // size)
    indices = (torch.rand(2, heads[0], q_blocks, k_blocks + 3).argsort() - 1)[..., :width]
    counts, block_lengths = torch.randint(width + 1, indices.shape[:3]), torch.randint(size + 1, (k_blocks,))

    mask = torch.zeros(2, heads[0], queries, keys, dtype=torch.bool)
    for b, h, n in torch.ones_like(counts).nonzero().tolist():
        for block in indices[b, h, n, : counts[b, h, n]].tolist():
            if 0 <= block < k_blocks:
                mask[b, h, n * size : (n + 1) * size, block * size : block * size + block_lengths[block]] = True
    out = block_sparse_attention(*qkv, indices, counts, block_size=size, block_lengths=block_lengths)
    assert_same_with_gradients(out, sdpa(*qkv, mask), qkv)


@quick
@given(lengths, st.integers(0, 50), head_counts)
def test_causal_equals_sdpa_aligned_at_the_end(queries, more_keys, heads):
    qkv = draw_qkv(queries, queries + more_keys, heads)
    expected = sdpa(*qkv, causal_lower_right(queries, queries + more_keys))
    assert_same_with_gradients(attention(*qkv, causal=True), expected, qkv)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize(
    ("window", "causal", "low", "high"),
    [
        ((3, 2), False, -3, 2),
        ((3, 2), True, -3, 0),
        ((-1, 0), False, -99, 0),
        ((0, None), False, 0, 99),
        ((0, 0), False, 0, 0),
    ],
)
def test_windows_and_lse_equal_flex_attention(window, causal, low, high):
    q, k, v = (x.detach().float() for x in draw_qkv(20, 31, (2, 2)))

    def hide(score, batch, head, i, j):
        return torch.where((j - i - 11 >= low) & (j - i - 11 <= high), score, -torch.inf)

    expected, aux = flex_attention(*(x.transpose(1, 2) for x in (q, k, v)), hide, return_aux=AuxRequest(lse=True))
    out, lse = attention(q, k, v, window=window, causal=causal, return_lse=True)
    torch.testing.assert_close(out, expected.transpose(1, 2))
    torch.testing.assert_close(lse, aux.lse.transpose(1, 2))


def test_block_sparse_lse_is_the_natural_log_and_minus_infinity_when_blind():
    q, k, v = draw_qkv(128, 128, (1, 1), batch=1)
    out, lse = block_sparse_attention(q, k, v, torch.tensor([[[[1], [-1]]]]), scale=0.5, return_lse=True)
    torch.testing.assert_close(lse[0, :64, 0], (0.5 * q[0, :64, 0] @ k[0, 64:, 0].T).logsumexp(1).float())
    assert (lse[0, 64:] == -torch.inf).all()
    assert not out[0, 64:].any()
    assert not lse.requires_grad


def test_gradients_equal_finite_differences():
    qkv = draw_qkv(70, 67, (2, 1), batch=1, dim=2)
    indices = torch.tensor([[[[0, 1], [1, 1]], [[1, -1], [0, 5]]]])
    assert torch.autograd.gradcheck(lambda *x: block_sparse_attention(*x, indices), qkv, fast_mode=True)
    assert torch.autograd.gradcheck(lambda *x: attention(*x, window=(5, 1)), qkv, fast_mode=True)


def test_results_do_not_depend_on_the_chunk_size(monkeypatch):
    qkv = draw_qkv(150, 140, (4, 2))
    indices, mask = torch.randint(3, (2, 4, 3, 2)), torch.rand(150, 140) < 0.5
    calls = (lambda: block_sparse_attention(*qkv, indices), lambda: attention(*qkv, causal=True, mask=mask))
    for call in calls:
        whole = call()
        with monkeypatch.context() as patch:
            patch.setattr("attn_core._ops.softmax.CHUNK_ELEMENTS", 5000)
            chunked = call()
            gradients = torch.autograd.grad(chunked.square().sum(), qkv)
        torch.testing.assert_close((chunked, gradients), (whole, torch.autograd.grad(whole.square().sum(), qkv)))


MEMORY_PROGRAM = """
import resource, torch, attn_core
q = torch.randn(1, 16384, 1, 8, requires_grad=True)
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
before = peak()
attn_core.attention(q, q, q).sum().backward()
attn_core.block_sparse_attention(q, q, q, torch.arange(256).expand(1, 1, 256, 256)).sum().backward()
print((peak() - before) // 1024)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak in Linux's unit")
def test_memory_stays_far_below_one_score_matrix():
    score_matrix_mib = 16384**2 * 4 // 2**20
    assert int(subprocess.check_output([sys.executable, "-c", MEMORY_PROGRAM])) < score_matrix_mib / 3
