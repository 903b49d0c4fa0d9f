"""FlashMLA's sparse kernels, which take 64 or 128 heads and lists of whole tiles."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from attn_backend_select._backends import _layout
from attn_core import SparseMlaArgs
from attn_core.plugin import Call, caches, custom_op, stand_ins

_prefill, _decode, _metadata = (
    stand_ins.original("flash_mla", name)
    for name in ("flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata")
)
_TILE, _MOST_HEADS, _MOST_GATHERED = 128, 128, 2**27
_BY_QUERY, _LENGTHS = ("q", "indices", "extra_indices", "out", "lse", "max_logits"), ("lengths", "extra_lengths")

Results = tuple[Tensor, ...]


def lacks_kernels(_call: Call) -> Iterator[str]:
    """Every release calls itself 1.0.0. The one that dropped these kernels is the one that gained this argument."""
    if "enable_batch_invariant" in inspect.signature(_decode).parameters:
        yield "is the release of 2026-09-30 or a later one, without Hopper kernels or the caches of V3.2 and V4.0"


def _slots(indices: Tensor) -> Tensor:
    """[T, 1, whole tiles]."""
    width = indices.shape[1]
    return pad(indices, (0, -width % _TILE if width else _TILE), value=-1)[:, None].contiguous()


def _can_decode(call: SparseMlaArgs) -> bool:
    """Its FP8 kernel gives no largest logits, has a second pool only for V4's rows, and steps through pages by rows."""
    stores = [pool.cache for pool in call.pools()]
    if call.max_logits is not None or not all(cache.dtype == torch.uint8 and cache.numel() for cache in stores):
        return False
    layout = caches.LAYOUTS[call.layout]
    return (len(stores) == 1 or call.layout == "v4") and not any(x.stride(0) % layout.data_bytes for x in stores)


def _attend(call: SparseMlaArgs, q: Tensor, sink: Tensor | None) -> Results:
    """out, lse and, if the call wants them, the largest logits."""
    (cache, *_), *others = pools = call.pools()
    if _can_decode(call):
        (cache, indices), (extra, extra_indices), *_ = (
            *((x.cache[:, :, None], _slots(x.counted(slice(None)))) for x in pools),
            (None, None),
        )
        out, lse = _decode(
            q[:, None],
            cache,
            None,
            None,
            caches.VALUE_DIM,
            _metadata()[0],
            softmax_scale=call.scale,
            is_fp8_kvcache=True,
            indices=indices,
            attn_sink=sink,
            extra_k_cache=extra,
            extra_indices_in_kvcache=extra_indices,
        )
        return out[:, 0], lse[..., 0]
    if not others and cache.dtype == q.dtype and cache.is_contiguous() and cache.numel():
        slots = _slots(pools[0].counted(slice(None)))
        out, top, lse = _prefill(q, cache.flatten(0, 1)[:, None], slots, call.scale, caches.VALUE_DIM, sink)
        return out, lse, top

    # Any other cache is gathered, for a run of queries at a time.
    step, parts = max(1, _MOST_GATHERED // (q.shape[2] * (1 + sum(x[1].shape[1] for x in pools)))), []
    for rows in (slice(start, start + step) for start in range(0, len(q), step)):
        keys, is_valid = call.selected(rows, q[rows])
        places = torch.arange(is_valid.numel(), dtype=torch.int32, device=q.device).view_as(is_valid)
        slots = _slots(places.where(is_valid, -1))
        parts.append(_prefill(q[rows], keys.flatten(0, 1)[:, None], slots, call.scale, caches.VALUE_DIM, sink))
    out, top, lse = (torch.cat(each) for each in zip(*parts, strict=True))
    return out, lse, top


def _run(call: SparseMlaArgs) -> None:
    for heads in (slice(start, start + _MOST_HEADS) for start in range(0, call.q.shape[1], _MOST_HEADS)):
        q = call.q[:, heads]
        count, added = q.shape[1], -q.shape[1] % 64
        sink = None if call.sink is None else pad(call.sink[heads], (0, added))
        out, *statistics = _attend(call, (pad(q, (0, 0, 0, added)) if added else q).contiguous(), sink)
        if call.out is not None:
            call.out[:, heads] = out[:, :count]
        for destination, x in zip((call.lse, call.max_logits), statistics, strict=False):
            if destination is not None:  # a query that sees nothing has an lse of +inf
                destination[:, heads] = x[:, :count].where(x[:, :count] < torch.inf, -torch.inf)


@custom_op("attn_backend_select::flashmla")
def forward(call: SparseMlaArgs) -> None:
    step = _layout.MOST_ELEMENTS // (_MOST_HEADS * call.q.shape[2])
    lengths: dict[str, Any] = {name: x.flatten() for name in _LENGTHS if (x := getattr(call, name)) is not None}
    by_query = lengths | {name: x for name in _BY_QUERY if (x := getattr(call, name)) is not None}
    for start in range(0, len(call.q), step):
        _run(call._replace(**{name: x[start : start + step] for name, x in by_query.items()}))
