import pytest
import torch

from attn_sparse_mla_v4 import IndexKeys, allocate_cache, read_cache, write_cache
from attn_sparse_mla_v4.compat import deep_gemm

HEADS, PAGE, COUNT = 4, 8, 24
LAYOUTS = pytest.mark.parametrize("layout", ["index-fp8", "index-mxfp4"])


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def quantised(count, page, layout):
    """A cache, its codes and scales as lists, and the rows that they stand for."""
    cache, slots = allocate_cache(count // page, page, layout), torch.arange(count)
    write_cache(cache, slots, torch.randn(count, 128) * torch.rand(count, 4).repeat_interleave(32, 1))
    keys = IndexKeys.from_cache(cache, ints([0]))
    return cache, keys.codes.flatten(0, 1), keys.scales.flatten(), read_cache(cache, slots).float()


def draw(lead, layout):
    """q, weights, the cache, its codes and scales, and the logits of all its rows."""
    torch.manual_seed(0)
    weights = torch.randn(torch.Size(lead).numel(), HEADS)
    _, codes, scales, queries = quantised(weights.numel(), HEADS, layout)
    cache, *kv, rows = quantised(COUNT, PAGE, layout)
    logits = torch.einsum("th,thn->tn", weights, (queries.view(-1, HEADS, 128) @ rows.T).relu())
    if layout == "index-fp8":
        return (codes.view(*lead, HEADS, 128), None), weights * scales.view(-1, HEADS), cache, tuple(kv), logits
    return (codes.view(torch.int8).view(*lead, HEADS, 64), scales.view(*lead, HEADS)), weights, cache, tuple(kv), logits


@LAYOUTS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_contiguous_keys(layout, dtype):
    q, weights, _, kv, exact = draw((3,), layout)
    starts, ends, key = ints(0, 5, 9), ints(24, 7, 9), torch.arange(COUNT)
    logits = deep_gemm.fp8_fp4_mqa_logits(q, kv, weights, starts, ends, logits_dtype=dtype)
    expected = exact.where((key >= starts[:, None]) & (key < ends[:, None]), -torch.inf)
    torch.testing.assert_close(logits, expected.to(dtype))
    assert logits.stride(0) * dtype.itemsize % 1024 == 0


def test_columns_counted_from_the_start():
    (q, _), weights, _, kv, exact = draw((2,), "index-fp8")
    logits = deep_gemm.fp8_mqa_logits(q, kv, weights, ints(3, 18), ints(9, 24), clean_logits=False, max_seqlen_k=6)
    torch.testing.assert_close(logits, torch.stack([exact[0, 3:9], exact[1, 18:]]))


@LAYOUTS
@pytest.mark.parametrize("lengths", [ints([11, 12], [0, 0]), ints(12, 0)])
def test_paged_keys(layout, lengths):
    q, weights, cache, _, exact = draw((2, 2), layout)
    plan = deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE, 132)
    assert plan.shape == (133, 2)
    arguments = cache, weights, lengths, ints([2, 0], [1, 1]), plan, 20, True
    if layout == "index-fp8":
        logits = deep_gemm.fp8_paged_mqa_logits(q[0], *arguments)
    else:
        logits = deep_gemm.fp8_fp4_paged_mqa_logits(q, *arguments)
    expected = torch.full((4, 20), -torch.inf)
    expected[:2, :8], expected[0, 8:11], expected[1, 8:12] = exact[:2, 16:], exact[0, :3], exact[1, :4]
    torch.testing.assert_close(logits, expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"clean_logits": True, "max_seqlen_k": 4}, "clean_logits is True; with a max_seqlen_k of 4 it takes False"),
        ({"logits_dtype": torch.float16}, "logits_dtype is float16; it takes float32 or bfloat16"),
        ({"kv": torch.zeros(2)}, "kv has type Tensor; it takes a pair"),
        (
            {"kv": (torch.zeros(8, 64, dtype=torch.int8), ints(*[0] * 8))},
            "codes has dtype int8; it takes float8_e4m3fn",
        ),
    ],
)
def test_bad_input(changes, message):
    q, weights, _, kv, _ = draw((1,), "index-fp8")
    good = {"q": q, "kv": kv, "weights": weights, "cu_seq_len_k_start": ints(0), "cu_seq_len_k_end": ints(1)}
    with pytest.raises((TypeError, ValueError), match=message):
        deep_gemm.fp8_fp4_mqa_logits(**{**good, **changes})
