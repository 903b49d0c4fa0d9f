"""Conformance scenarios of `block_sparse_attention`. Every key that no query sees holds NaN."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from attn_core._ops.block_sparse.api import block_sparse_attention
from attn_core._ops.qkv_problem import QkvProblem, laid_out
from attn_core.plugin.conformance import Inputs, Scenario

_FAR_OUT = 2**31 - 1


def _times_seen(
    indices: torch.Tensor, counts: torch.Tensor | None, lengths: list[int] | None, queries: int, keys: int, size: int
) -> torch.Tensor:
    key_blocks = -(-keys // size)
    used = torch.arange(indices.shape[3]) < (_FAR_OUT if counts is None else counts[..., None])
    times = ((indices[..., None] == torch.arange(key_blocks)) & used[..., None]).sum(3).to(torch.uint8)
    valid = (torch.arange(size) < torch.tensor(lengths or [size] * key_blocks)[:, None]).flatten()
    return (times.repeat_interleave(size, 3) * valid).repeat_interleave(size, 2)[:, :, :queries, :keys]


def _problem(
    inputs: Inputs,
    *,
    batch: int = 1,
    heads: int = 2,
    kv_heads: int | None = None,
    q_blocks: int = 4,
    k_blocks: int = 5,
    cut: tuple[int, int] = (0, 0),
    listed: int = 3,
    lists: list[list[int]] | None = None,
    counts: list[int] | None = None,
    lengths: list[int] | None = None,
    shuffled: bool = False,
    index_dtype: torch.dtype = torch.int32,
    gain: float = 1,
    layout: str = "contiguous",
    **options: Any,
) -> QkvProblem:
    """`cut` shortens the last query and key block. `lists` and `counts` repeat along the flattened rows."""
    size, kv_heads, rows = inputs.dims["block_size"], kv_heads or heads, (batch, heads, q_blocks)
    queries, keys = q_blocks * size - cut[0], k_blocks * size - cut[1]
    row_numbers = torch.arange(batch * heads * q_blocks).view(rows)

    if lists:
        indices = torch.tensor(lists)[row_numbers % len(lists)]
    else:
        indices = torch.rand(*rows, k_blocks, generator=inputs.generator).argsort()[..., :listed]
        indices = indices if shuffled else indices.sort().values
    row_counts = torch.tensor(counts)[row_numbers % len(counts)] if counts else None
    seen = _times_seen(indices, row_counts, lengths, queries, keys, size).to(inputs.device)

    (q, k, v), gain = inputs.qkv(batch, queries, keys, heads, kv_heads), inputs.gain(gain)
    unseen = ~seen.unflatten(1, (kv_heads, -1)).flatten(2, 3).bool().any(2).transpose(1, 2)[..., None]
    k, v = (x.masked_fill(unseen, torch.nan) for x in (k * gain, v))
    integers = {"indices": indices, "counts": row_counts, "block_lengths": torch.tensor(lengths) if lengths else None}
    options |= {name: x.to(inputs.device, index_dtype) for name, x in integers.items() if x is not None}
    qkv = [laid_out(x, layout) for x in (q * gain, k, v)]
    return QkvProblem(inputs, block_sparse_attention, qkv, {"block_size": size, **options}, seen)


def _partial_blocks(inputs: Inputs) -> QkvProblem:
    size = inputs.dims["block_size"]
    lengths = [size, 1, 16, 17, 0, 32, 33, 63, size // 2 + 1, size - 1, size - 56]
    return _problem(inputs, k_blocks=len(lengths), listed=6, lengths=lengths)


def _score_ramp(inputs: Inputs, start: float, stop: float) -> QkvProblem:
    """Adds a ramp along the keys to all scores, so that a running maximum keeps moving, or stays far below 0."""
    problem = _problem(inputs, listed=5)
    q, k, _ = problem.qkv
    q[..., 0] = q.shape[3] ** 0.5
    k[..., 0] = torch.linspace(start, stop, k.shape[1], device=k.device)[:, None]
    return problem


def _broadcast(inputs: Inputs) -> QkvProblem:
    problem = _problem(inputs, batch=2, lists=[[0, 1, 2], [2, 3, 4], [4, 0, 1], [1, 3, 0]], counts=[3, 2, 3, 1])
    q, k, v = problem.qkv
    lists = {name: problem.options[name][:1, :1].expand_as(problem.options[name]) for name in ("indices", "counts")}
    return replace(problem, qkv=[q, k[:1].expand_as(k), v[:1].expand_as(v)], options={**problem.options, **lists})


def _many_rows(inputs: Inputs) -> QkvProblem:
    """On a GPU, several times more query blocks than it works on at once."""
    heads = 64 * 64 // inputs.dims["block_size"] if inputs.device.type == "cuda" else 1
    return _problem(inputs, batch=2, heads=heads, q_blocks=13, k_blocks=4, listed=4, counts=[2, 0, 4, 1, 3, 4, 4])


def _long_lists(inputs: Inputs) -> QkvProblem:
    blocks = 140 if inputs.device.type == "cuda" else 12
    counts = [blocks // 2, 1, blocks - 3, blocks // 3]
    return _problem(inputs, heads=1, k_blocks=blocks, listed=blocks - 3, counts=counts, shuffled=True)


def _hot_column(inputs: Inputs) -> QkvProblem:
    """One key block that every query block lists, and one that most list twice."""
    q_blocks = 37 if inputs.device.type == "cuda" else 4
    lists = [[2, 0, 4, 4], [1, 2, -1, -1], [4, 2, 4, -1]]
    return _problem(inputs, kv_heads=1, q_blocks=q_blocks, lists=lists, lengths=[64, 64, 40, 64, 10], cut=(50, 0))


SCENARIOS: dict[str, Scenario] = {
    "full_blocks": _problem,
    "every_block_listed": partial(_problem, listed=5),
    "one_query_block": partial(_problem, q_blocks=1),
    "neighbours_with_other_counts": partial(
        _problem, q_blocks=5, listed=5, counts=[3, 0, 5, 1, 0, 0, 2], shuffled=True
    ),
    "all_lists_empty": partial(_problem, counts=[0]),
    "partial_blocks": _partial_blocks,
    "empty_blocks": partial(_problem, lists=[[0, 1, 3], [0, 2, 4], [4, 3, 0]], lengths=[0, 64, 0, 40, 0]),
    "fewer_keys_than_queries": partial(_problem, q_blocks=5, k_blocks=2, listed=2, cut=(7, 30)),
    "short_last_blocks": partial(_problem, cut=(63, 59), listed=4),
    "shorter_than_a_block": partial(_problem, q_blocks=1, k_blocks=1, listed=1, cut=(59, 55)),
    "lengths_beyond_the_end": partial(_problem, cut=(0, 20), listed=4, lengths=[_FAR_OUT, -5, 300, 64, 64]),
    "batch": partial(_problem, batch=3, heads=1, q_blocks=3),
    "gqa": partial(_problem, batch=2, heads=4, kv_heads=2, q_blocks=2),
    "mqa": partial(_problem, heads=3, kv_heads=1, q_blocks=2, counts=[1, 3, 2]),
    "indices_out_of_range": partial(
        _problem,
        lists=[[-1, 2, 5, 0], [_FAR_OUT, -_FAR_OUT, 2**26, 2**30 + 1], [4, 2**24, 1, -2]],
        counts=[4, 9, 3, -1, 4],
    ),
    "int64_indices": partial(
        _problem, lists=[[2**32, 3, 1], [0, 2**32 + 1, 4]], counts=[3, 2**32], index_dtype=torch.int64
    ),
    "repeated_indices": partial(_problem, lists=[[1, 1, 2, 1], [2, 0, 2, 3], [3, 1, 0, 2]]),
    "scale": partial(_problem, scale=0.03),
    "scores_times_16": partial(_problem, gain=4),
    "scores_times_256": partial(_problem, gain=16),
    "rising_scores": partial(_score_ramp, start=-20, stop=20),
    "low_scores": partial(_score_ramp, start=-110, stop=-112),
    "heads_first": partial(_problem, batch=2, q_blocks=2, layout="heads_first", cut=(9, 9)),
    "packed_qkv": partial(_problem, layout="packed"),
    "misaligned": partial(_problem, layout="misaligned"),
    "broadcast": _broadcast,
    "many_rows": _many_rows,
    "long_lists": _long_lists,
    "hot_column": _hot_column,
}
