"""A program that drives SGLang's own indexers and attention backends, as its loader leaves them, token by token."""

import sys
from functools import partial
from unittest import mock

import sglang_on_cpu as engine  # isort: skip
import torch
from by_token import assert_near, attended, index_queries, selected

from attn_sparse_mla_v4 import read_cache, write_cache

# Lengths, and the new tokens of each.
STEPS = [([2430, 5, 600], [12, 3, 7]), ([2300], [9])]


def filled(buffer, page_size, row_bytes, channels):
    """Random rows for a whole cache, and what it makes of them."""
    cache = buffer.view(torch.uint8).view(len(buffer), -1)[:, : page_size * row_bytes].unflatten(1, (page_size, 1, -1))
    slots = torch.arange(len(cache) * page_size)
    write_cache(cache, slots, torch.randn(len(slots), channels))
    return read_cache(cache, slots).float()


def slots_of_tokens(runner, batch):
    """For each token, the slots of its request up to its own."""
    counts = batch.extend_seq_lens if batch.forward_mode.is_extend() else 1
    for request, position in zip(batch.req_pool_indices.repeat_interleave(counts), batch.positions, strict=True):
        yield runner.req_to_token_pool.req_to_token[request, : position + 1].long()


def check_v4(runner, layer, recent, entries, keys, batch):
    backend, ratio, tokens = runner.attn_backend, layer.compress_ratio, len(batch.positions)
    assert layer._kernel_num_heads(tokens) == 16
    q, sink, (index_q, weights) = torch.randn(tokens, 16, 512).bfloat16(), torch.randn(16), index_queries(tokens, 64)
    if ratio == 4:
        with mock.patch.object(backend, "_forward_prepare_normal", return_value=(index_q, weights[..., None])):
            backend.forward_c4_indexer(q[:, 0], q[:, 0], layer.indexer, batch)
    out = backend.forward(q, None, None, layer.attn_mqa, batch, ratio, save_kv_cache=False, attn_sink=sink)
    for token, slots in enumerate(slots_of_tokens(runner, batch)):
        rows = [recent[runner.token_to_kv_pool.translate_loc_from_full_to_swa(slots[-128:])]]
        if ratio:
            older = slots[ratio - 1 :: ratio] // ratio
            rows.append(
                entries[older[selected(index_q[token], weights[token], keys[older], 512)] if ratio == 4 else older]
            )
        assert_near(out[token], attended(q[token].float(), torch.cat(rows), backend.softmax_scale, sink), 0.01)


def check_logits_budgets():
    from sglang.srt.layers.attention import mqa_logits_utils
    from sglang.srt.layers.attention.dsv4 import metadata

    step = mock.Mock(use_prefill_cuda_graph=False, max_compressed_seq_len=2**15)
    with mock.patch.object(mqa_logits_utils, "get_schedule", return_value=mock.Mock(mem_fraction_static=0.5)):
        assert mqa_logits_utils.mqa_logits_static_budget_bytes(device_index=0) == 2**30
        assert metadata.PagedIndexerMetadata._mqa_logits_budget(step, num_rows=8192) == 2**28
        assert metadata.PagedIndexerMetadata._mqa_logits_budget(step, num_rows=1) is None


def v4():
    runner = engine.build("v4", {}, kv_cache_dtype="fp8_e4m3")
    check_logits_budgets()
    pool = runner.token_to_kv_pool
    for number, block in enumerate(runner.model.model.layers):
        ratio = block.self_attn.compress_ratio
        recent = filled(pool.get_swa_key_buffer_radix(number), pool.get_swa_key_page_size(), 584, 512)
        entries = filled(pool.get_extra_key_buffer(number), 256 // ratio, 584, 512) if ratio else None
        keys = filled(pool.get_index_k_with_scale_buffer(number), 64, 132, 128) if ratio == 4 else None
        for step in STEPS:
            engine.prefill_and_decode(runner, partial(check_v4, runner, block.self_attn, recent, entries, keys), *step)


def check_dsa(runner, layer, rows, keys, batch):
    tokens = len(batch.positions)
    q, (index_q, weights) = torch.randn(tokens, 16, 576).bfloat16(), index_queries(tokens, 32)
    select = layer.indexer._get_topk_ragged if batch.forward_mode.is_extend() else layer.indexer._get_topk_paged
    chosen = select(batch, 1, index_q, weights[..., None], runner.attn_backend.get_indexer_metadata(1, batch))
    nope, rope = (x.contiguous() for x in q.split([512, 64], 2))
    out = layer.attn_mqa(nope, None, None, batch, save_kv_cache=False, q_rope=rope, topk_indices=chosen)
    for token, slots in enumerate(slots_of_tokens(runner, batch)):
        mine = rows[slots[selected(index_q[token], weights[token], keys[slots], 128)]]
        assert_near(out[token].flatten(), attended(q[token].float(), mine, layer.attn_mqa.scaling).flatten(), 0.01)


def dsa(cache):
    runner = engine.build("glm", {"index_topk": 128}, kv_cache_dtype=cache)
    pool, layer = runner.token_to_kv_pool, runner.model.model.layers[1].self_attn
    buffer, keys = pool.get_key_buffer(1), filled(pool.get_index_k_with_scale_buffer(1), 64, 132, 128)
    rows = buffer.normal_()[:, 0].float() if cache == "bfloat16" else filled(buffer, 1, 656, 576)
    for step in STEPS:
        engine.prefill_and_decode(runner, partial(check_dsa, runner, layer, rows, keys), *step)


torch.manual_seed(0)
with torch.no_grad():
    globals()[sys.argv[1]](*sys.argv[2:])
