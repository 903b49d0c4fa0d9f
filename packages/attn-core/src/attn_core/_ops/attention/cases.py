"""Conformance scenarios of `attention`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from attn_core._ops.attention.api import attention
from attn_core._ops.attention.case_forms import STORAGES, STRUCTURES, documents, intervals, slices, stored
from attn_core._ops.attention.masks import Prepared
from attn_core._ops.qkv_problem import QkvProblem, laid_out
from attn_core.plugin.conformance import Inputs, Scenario


def _problem(
    inputs: Inputs,
    *,
    batch: int = 2,
    queries: int = 150,
    keys: int = 150,
    kv_heads: int = 4,
    gain: float = 1,
    layout: str = "contiguous",
    mask_shape: tuple[int, ...] | None = None,
    heads: int = 4,
    structure: Callable[..., tuple[Any, torch.Tensor]] | None = None,
    is_prepared: bool = False,
    storage: str = "",
    value_dim: int | None = None,
    **options: Any,
) -> QkvProblem:
    gain = inputs.gain(gain)
    q, k, v = inputs.qkv(batch, queries, keys, heads, kv_heads)
    if value_dim:
        v = inputs.normal(batch, keys, kv_heads, value_dim)

    # With a storage, the sequences have these shares of the queries and keys.
    shares = torch.tensor([[1, 0.3, 0, 0.6, 0.01], [1, 0.9, 0.5, 0, 0.4]] if storage else [[1.0], [1.0]])
    q_lengths, k_lengths = (shares.repeat(1, batch)[:, :batch] * torch.tensor([[queries], [keys]])).ceil().int()
    positions = torch.arange(queries) + (k_lengths - q_lengths)[:, None]
    ahead, (left, right) = torch.arange(keys) - positions[:, None, :, None], options.get("window", (None, None))
    seen = (torch.arange(queries)[:, None] < q_lengths.view(-1, 1, 1, 1)) & (
        torch.arange(keys) < k_lengths.view(-1, 1, 1, 1)
    )
    seen = seen.expand(batch, heads, queries, keys)
    for is_limited, within in (
        (options.get("causal"), ahead <= 0),
        (right not in (None, -1), ahead <= (right or 0)),
        (left not in (None, -1), ahead >= -(left or 0)),
    ):
        seen = seen & within if is_limited else seen
    if structure:
        mask, shown = structure(inputs, batch, heads, queries, keys)
        options["mask"], seen = Prepared(mask) if is_prepared else mask, seen & shown
    if mask_mod := options.get("mask_mod"):
        seen = seen & mask_mod(*torch.meshgrid(*map(torch.arange, seen.shape), indexing="ij"))
    for name, shape in (("sink", (heads,)), ("alibi_slopes", (batch, heads))):
        if options.get(name):
            options[name] = (
                torch.rand(shape, generator=inputs.generator).mul(4 if name == "sink" else 0.3).to(inputs.device)
            )
    if mask_shape:
        mask = torch.rand(mask_shape, generator=inputs.generator) < 0.5
        if mask_shape[-2] > 1:
            mask[..., 3, :] = False
        seen = seen & mask
        options["mask"] = mask.to(inputs.device)
    function = (
        partial(stored, storage, q_lengths.to(inputs.device), k_lengths.to(inputs.device)) if storage else attention
    )
    qkv = [laid_out(x, layout) for x in (q * gain, k * gain, v)]
    return QkvProblem(inputs, function, qkv, options, seen.to(inputs.device), positions.to(inputs.device))


_LONGER = partial(_problem, queries=400, keys=400)
SCENARIOS: dict[str, Scenario] = {
    "dense": _problem,
    "one_query": partial(_problem, queries=1),
    "causal": partial(_problem, causal=True),
    "causal_fewer_queries": partial(_problem, causal=True, queries=37),
    "causal_fewer_keys": partial(_problem, causal=True, keys=37),
    "window": partial(_problem, window=(20, 5), queries=100),
    "causal_window": partial(_problem, window=(63, None), causal=True),
    "mask": partial(_problem, mask_shape=(2, 4, 150, 150)),
    "shared_mask_and_causal": partial(_problem, mask_shape=(150, 150), causal=True),
    "key_padding": partial(_problem, mask_shape=(2, 1, 1, 150)),
    "gqa": partial(_problem, kv_heads=2),
    "mqa": partial(_problem, kv_heads=1, causal=True),
    "value_dim": partial(_problem, value_dim=32),
    "scale": partial(_problem, scale=0.03),
    "large_scores": partial(_problem, gain=16),
    "heads_first": partial(_problem, layout="heads_first"),
    "packed_qkv": partial(_problem, layout="packed"),
    "misaligned": partial(_problem, layout="misaligned"),
    "open_window": partial(_problem, window=(-1, 0)),
    "groups_of_3": partial(_problem, heads=6, kv_heads=2, causal=True, keys=300),
    "short_query_long_keys": partial(_problem, heads=16, kv_heads=2, queries=5, keys=1500, causal=True, batch=1),
    "softcap": partial(_problem, softcap=2.0, gain=2, causal=True),
    "sink": partial(_problem, sink=True, kv_heads=2, keys=100, causal=True),
    "sink_long_keys": partial(_problem, sink=True, queries=2, keys=900, batch=1),
    "alibi": partial(_problem, alibi_slopes=True, kv_heads=1, keys=200),
    "score_mod": partial(
        _problem, score_mod=lambda score, b, h, i, j: score + (i - j + h) % 3 - b, kv_heads=2, causal=True
    ),
    "mask_mod": partial(_problem, mask_mod=lambda b, h, i, j: (i // 50 == j // 40 + b) & (j != h), window=(70, 70)),
    **{each.__name__: partial(_problem, structure=each, queries=300, keys=420, kv_heads=2) for each in STRUCTURES},
    **{
        f"{each.__name__}_few_queries": partial(
            _problem, structure=each, queries=12, keys=2200, kv_heads=1, causal=True
        )
        for each in STRUCTURES
    },
    "documents": partial(_LONGER, structure=documents, kv_heads=2),
    "documents_window": partial(_LONGER, structure=partial(documents, causal=False), window=(50, 7)),
    "prepared_documents": partial(_LONGER, structure=documents, is_prepared=True, layout="misaligned"),
    "prepared_slices": partial(_LONGER, structure=slices, is_prepared=True, keys=420, kv_heads=2),
    "prepared_intervals": partial(_LONGER, structure=intervals, is_prepared=True, keys=280, window=(99, 30)),
    **{name: partial(_problem, storage=name, batch=5, kv_heads=2, causal=True, keys=210) for name in STORAGES},
    "packed_window_alibi": partial(_problem, storage="packed", batch=5, window=(30, 9), alibi_slopes=True),
    "dropout": partial(_problem, dropout=0.25, kv_heads=2, causal=True),
    "packed_dropout": partial(_problem, dropout=0.1, storage="packed", batch=3),
    "wide_window_fewer_keys": partial(_problem, window=(5, 50), keys=37),
    "left_window_fewer_keys": partial(_problem, window=(5, None), keys=37),
    "paged_decode": partial(_problem, storage="paged", batch=5, kv_heads=1, queries=1, keys=700),
}
