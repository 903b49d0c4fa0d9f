"""A program that drives vLLM's own attention layers, as its loader leaves them, and checks them token by token."""

import sys

import vllm_on_cpu as engine  # isort: skip
import torch
from by_token import assert_near, attended, index_queries, selected
from vllm.forward_context import set_forward_context

from attn_core.plugin import caches
from attn_sparse_mla_v4 import read_cache, write_cache

SPECULATIVE = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}
# Lengths, and the new tokens of each.
DECODE, DRAFTS = ([900, 3, 0], [1, 1, 1]), ([700, 515, 0], [2, 2, 2])
MIXED, RAGGED = ([801, 830, 3, 300], [1, 20, 3, 12]), ([640, 700, 333], [2, 1, 9])


def fill(step, layer, ratio, channels):
    """Random rows for all that each request has stored, and what the cache makes of them."""
    cache, stored = layer.kv_cache.unsqueeze(-2), []
    for request, length in enumerate(step.lengths):
        slots, rows = step.slots(layer, request, torch.arange(length // ratio)), torch.randn(length // ratio, channels)
        if cache.dtype == torch.uint8:
            write_cache(cache, slots, rows)
            stored.append(read_cache(cache, slots).float())
        else:
            caches.scatter(layer.kv_cache, slots, rows.bfloat16()) if length else None
            stored.append(rows.bfloat16().float())
    return stored


def check_v4(config, layer, lengths, new):
    step, ratio, table = engine.Step(config, lengths, new), layer.compress_ratio, layer.rotary_emb.cos_sin_cache
    window = step.add(layer.swa_cache_layer.prefix)
    recent = fill(step, window, 1, 512)
    entries = fill(step, step.add(layer.prefix), ratio, 512) if ratio > 1 else None
    keys = fill(step, step.add(layer.indexer.k_cache.prefix), 4, 128) if ratio == 4 else None
    tokens, before = len(step.positions), window.kv_cache.clone()
    positions = torch.cat([step.positions, torch.zeros(2).long()])  # the last two rows only pad
    q, kv = torch.randn(tokens + 2, 16, 512).bfloat16(), torch.randn(tokens + 2, 512).bfloat16()
    index_q, weights = index_queries(tokens, 64)
    layer.attn_sink.data.normal_()

    out = layer._alloc_attn_out(len(q), kv)
    out.data.view(torch.uint8).fill_(255)
    with set_forward_context(step.metadata, config):
        prepared = layer._fused_qnorm_rope_kv_insert(q, kv, positions, step.metadata)
        layer._sparse_indexer_and_attn(kv, index_q, None, weights, prepared, kv, positions, out)
    layer._modules["wo_b"] = torch.nn.Identity()
    got = layer._o_proj(out, positions)

    assert torch.equal(before[0], window.kv_cache[0]), "a padded row has written"
    assert not got[tokens:].any()
    q = caches.rotated(torch.nn.functional.rms_norm(q.float(), [512], eps=layer.eps), positions, table)
    turned, weight = caches.rotated(kv.float()[:, None], positions, table)[:, 0], layer.wo_a
    weight = weight.weight.float() * weight.weight_scale_inv.repeat_interleave(128, 0).repeat_interleave(128, 1)
    for token, (request, position) in enumerate(zip(step.requests, step.positions, strict=True)):
        if not step.is_real[token]:
            assert not got[token].any()
            continue
        written = read_cache(window.kv_cache.unsqueeze(-2), step.slots(window, request, position))
        assert_near(written, turned[token], 0.04)
        recent[request][position] = written
        rows = [recent[request][max(0, position - 127) : position + 1]]
        if ratio > 1:
            count = (position + 1) // ratio
            chosen = selected(index_q[token], weights[token], keys[request][:count], 128) if keys else slice(count)
            rows.append(entries[request][chosen])
        heads = attended(q[token], torch.cat(rows), layer.scale, layer.attn_sink)
        heads = caches.rotated(heads[None], position[None], table, inverse=True)
        assert_near(got[token], (weight.view(2, 1024, -1) @ heads.view(2, -1, 1)).flatten(), 0.04)


def check_dsa(config, layer, lengths, new):
    step = engine.Step(config, lengths, new)
    rows, keys = (
        fill(step, step.add(layer.layer_name), 1, 576),
        fill(step, step.add(layer.indexer.k_cache.prefix), 1, 128),
    )
    index_q, weights = index_queries(tokens := len(step.positions), 32)
    q, out = torch.randn(tokens, 16, 576).bfloat16(), torch.full((tokens, 16 * 256), torch.nan).bfloat16()
    layer.W_UV = torch.randn(16, 512, 256).bfloat16()
    layer.topk_indices_buffer.fill_(-1)
    slots = {name: each.slot_mapping for name, each in step.metadata.items()}
    with set_forward_context(step.metadata, config, slot_mapping=slots):
        layer._sparse_indexer_and_attn(
            step.positions,
            q,
            None,
            None,
            index_q,
            None,
            weights,
            None,
            None,
            q[..., :512],
            q[..., 512:],
            out,
            layer.layer_name,
        )
    for token, (request, position) in enumerate(zip(step.requests, step.positions, strict=True)):
        if not step.is_real[token]:
            assert not out[token].any()
            continue
        chosen = selected(index_q[token], weights[token], keys[request][: position + 1], 128)
        heads = attended(q[token].float(), rows[request][chosen], layer.scale)
        assert_near(out[token], (heads[:, None] @ layer.W_UV.float()).flatten(), 0.01)


def widen_every_prefill():
    from attn_sparse_mla_v4.integrations._vllm import widening

    widening.MOST_ROWS, widening._READS_OF_THE_LAUNCHES = 1700, -(2**20)  # in several runs


def v4():
    config, model = engine.build("v4", {"index_topk": 128}, **SPECULATIVE)
    layers = [layer.attn for layer in model.model.layers]
    assert [type(layer).__module__.partition(".")[0] for layer in layers] == ["attn_sparse_mla_v4"] * 3
    for layer, shape in [(0, DECODE), (1, DECODE), (1, DRAFTS), (1, RAGGED), (1, MIXED), (2, DRAFTS), (2, MIXED)]:
        check_v4(config, layers[layer], *shape)
    widen_every_prefill()
    for layer in layers:
        check_v4(config, layer, *MIXED)
        check_v4(config, layer, [801, 830], [1, 20])  # one prefill, whose entries need no table


def dsa(cache, capability="9.0"):
    engine.Platform.capability = engine.DeviceCapability(*map(int, capability.split(".")))
    config, model = engine.build("glm", {"index_topk": 128}, kv_cache_dtype=cache, **SPECULATIVE)
    layer = model.model.layers[1].self_attn
    assert type(layer.impl).__module__.startswith("attn_sparse_mla_v4")
    for shape in (DECODE, DRAFTS, RAGGED, MIXED):
        check_dsa(config, layer, *shape)
    widen_every_prefill()
    check_dsa(config, layer, [801, 830, 400], [1, 140, 130])


torch.manual_seed(0)
with torch.no_grad():
    globals()[sys.argv[1]](*sys.argv[2:])
