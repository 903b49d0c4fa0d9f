"""Attention over a KV cache, after an append to it. Nothing here waits for the device."""

from typing import Any

import torch
from torch import Tensor

from attn_core import AttentionArgs, Sequences
from attn_core.plugin import caches, checks, resolve
from attn_sm120_fwd.compat import _bounds
from attn_sm120_fwd.compat.flash_attn import _attention, rotary


def _per_sequence(name: str, x: Tensor, q: Tensor, ndim: int = 1) -> Tensor:
    checks.check_tensor(name, x, (torch.int32,), q.device)
    if x.ndim != ndim or len(x) != len(q):
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}; it takes [{len(q)}{', pages' * (ndim - 1)}], as q's batch"
        )
    return x


def _table(q: Tensor, cache: Tensor, block_table: Tensor | None, rows: Tensor | None) -> Tensor:
    """A cache without pages has one for each sequence."""
    if block_table is not None and rows is not None:
        raise ValueError("cache_batch_idx is given with block_table; it takes None then")
    if block_table is not None:
        return _per_sequence("block_table", block_table, q, 2)
    if rows is not None:
        return _per_sequence("cache_batch_idx", rows, q)[:, None]
    if len(cache) < len(q):
        raise ValueError(f"k_cache has shape {tuple(cache.shape)}; it takes a batch of at least q's, {len(q)}")
    return torch.arange(len(q), dtype=torch.int32, device=q.device)[:, None]


def _stored(given: int | Tensor | None, q: Tensor, room: int, new: int, places: int | None) -> tuple[Tensor, Tensor]:
    """The cached tokens of each sequence, and whether they leave no place for the `new` ones."""
    name = f"cache_seqlens, before {new} new tokens in a cache of {room}," if new else "cache_seqlens"
    most = room - new
    if places is not None and places < most:
        name, most = "cache_seqlens, as a position in rotary_cos,", places
    if isinstance(given, Tensor) or not (given is None or checks.is_int(given)):
        return _per_sequence("cache_seqlens", given, q), _bounds.outside(name, given, 0, most)  # type: ignore[arg-type]
    given = room if given is None else given
    if not 0 <= given <= most:
        raise ValueError(f"{name} is {given}; it takes 0 to {most}")
    return q.new_full(q.shape[:1], given, dtype=torch.int32), q.new_zeros(q.shape[:1], dtype=torch.bool)


def _append(cache: Tensor, table: Tensor, positions: Tensor, new: Tensor, is_bad: Tensor) -> None:
    if new.numel() and cache.numel() and table.numel():
        pages = table.gather(1, (positions // cache.shape[1]).clamp(0, table.shape[1] - 1)).long()
        slots = (pages * cache.shape[1] + positions % cache.shape[1]).masked_fill(is_bad[:, None], -1)
        caches.scatter(cache, slots.flatten(), new.detach().flatten(0, 1))


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _attention.Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Any page size works, and `num_splits` is not used.

    If a sequence's tokens do not fit, or its row or one of its pages does not exist, values on the host raise. With
    values on a device, that sequence writes nothing and its results are NaN.
    """
    checks.check_qkv(q, k_cache, v_cache, any_batch=True)
    table, is_plain = _table(q, k_cache, block_table, cache_batch_idx), block_table is None and cache_batch_idx is None
    window, new, places = _attention.window_of(window_size), 0, None
    turned_queries = q.shape[1] if causal or max(window) >= 0 else 1  # otherwise all stand at one position
    if any(x is not None for x in (k, v, rotary_cos, rotary_sin)):
        if k is None or v is None or cache_seqlens is None:
            raise ValueError("one of k, v and cache_seqlens is None; an append or a rotation takes all three")
        checks.check_qkv(q, k, v)
        if k.shape[2] != k_cache.shape[2]:
            raise ValueError(f"k has shape {tuple(k.shape)}; it takes the {k_cache.shape[2]} heads of k_cache")
        new = k.shape[1]
    if rotary_cos is not None or rotary_sin is not None:
        if rotary_cos is None or rotary_sin is None:
            raise ValueError("one of rotary_cos and rotary_sin is None; the two go together")
        rotary.check_tables({"rotary_cos": rotary_cos, "rotary_sin": rotary_sin}, q)
        places = len(rotary_cos) - new

    stored, is_bad = _stored(cache_seqlens, q, k_cache.shape[1] * table.shape[1], new, places)
    lengths = stored + new
    if cache_leftpad is not None:
        is_bad |= _bounds.outside("cache_leftpad", _per_sequence("cache_leftpad", cache_leftpad, q), 0, 2**31 - 1)
    if cache_batch_idx is not None:
        is_bad |= _bounds.outside("cache_batch_idx", cache_batch_idx, 0, len(k_cache) - 1)
    if block_table is not None:
        first = _bounds.first_visible(lengths, q.shape[1], window[0])
        first = stored.clamp(max=first if cache_leftpad is None else cache_leftpad.clamp(min=first))
        is_bad |= _bounds.missing_pages("block_table", table, k_cache, first, lengths)

    k_lengths = None if cache_seqlens is None else lengths
    sequences = Sequences(k_lengths=k_lengths, k_starts=cache_leftpad, page_table=None if is_plain else table)
    keys, values = (x[: len(q)] if is_plain else x for x in (k_cache, v_cache))
    if k is not None and v is not None:
        # The call below would raise the same, but only after the cache has been written.
        scores: dict[str, Any] = {
            "scale": softmax_scale,
            "softcap": softcap or None,
            "alibi_slopes": alibi_slopes,
            "causal": bool(causal),
        }
        resolve(
            AttentionArgs.checked(
                q, keys, values, window=window, sequences=sequences, return_lse=return_softmax_lse, **scores
            )
        )
        positions = stored[:, None].long() + torch.arange(new, device=q.device)
        if rotary_cos is not None and rotary_sin is not None:
            steps = torch.arange(q.shape[1], device=q.device).clamp(max=turned_queries - 1)
            q = rotary.rotated(q, stored[:, None] + steps, rotary_cos, rotary_sin, rotary_interleaved)
            k = rotary.rotated(k, positions, rotary_cos, rotary_sin, rotary_interleaved)
        _append(k_cache.detach(), table, positions, k, is_bad)
        _append(v_cache.detach(), table, positions, v, is_bad)
    results = _attention.attend(
        q, keys, values, softmax_scale, causal, window, softcap, alibi_slopes, return_softmax_lse, sequences
    )
    out, lse = _bounds.spoil(*results, is_bad, None)
    return (out, lse) if return_softmax_lse else out
