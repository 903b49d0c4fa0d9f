"""FlashMLA's conventions on the CPU, against a row-by-row restatement of them."""

from functools import partial

import pytest
import torch

from attn_sparse_mla_v4 import allocate_cache, read_cache, write_cache
from attn_sparse_mla_v4.compat.flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata

SINK = torch.tensor([0.5, torch.inf, -torch.inf])


def restated(q, rows, scale):
    """out, max_logits and lse of one query."""
    if not len(rows):
        return torch.zeros(3, 512), torch.full((3,), -torch.inf), torch.full((3,), torch.inf)
    logits = scale * q @ rows.float().T
    lse = logits.logsumexp(1)
    return logits.softmax(1) @ rows[:, :512].float() / (1 + (SINK - lse).exp())[:, None], logits.amax(1), lse


@pytest.mark.parametrize("dim", [512, 576])
def test_prefill(dim):
    torch.manual_seed(0)
    q, kv, out = torch.randn(3, 3, dim, requires_grad=True), torch.randn(9, 1, dim), torch.empty(3, 3, 512)
    indices = torch.tensor([[[2, -1, 2, 8]], [[9, -5, 1, 1]], [[0, 3, 4, 5]]], dtype=torch.int32)
    got = flash_mla_sparse_fwd(q, kv, indices, 0.1, 512, SINK, torch.tensor([4, 2, 3], dtype=torch.int32), out=out)
    expected = [restated(each, kv[rows, 0], 0.1) for each, rows in zip(q, ([2, 2, 8], [], [0, 3, 4]), strict=True)]
    assert got[0] is out
    torch.testing.assert_close(got, [torch.stack(each) for each in zip(*expected, strict=True)])


@pytest.mark.parametrize(("layout", "dim"), [("v4", 512), ("v3.2", 576)])
def test_decode_with_a_second_pool_and_lengths_by_request(layout, dim):
    torch.manual_seed(0)
    caches, q = [allocate_cache(2, 6, layout), allocate_cache(6, 2, layout)], torch.randn(3, 2, 3, dim)
    for cache in caches:
        write_cache(cache, torch.arange(12), torch.randn(12, dim))
    indices, lengths = torch.randint(12, (2, 3, 2, 5)).int(), torch.tensor([[5, 0, 2], [1, 0, 0]]).int()
    metadata, num_splits = get_mla_metadata("ignored", also=1)
    out, lse = flash_mla_with_kvcache(
        q,
        caches[0].view(torch.float8_e4m3fn),
        None,
        None,
        512,
        metadata,
        num_splits,
        None,
        False,
        True,
        indices[0],
        SINK,
        caches[1],
        indices[1],
        *lengths,
        enable_batch_invariant=layout == "v4",
    )
    assert lse.shape == (3, 3, 2)
    for b, s in torch.cartesian_prod(torch.arange(3), torch.arange(2)):
        rows = torch.cat([read_cache(caches[i], indices[i, b, s, : lengths[i, b]]) for i in range(2)])
        torch.testing.assert_close((out[b, s], lse[b, :, s]), restated(q[b, s], rows, dim**-0.5)[::2])


def test_the_statistics_can_be_left_out():
    torch.manual_seed(0)
    q, kv, indices, cache = (
        torch.randn(2, 3, 512),
        torch.randn(4, 1, 512),
        torch.randint(4, (2, 1, 3)).int(),
        allocate_cache(1, 4),
    )
    write_cache(cache, torch.arange(4), kv[:, 0])
    prefill = partial(flash_mla_sparse_fwd, q, kv, indices, 0.1, attn_sink=SINK)
    decode = partial(flash_mla_with_kvcache, q[:, None], cache, None, None, 512, get_mla_metadata()[0], indices=indices)
    torch.testing.assert_close(prefill(return_log2_lse=False), (prefill()[0], None, None))
    assert prefill(return_log2_lse=False, indexer_topk=1)[1:] == (None, None, None)
    torch.testing.assert_close(decode(return_lse=False), (decode()[0], None))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"indices": None}, "dense decode; that is outside attn-sparse-mla-v4"),
        ({"kv_format": "V41"}, "kv_format is 'V41'"),
        ({"heads_per_group": 2}, "heads_per_group is 2, which attn-sparse-mla-v4 does not implement"),
        ({"causal": True}, "causal is True; with indices it takes False"),
        ({"is_fp8_kvcache": False}, "is_fp8_kvcache is False"),
        ({"num_splits": 3}, "num_splits is 3; it takes None"),
        ({"head_dim_v": 128}, "head_dim_v is 128; it takes 512"),
        ({"q": torch.zeros(1, 8, 512)}, r"q has shape \(1, 8, 512\); it takes \[b, s_q, h, d_qk\]"),
        ({"k_cache": torch.zeros(1, 2, 1, 512)}, "k_cache has dtype float32"),
        ({"extra_k_cache": allocate_cache(1, 2)}, "extra_indices_in_kvcache is None"),
        ({"extra_topk_length": torch.zeros(1).int()}, "extra_k_cache is None"),
    ],
)
def test_bad_input(change, message):
    arguments = {
        "q": torch.zeros(1, 1, 8, 512),
        "k_cache": allocate_cache(1, 2),
        "block_table": None,
        "cache_seqlens": None,
        "head_dim_v": 512,
        "tile_scheduler_metadata": get_mla_metadata()[0],
        "is_fp8_kvcache": True,
        "indices": torch.zeros(1, 1, 4).int(),
    }
    with pytest.raises(ValueError, match=message):
        flash_mla_with_kvcache(**arguments | change)


@pytest.mark.parametrize(
    ("layouts", "options"),
    [
        (("v4.1", "v4.1-fp4"), {"use_legacy": False}),
        (("v4.1-split", "v4.1-fp4-split"), {"use_legacy": True, "kv_format": "V41"}),
        (("v3.2-no-rope", "v3.2-no-rope"), {"kv_format": "V32_NO_ROPE"}),
    ],
)
def test_the_newer_caches_are_served_only_by_name(layouts, options):
    torch.manual_seed(0)
    (first, second), q, slots = (allocate_cache(2, 4, each) for each in layouts), torch.randn(3, 512), torch.arange(8)
    rows = []
    for cache, layout in zip((first, second), layouts, strict=True):
        write_cache(cache, slots, torch.randn(8, 512), layout=layout)
        rows.append(read_cache(cache, slots, layout=layout))
    indices = slots.int()[None, None]
    arguments = q[None, None], first, None, None, 512, get_mla_metadata()[0]
    given = {"indices": indices, "attn_sink": SINK, "extra_k_cache": second, "extra_indices_in_kvcache": indices}
    out, _ = flash_mla_with_kvcache(*arguments, **given, **options)
    torch.testing.assert_close(out[0, 0], restated(q, torch.cat(rows), 512**-0.5)[0])
    with pytest.raises(ValueError, match="rows of 528 bytes can have several layouts"):
        flash_mla_with_kvcache(*arguments, **given)
