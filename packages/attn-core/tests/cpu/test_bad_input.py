"""Each error names the argument, its value and what is accepted."""

import pytest
import torch

from attn_core import UnsupportedError, attention, block_sparse_attention


def tokens(length=128, heads=4, dim=16, batch=1, **options):
    return torch.ones(batch, length, heads, dim, **options)


def ints(*shape, **options):
    return torch.zeros(shape, dtype=torch.int32, **options)


def valid():
    return {"q": tokens(), "k": tokens(), "v": tokens()}


SHARED = [
    ({"q": [1.0]}, "q has type list; it takes a torch.Tensor"),
    ({"v": None}, "v has type NoneType"),
    ({"q": tokens(dtype=torch.int64)}, "q has dtype int64; it takes bfloat16, float16, float32 or float64"),
    ({"k": tokens(dtype=torch.float16)}, "k has dtype float16; it takes float32"),
    ({"v": tokens(device="meta")}, "v is on device meta; it must be on q's device, cpu"),
    ({"q": tokens()[0]}, r"q has shape \(128, 4, 16\); it takes 4 dimensions"),
    ({"k": tokens(dim=32)[..., ::2]}, r"k has strides \(16384, 128, 32, 2\); its last stride must be 1"),
    ({"k": tokens(dim=8)}, r"k has shape \(1, 128, 4, 8\); it takes q's batch and head_dim"),
    ({"k": tokens(batch=2)}, r"k has shape \(2, 128, 4, 16\)"),
    ({"v": tokens(length=64)}, r"v has shape \(1, 64, 4, 16\); it takes k's"),
    ({"k": tokens(heads=3), "v": tokens(heads=3)}, "k and v have 3 heads; that must divide q's 4"),
    ({"q": tokens(dim=0)}, "head_dim must be at least 1"),
    ({"scale": "1"}, "scale is '1'; it takes a number"),
    ({"scale": 0}, "scale is 0; it takes a finite number above 0"),
    ({"scale": float("nan")}, "scale is nan"),
    ({"return_lse": 0}, "return_lse is 0; it takes True or False"),
    ({"backend": "fastest"}, "backend is 'fastest'; the installed backends are .*reference"),
    ({"backend": ["reference"]}, r"backend is \['reference'\]; it takes a backend's name"),
]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *SHARED,
        ({"v": tokens(dim=8)}, r"v has shape \(1, 128, 4, 8\); it takes k's, \[1, 128, 4, 16\]"),
        ({"block_size": 48}, "block_size is 48; it takes 64, 128 or 256"),
        ({"block_size": 64.0}, "block_size is 64.0"),
        ({"indices": torch.zeros(1, 4, 2, 1)}, "indices has dtype float32; it takes int32 or int64"),
        ({"indices": ints(1, 4, 3, 1)}, r"indices has shape \(1, 4, 3, 1\); it takes .* \[1, 4, 2, M\]"),
        ({"indices": ints(4, 2, 1)}, r"indices has shape \(4, 2, 1\)"),
        ({"indices": ints(1, 4, 2, 1, device="meta")}, "indices is on device meta"),
        ({"counts": ints(1, 4)}, r"counts has shape \(1, 4\); it takes .* \(1, 4, 2\)"),
        ({"counts": 1}, "counts has type int"),
        ({"block_lengths": ints(3)}, r"block_lengths has shape \(3,\); it takes .* \(2,\)"),
    ],
)
def test_block_sparse_attention(change, message):
    arguments = {**valid(), "indices": ints(1, 4, 2, 1)}
    block_sparse_attention(**arguments)  # a remembered good call must not let a bad one through
    with pytest.raises((TypeError, ValueError), match=message):
        block_sparse_attention(**{**arguments, **change})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *SHARED,
        ({"causal": "yes"}, "causal is 'yes'"),
        ({"window": 4}, r"window is 4; it takes \(left, right\)"),
        ({"window": (4, -2)}, r"window is \(4, -2\)"),
        ({"mask": torch.ones(128, 128)}, "mask has dtype float32; it takes bool"),
        ({"mask": torch.ones(2, 128, 128, dtype=torch.bool)}, r"mask has shape \(2, 128, 128\); it must broadcast"),
    ],
)
def test_attention(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attention(**{**valid(), **change})


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ({"indices": torch.tensor([[0, -1], [1, 2]])}, r"indices\[0, 0, 1, 1\] is 2; it takes -1 to 1"),
        ({"indices": torch.tensor([[0, 9], [-1, 0]]), "counts": torch.tensor([1, 2])}, r"indices\[0, 0, 1, 0\] is -1"),
        ({"indices": ints(2, 2), "counts": torch.tensor([1, 3])}, r"counts\[0, 0, 1\] is 3; it takes 0 to 2"),
        (
            {"indices": ints(2, 2), "block_lengths": torch.tensor([64, 65])},
            r"block_lengths\[1\] is 65; it takes 0 to 64",
        ),
    ],
)
def test_contents_are_checked_on_request(lists, message, monkeypatch):
    x = tokens(heads=1)
    lists = {name: value if name == "block_lengths" else value[None, None] for name, value in lists.items()}
    assert block_sparse_attention(x, x, x, **lists).isfinite().all()
    monkeypatch.setenv("ATTN_CHECK", "1")
    with pytest.raises(ValueError, match=message):
        block_sparse_attention(x, x, x, **lists)


@pytest.mark.parametrize("name", ["ATTN_CHECK", "ATTN_AOT_ONLY", "ATTN_BACKEND"])
def test_a_malformed_setting_names_itself(name, monkeypatch):
    monkeypatch.setenv(name, "maybe")
    with pytest.raises(UnsupportedError if name == "ATTN_BACKEND" else ValueError, match=f"{name} is 'maybe'"):
        block_sparse_attention(**valid(), indices=ints(1, 4, 2, 1))


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "heads", "width"),
    [(0, 64, 64, 2, 1), (1, 0, 64, 2, 1), (1, 64, 0, 2, 1), (1, 64, 64, 0, 1), (1, 64, 64, 2, 0)],
)
def test_empty_tensors_give_empty_or_zero_results(batch, queries, keys, heads, width):
    q, k = (tokens(length, heads, batch=batch, requires_grad=True) for length in (queries, keys))
    results = [block_sparse_attention(q, k, k, ints(batch, heads, queries // 64, width), return_lse=True)]
    results += [attention(q, k, k, return_lse=True)] * width
    for out, lse in results:
        assert torch.equal(out, torch.zeros_like(q))
        assert torch.equal(lse, torch.full(q.shape[:3], -torch.inf))
        grad_q, grad_k = torch.autograd.grad(out.sum(), (q, k))
        assert torch.equal(grad_q, torch.zeros_like(q))
        assert torch.equal(grad_k, torch.zeros_like(k))


def test_second_derivatives_are_refused():
    q = tokens(requires_grad=True)
    (grad,) = torch.autograd.grad(attention(q, q, q).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        grad.sum().backward()
