"""Conformance scenarios of `attention`."""

from functools import partial
from typing import Any

import torch

from attn_core._conformance.problem import Inputs, Problem, Scenario, laid_out
from attn_core._ops.attention import attention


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
    value_dim: int | None = None,
    **options: Any,
) -> Problem:
    heads, gain = 4, inputs.gain(gain)
    q, k, v = inputs.qkv(batch, queries, keys, heads, kv_heads)
    if value_dim:
        v = inputs.normal(batch, keys, kv_heads, value_dim)

    seen = torch.ones(batch, heads, queries, keys, dtype=torch.bool)
    left, right = options.get("window", (None, None))
    if options.get("causal"):
        seen = seen.tril(keys - queries)
    if right is not None:
        seen = seen.tril(keys - queries + right)
    if left is not None:
        seen = seen.triu(keys - queries - left)
    if mask_shape:
        mask = torch.rand(mask_shape, generator=inputs.generator) < 0.5
        if mask_shape[-2] > 1:
            mask[..., 3, :] = False
        seen = seen & mask
        options["mask"] = mask.to(inputs.device)
    return Problem(attention, [laid_out(x, layout) for x in (q * gain, k * gain, v)], options, seen.to(inputs.device))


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
}
