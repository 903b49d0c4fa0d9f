"""The other libraries' interfaces against SDPA, on the CPU and on a GPU."""

from functools import partial

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from attn_sm120_fwd.compat import flash_attn, flash_attn_cute, magi


@pytest.fixture(autouse=True, params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    with torch.device(request.param):
        yield


def normal(*shape):
    return torch.randn(shape).half()


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def check(got, q, k, v, visible):
    """All are of one sequence."""
    by_head = (x.float().transpose(0, 1) for x in (q, k, v))
    expected = scaled_dot_product_attention(*by_head, attn_mask=visible, enable_gqa=True).transpose(0, 1)
    torch.testing.assert_close(got.float(), expected * visible.any(1)[:, None, None], rtol=0, atol=4e-3)


def lower_right(queries, keys):
    return torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)


def test_a_window_that_is_open_to_the_left_is_causal_and_each_library_has_its_own_empty_lse():
    q, (k, v) = normal(2, 40, 4, 64), normal(2, 2, 30, 2, 64)
    out, lse, _ = flash_attn.flash_attn_func(q, k, v, window_size=(-7, 0), return_attn_probs=True)
    cute_out, cute_lse = flash_attn_cute.flash_attn_func(q, k, v, window_size=(-1, 0), return_lse=True)
    check(out[1], q[1], k[1], v[1], lower_right(40, 30))
    assert torch.equal(out, cute_out)
    assert (lse[..., :10] == torch.inf).all()
    assert (cute_lse[..., :10] == -torch.inf).all()
    exact = (q[1, -1, 3].float() @ k[1, :, 1].float().T / 8).logsumexp(0)
    torch.testing.assert_close((lse[1, 3, -1], cute_lse[1, 3, -1]), (exact, exact), rtol=0, atol=1e-3)
    assert flash_attn_cute.flash_attn_func(q, k, v)[1] is None


def test_varlen_packed_and_paged():
    q, (k, v), q_ends, k_ends = normal(12, 4, 72), normal(2, 40, 1, 72), ints(0, 5, 12), ints(0, 25, 40)
    pages = [x.view(8, 5, 1, 72) for x in (k, v)]
    table = ints([0, 1, 2, 3, 4], [5, 6, 7, -1, -1])
    out, lse, _ = flash_attn.flash_attn_varlen_func(q, k, v, q_ends, k_ends, 7, 25, causal=True, return_attn_probs=True)
    assert lse.shape == (4, 12)
    for got in (
        out,
        flash_attn.flash_attn_varlen_func(q, *pages, q_ends, k_ends, 7, 25, causal=True, block_table=table),
        flash_attn_cute.flash_attn_varlen_func(
            q, *pages, cu_seqlens_q=q_ends, seqused_k=ints(25, 15), page_table=table, causal=True
        )[0],
    ):
        check(got, q, k, v, torch.block_diag(lower_right(5, 25), lower_right(7, 15)))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("form", ["plain", "rows", "paged"])
def test_the_cache_is_appended_to_with_rotation(form, interleaved):
    q, (k, v), (k_old, v_old) = normal(2, 3, 4, 64), normal(2, 2, 3, 2, 64), normal(2, 2, 20, 2, 64)
    angles, stored, padding = torch.randn(20, 16), ints(17, 4), ints(2, 0)
    caches = [
        x.clone() if form == "plain" else x.flip(0) if form == "rows" else x.clone().view(8, 5, 2, 64)
        for x in (k_old, v_old)
    ]
    options = {
        "plain": {},
        "rows": {"cache_batch_idx": ints(1, 0)},
        "paged": {"block_table": torch.arange(8).int().view(2, 4)},
    }
    out = flash_attn.flash_attn_with_kvcache(
        q,
        *caches,
        k,
        v,
        angles.cos(),
        angles.sin(),
        stored,
        cache_leftpad=padding,
        causal=True,
        rotary_interleaved=interleaved,
        **options[form],
    )

    def turned(x, start):
        first, second = (slice(0, 32, 2), slice(1, 32, 2)) if interleaved else (slice(16), slice(16, 32))
        pairs = (
            torch.complex(x[..., first].float(), x[..., second].float()) * (1j * angles[start : start + 3, None]).exp()
        )
        x = x.clone()
        x[..., first], x[..., second] = pairs.real, pairs.imag
        return x

    for b, (start, first) in enumerate(zip(stored.tolist(), padding.tolist(), strict=True)):
        k_old[b, start : start + 3], v_old[b, start : start + 3] = turned(k[b], start), v[b]
        used = slice(first, start + 3)
        check(out[b], turned(q[b], start), k_old[b, used], v_old[b, used], lower_right(3, start + 3 - first))
    torch.testing.assert_close([x.flip(0) if form == "rows" else x.view(2, 20, 2, 64) for x in caches], [k_old, v_old])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cache_seqlens": [3, 60]}, "before 8 new tokens in a cache of 64"),
        ({"cache_seqlens": [3, -1]}, "cache_seqlens"),
        ({"cache_batch_idx": [0, 2]}, r"cache_batch_idx\[1\] is 2"),
        ({"cache_batch_idx": [0, -1]}, r"cache_batch_idx\[1\] is -1"),
        ({"block_table": [[0], [2]]}, r"block_table\[1, 0\] is 2"),
    ],
)
def test_tokens_that_would_be_lost_raise_on_the_host_and_give_nan_on_a_device(changes, message):
    caches, new = torch.zeros(2, 2, 64, 1, 64).half(), torch.ones(2, 8, 1, 64).half()
    options = {name: ints(*values) for name, values in {"cache_seqlens": [3, 3], **changes}.items()}
    if caches.is_cuda:
        out = flash_attn.flash_attn_with_kvcache(new, *caches, new, new, **options)
        assert out[0].isfinite().all()
        assert out[1].isnan().all()
    else:
        with pytest.raises(ValueError, match=message):
            flash_attn.flash_attn_with_kvcache(new, *caches, new, new, **options)
    assert caches.sum() == caches[:, 0, 3:11].sum() == 1024 * caches.is_cuda
    with pytest.raises(ValueError, match="is 60; it takes 0 to 56"):
        flash_attn.flash_attn_with_kvcache(new, *caches, new, new, cache_seqlens=60)


@pytest.mark.parametrize("steps", [[6, 4, 3, 6, 1], [6, 4, 0, 0, 0, 6]], ids=["fast", "hybrid"])
def test_locate_anythings_steps(steps):
    """Each number is the tokens that a multi-token step accepts, and 0 an autoregressive step."""
    committed, cached = 700, 0
    keys, values = normal(2, 800, 2, 128)
    for accepted in steps:
        block, new = 6 * bool(accepted), committed - cached
        q, k, v = normal(new + block, 16, 128), keys[: committed + block], values[: committed + block]
        rows = (
            [[0, new, 0, committed, 1]]
            if not cached or not block
            else [[i, i + 1, 0, cached + i + 1, 0] for i in range(new)]
        )
        rows += [[new, new + 6, 0, committed - 1, 0], [new, new + 6, committed, committed + 6, 0]] if block else []
        table, visible = ints(*rows), lower_right(len(q), len(k))
        if block:
            visible[new:], visible[new:, committed - 1] = True, False
        out, meta = magi.flex_flash_attn_func(
            q,
            k,
            v,
            q_ranges=table[:, :2].contiguous(),
            k_ranges=table[:, 2:4].contiguous(),
            attn_type_map=table[:, 4].contiguous(),
            softmax_scale=128**-0.5,
            softcap=0.0,
            deterministic=False,
        )
        check(out.view(len(q), -1).view(q.shape), q, k, v, visible)
        assert meta.lse.shape == (len(q), 16)
        cached, committed = committed, committed + max(accepted, 1)


def test_magis_sinks_and_indices():
    q, (k, v), sink, ranges = normal(5, 4, 64), normal(2, 9, 2, 64), torch.randn(3, 4), (ints([1, 5]), ints([0, 9]))
    plain, lse = magi.ffa_fa4_func(q, k, v, *ranges)
    total = torch.cat([lse[:, None], sink.expand(5, 3, 4)], 1).logsumexp(1)
    for options in ({"sink": sink}, {"sink": sink.expand(5, 3, 4), "sink_layout": "ssh"}):
        out, meta = magi.flex_flash_attn_func(q, k, v, *ranges, **options)
        torch.testing.assert_close(
            (out.float(), meta.lse), (plain * (lse - total).exp()[..., None], total), rtol=0, atol=4e-3
        )
    tokens = ints([7, 2], [0, 8])  # for each KV head
    rows = torch.nn.functional.pad(tokens * 2 + ints([0], [1]), (0, 1), value=-1)
    out, _ = magi.flex_flash_attn_func(q, k, v, index_attn_indices=rows.expand(5, 2, 3))
    for head, own in enumerate(tokens):
        group, visible = slice(2 * head, 2 * head + 2), torch.isin(torch.arange(9), own).expand(5, 9)
        check(out[:, group], q[:, group], k[:, head, None], v[:, head, None], visible)


def test_what_is_not_implemented_is_refused():
    q = normal(1, 2, 1, 64)
    with pytest.raises(ValueError, match="mask_mod is a function; it takes only None here"):
        flash_attn_cute.flash_attn_func(q, q, q, mask_mod=lambda: None)
    with pytest.raises(ValueError, match="return_max_logits is True"):
        magi.flex_flash_attn_func(q[0], q[0], q[0], ints([0, 2]), ints([0, 2]), return_max_logits=True)


def test_packed_tensors_and_a_window_as_a_tensor():
    qkv, ends, window = normal(1, 9, 3, 2, 64), ints(0, 9), torch.tensor([2, 0])
    visible = lower_right(9, 9).triu(-2)
    for out in (
        flash_attn.flash_attn_qkvpacked_func(qkv, window_size=window)[0],
        flash_attn.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], window_size=window.unbind())[0],
        flash_attn.flash_attn_varlen_qkvpacked_func(qkv[0], ends, 9, window_size=window),
        flash_attn.flash_attn_varlen_kvpacked_func(qkv[0, :, 0], qkv[0, :, 1:], ends, ends, 9, 9, window_size=window),
    ):
        check(out, *qkv[0].unbind(1), visible)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_deterministic_gradients_repeat(reentrant):
    qkv = normal(1, 700, 3, 2, 64).requires_grad_()

    def gradient(**options):
        call = partial(flash_attn.flash_attn_qkvpacked_func, causal=True, **options)
        qkv.grad = None
        (call(qkv) if reentrant is None else checkpoint(call, qkv, use_reentrant=reentrant)).square().sum().backward()
        return qkv.grad

    assert torch.equal(gradient(deterministic=True), gradient(deterministic=True))
    torch.testing.assert_close(gradient(deterministic=True), gradient(), rtol=0, atol=4e-2)
    assert not torch.are_deterministic_algorithms_enabled()
