"""Structured masks with the cells that they show, and other ways to store a padded batch."""

from typing import Any

import torch
from torch import Tensor

from attn_core._ops.attention import common_masks, masks
from attn_core._ops.attention.api import attention
from attn_core._ops.attention.sequences import Sequences
from attn_core.plugin.conformance import Inputs

_FAR_OUT, _PAGE = 2**31 - 1, 7


def slices(inputs: Inputs, batch: int, heads: int, queries: int, keys: int) -> tuple[masks.Slices, Tensor]:
    """More than a warp's worth, of each type, that overlap. Most are small, and the first query is in none."""
    shown, rows = torch.zeros(queries, keys, dtype=torch.bool), []
    for number in range(40):
        q0, k0, m, n = (int(torch.randint(1, x, (), generator=inputs.generator)) for x in (queries, keys) * 2)
        m, n = min(m if number < 4 else m // 6, queries - q0), min(n if number < 4 else n // 6, keys - k0)
        cells = torch.ones(m, n, dtype=torch.bool)
        cells = cells.tril(n - m) if number % 2 else cells
        shown[q0 : q0 + m, k0 : k0 + n] |= cells.triu() if number % 4 >= 2 else cells
        rows.append((q0, q0 + m, k0, k0 + n, number % 4))
    shown[queries // 3 :, keys // 2 :] = True
    table = torch.tensor([*rows, (queries // 3, queries, keys // 2, keys, 0)], dtype=torch.int32, device=inputs.device)
    return masks.Slices(table[:, :2], table[:, 2:4], table[:, 4]), shown


def intervals(inputs: Inputs, batch: int, heads: int, queries: int, keys: int) -> tuple[masks.Intervals, Tensor]:
    """In any order, and some reversed or out of range."""
    bounds = torch.randint(-20, keys + 20, (batch, 1, 5, queries + 9), generator=inputs.generator)
    bounds[0, :, 0] = keys // 2
    bounds[-1, :, :, 3], bounds[-1, :, 1, 4], bounds[-1, :, 2, 5] = 0, -_FAR_OUT, _FAR_OUT
    key, (first, *others) = torch.arange(keys), bounds[..., :queries, None].unbind(2)
    shown = (key < first) | (key >= others[0]) & (key < others[1]) | (key >= others[2]) & (key < others[3])
    return masks.Intervals(bounds.to(inputs.device, torch.int32)), shown


def block_lists(inputs: Inputs, batch: int, heads: int, queries: int, keys: int) -> tuple[masks.BlockLists, Tensor]:
    blocks = (1, heads, -(-queries // 130))
    indices = torch.randint(-1, keys // 100 + 2, (*blocks, 5), generator=inputs.generator)
    indices[0, 0, 0, 0], counts = _FAR_OUT, torch.randint(1, 7, blocks, generator=inputs.generator)
    listed = indices.where(torch.arange(5) < counts[..., None], -1)[:, :, torch.arange(queries) // 130]
    shown = (listed[..., None] == torch.arange(keys) // 100).any(3)
    return masks.BlockLists(
        indices.to(inputs.device, torch.int32), counts.to(inputs.device, torch.int32), (130, 100)
    ), shown


def documents(
    inputs: Inputs, batch: int, heads: int, queries: int, keys: int, *, causal: bool = True
) -> tuple[masks.Slices, Tensor]:
    """One is empty and one has a single token. The first and the last tokens are in none."""
    offsets = torch.tensor([3, 40, 40, 41, queries - 9])
    of_query, of_key = (torch.bucketize(torch.arange(count), offsets, right=True) for count in (queries, keys))
    shown = (of_query[:, None] == of_key) & (of_key > 0) & (of_key < len(offsets))
    return common_masks.documents(offsets.to(inputs.device), causal=causal), shown.tril() if causal else shown


STRUCTURES = slices, intervals, block_lists
STORAGES = "packed", "padded", "paged", "packed_and_paged"


def stored(storage: str, q_lengths: Tensor, k_lengths: Tensor, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """`attention` on the first tokens of each sequence. All that must not be read holds NaN."""
    is_query, is_key = (
        torch.arange(x.shape[1], device=x.device) < n[:, None] for x, n in ((q, q_lengths), (k, k_lengths))
    )
    q, k, v = (x.where(used[..., None, None], torch.nan) for x, used in ((q, is_query), (k, is_key), (v, is_key)))
    q_offsets, k_offsets = (torch.nn.functional.pad(x.cumsum(0), (1, 0)).int() for x in (q_lengths, k_lengths))
    fields: dict[str, Any] = {"q_offsets": q_offsets} if "packed" in storage else {"q_lengths": q_lengths}
    if "paged" in storage:
        pages = [x.unflatten(1, (-1, _PAGE)).flatten(0, 1).flip(0) for x in (k, v)]
        table = torch.arange(len(pages[0]), device=q.device).flip(0).view(len(k), -1).int()
        (k, v), fields = pages, {**fields, "page_table": table.where(is_key[:, ::_PAGE], -1), "k_lengths": k_lengths}
    elif storage == "packed":
        k, v, fields = k[is_key], v[is_key], {**fields, "k_offsets": k_offsets}
    else:
        k, v = (torch.nn.functional.pad(x, (0, 0, 0, 0, 3, 0), value=torch.nan) for x in (k, v))
        fields |= {"k_lengths": k_lengths + 3, "k_starts": torch.full_like(k_lengths, 3)}
    results = attention(q[is_query] if "packed" in storage else q, k, v, sequences=Sequences(**fields), **options)
    if "packed" not in storage:
        return results

    def padded(x: Tensor, filler: float) -> Tensor:
        return x.new_full((*is_query.shape, *x.shape[1:]), filler).index_put((is_query,), x)

    return (padded(results[0], 0), padded(results[1], -torch.inf)) if isinstance(results, tuple) else padded(results, 0)
