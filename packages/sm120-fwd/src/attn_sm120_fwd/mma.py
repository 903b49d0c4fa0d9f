"""The kernels of csrc/mma."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attn_core import Sequences, masks
from attn_core._custom_ops import define_op, empty_results, needs_dispatcher, on_own_device
from attn_core._masks.kinds import Mask
from attn_core.plugin import load_image
from attn_sm120_fwd import plan

_OPEN = 2**29  # a side of the window. Sums of it and two lengths fit into 32 bits.


def _aligned(x: Tensor) -> Tensor:
    strides = (stride for size, stride in zip(x.shape[:3], x.stride(), strict=False) if size > 1)
    is_aligned = x.data_ptr() % 16 == 0 and x.stride(1) < 2**32 and not any(stride % 8 for stride in strides)
    return x if is_aligned else x.clone(memory_format=torch.contiguous_format)


def _launch(
    q: Tensor, k: Tensor, v: Tensor, q_offsets: Tensor | None, k_offsets: Tensor | None, q_lengths: Tensor | None,
    k_starts: Tensor | None, k_lengths: Tensor | None, page_table: Tensor | None, table: Tensor | None, kind: int,
    block_queries: int, block_keys: int, words: Tensor | None, made_for: Sequence[int], sink: Tensor | None,
    slopes: Tensor | None, left: int, right: int, scale: float, softcap: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    keys = k.shape[1] * (1 if page_table is None else page_table.shape[1])
    for name, size in (("the queries times their heads", q.shape[:3].numel()), ("the keys", keys)):
        if size >= _OPEN:
            raise ValueError(f"{name} number {size}; sm120.mma takes fewer than 2**29")
    seen = keys if k_offsets is None else -(-keys // (len(k_offsets) - 1))
    cut = plan.cut_of(
        q, k, table, max(1, min(seen, left + right + q.shape[1])), 0 if q_offsets is None else len(q_offsets) - 1
    )
    if table is not None:
        cut = plan.cut_of(q, k, table, keys)
        if words is None or tuple(made_for) != plan.key_of(q, k, cut):
            words = plan.classify(table, kind, block_queries, block_keys, plan.key_of(q, k, cut))
    out, lse = empty_results(q, k, v)
    partials = [lse.new_empty(lse.numel(), cut.splits, size) if cut.splits > 1 else None for size in (q.shape[3], 1)]
    load_image("attn_sm120_fwd", q.device).attend(
        _aligned(q), _aligned(k), _aligned(v), q_offsets, k_offsets, q_lengths, k_starts, k_lengths, page_table, table,
        words, sink, slopes, out, lse, *partials, kind, block_queries, block_keys, left, right, scale, softcap, *cut,
    )  # fmt: skip
    return out, lse


_op = define_op("attn_sm120_fwd::mma_forward", _launch, empty_results, None, torch.Tag.needs_exact_strides)


def forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, left: int, right: int, scale: float,
    with_lse: bool, *, structure: Mask | None = None, sequences: Sequences | None = None, softcap: float = 0.0,
    sink: Tensor | None = None, alibi_slopes: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    given, where = mask if structure is None else structure, sequences or Sequences()
    if made := plan.current_plan(given, q.shape[1], k.shape[1]):
        encoded, words, made_for, _ = made
    else:
        plain = given.mask if isinstance(given, masks.Prepared) else given
        encoded = plan.Encoded() if plain is None else plan.encode(plain, q.shape[1], k.shape[1])
        words, made_for = None, (0,)
    sides = (_OPEN if side < 0 else min(side, _OPEN) for side in (left, 0 if causal else right))
    tensors = (None if x is None else x.detach() if x.requires_grad else x for x in (q, k, v, sink, alibi_slopes))
    *qkv, sink, alibi_slopes = tensors
    arguments = (
        *qkv, where.q_offsets, where.k_offsets, where.q_lengths, where.k_starts, where.k_lengths, where.page_table,
        *encoded, words, list(made_for), sink, alibi_slopes, *sides, scale, softcap,
    )  # fmt: skip
    return _op(*arguments) if needs_dispatcher(arguments) else on_own_device(_launch, *arguments)
