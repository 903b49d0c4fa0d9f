"""FlashAttention-2's forward functions, with its layouts and its lse of +inf for a row that sees nothing."""

from typing import Any

import torch
from torch import Tensor

from attn_core import Sequences, _stand_in, attention
from attn_core._dispatch import rehearse
from attn_core._ops import checks
from attn_sm120_fwd.compat import _cache

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache", "install"]


def install() -> None:
    """Makes `import flash_attn` give these functions. If the library is installed, its others keep working."""
    _stand_in.install("flash_attn", __name__, ())


def _attend(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: tuple[int, int], softcap: float, with_lse: bool,
    **options: Any,
) -> Any:  # fmt: skip
    if not isinstance(window, (tuple, list)) or len(window) != 2 or not all(map(checks.is_int, window)):
        raise ValueError(f"window_size is {window!r}; it takes two ints, each negative for an open side")
    options |= {"scale": scale, "window": (max(window[0], -1), max(window[1], -1)), "softcap": softcap or None}
    if not with_lse:
        return attention(q, k, v, **options)
    out, lse = attention(q, k, v, **options, return_lse=True)
    return out, lse.where(lse != -torch.inf, torch.inf).mT.contiguous()


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: tuple[int, int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """With `return_attn_probs`, the third result is None."""
    options = {"causal": causal, "alibi_slopes": alibi_slopes, "dropout": dropout_p}
    result = _attend(q, k, v, softmax_scale, window_size, softcap, return_attn_probs, **options)
    return (*result, None) if return_attn_probs else result


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: tuple[int, int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False, block_table: Tensor | None = None,
) -> Any:  # fmt: skip
    """The longest lengths are not used."""
    for name, offsets in (("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k", cu_seqlens_k)):
        checks.check_tensor(name, offsets, (torch.int32,), None)
    keys: dict[str, Any] = (
        {"k_offsets": cu_seqlens_k}
        if block_table is None
        else {"k_lengths": cu_seqlens_k.diff(), "page_table": block_table}
    )
    options = {"causal": causal, "alibi_slopes": alibi_slopes, "dropout": dropout_p}
    sequences = Sequences(q_offsets=cu_seqlens_q, **keys)
    result = _attend(q, k, v, softmax_scale, window_size, softcap, return_attn_probs, sequences=sequences, **options)
    return (*result, None) if return_attn_probs else result


def _table(q: Tensor, cache: Tensor, block_table: Tensor | None, rows: Tensor | None) -> Tensor:
    """A cache without pages has one for each sequence."""
    if block_table is not None and rows is not None:
        raise ValueError("cache_batch_idx is given with block_table; it takes None then")
    if block_table is not None:
        return block_table
    if rows is None and len(cache) < len(q):
        raise ValueError(f"k_cache has shape {tuple(cache.shape)}; it takes a batch of at least q's, {len(q)}")
    rows = torch.arange(len(q), dtype=torch.int32, device=q.device) if rows is None else rows
    checks.check_tensor("cache_batch_idx", rows, (torch.int32,), q.device)
    return rows[..., None]


def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = None, v: Tensor | None = None,
    rotary_cos: Tensor | None = None, rotary_sin: Tensor | None = None, cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None, cache_leftpad: Tensor | None = None, block_table: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0, rotary_interleaved: bool = True, alibi_slopes: Tensor | None = None, num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:  # fmt: skip
    """Any page size works, and `num_splits` is not used. New tokens that do not fit into the cache are dropped."""
    checks.check_qkv(q, k_cache, v_cache, any_batch=True)
    table, is_plain = _table(q, k_cache, block_table, cache_batch_idx), block_table is None and cache_batch_idx is None
    stored = cache_seqlens
    if isinstance(stored, int):
        stored = torch.full((len(q),), stored, dtype=torch.int32, device=q.device)
    if stored is not None:
        checks.check_tensor("cache_seqlens", stored, (torch.int32,), q.device)

    def attend(q: Tensor, lengths: Tensor | None) -> Any:
        sequences = Sequences(k_lengths=lengths, k_starts=cache_leftpad, page_table=None if is_plain else table)
        keys, values = (x[: len(q)] if is_plain else x for x in (k_cache, v_cache))
        options = {"causal": causal, "alibi_slopes": alibi_slopes, "sequences": sequences}
        return _attend(q, keys, values, softmax_scale, window_size, softcap, return_softmax_lse, **options)

    if k is None and v is None and rotary_cos is None and rotary_sin is None:
        return attend(q, stored)
    if k is None or v is None or stored is None:
        raise ValueError("one of k, v and cache_seqlens is None; an append or a rotation takes all three")
    checks.check_qkv(q, k, v)
    if k.shape[2] != k_cache.shape[2]:
        raise ValueError(f"k has shape {tuple(k.shape)}; it takes the {k_cache.shape[2]} heads of k_cache")
    lengths = stored + k.shape[1]
    if not torch.compiler.is_compiling():
        rehearse(lambda: attend(q, lengths), is_final=True)  # raises before the cache is written
    positions = stored[:, None].long() + torch.arange(k.shape[1], device=q.device)
    if rotary_cos is not None or rotary_sin is not None:
        if rotary_cos is None or rotary_sin is None:
            raise ValueError("one of rotary_cos and rotary_sin is None; the two go together")
        _cache.check_rotary(rotary_cos, rotary_sin, q)
        steps = torch.arange(q.shape[1], device=q.device) * (causal or max(window_size) >= 0)
        q = _cache.rotated(q, stored[:, None] + steps, rotary_cos, rotary_sin, rotary_interleaved)
        k = _cache.rotated(k, positions, rotary_cos, rotary_sin, rotary_interleaved)
    with torch.no_grad():
        _cache.append(k_cache, table, positions, k)
        _cache.append(v_cache, table, positions, v)
    return attend(q, lengths)
