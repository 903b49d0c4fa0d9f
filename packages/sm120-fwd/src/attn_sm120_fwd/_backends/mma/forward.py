"""The launcher of the forward."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attn_core import AttentionArgs, Sequences, masks
from attn_core.plugin import aligned, custom_op, load_image
from attn_sm120_fwd._backends.mma import plan, tiling

_OPEN = 2**29  # a side of the window. Sums of it and two lengths fit into 32 bits.


class Launch(NamedTuple):
    """A call in the kernel's terms."""

    q: Tensor
    k: Tensor
    v: Tensor
    q_offsets: Tensor | None
    k_offsets: Tensor | None
    q_lengths: Tensor | None
    k_starts: Tensor | None
    k_lengths: Tensor | None
    page_table: Tensor | None
    mask: plan.Encoded
    words: Tensor | None
    made_for: Sequence[int]
    sink: Tensor | None
    slopes: Tensor | None
    left: int
    right: int
    scale: float
    softcap: float

    @staticmethod
    def of(args: AttentionArgs) -> "Launch":
        q, k, mask, where = args.q, args.k, args.mask, args.sequences or Sequences()
        made_for: tuple[int, ...]
        encoded, words, made_for = plan.Encoded(), None, (0,)
        if isinstance(mask, masks.Prepared) and mask.sees_writes():
            encoded, words, made_for = mask.plan(("mma", q.shape, k.shape), lambda: plan.plan_for(mask.mask, q, k))
        elif mask is not None:
            encoded = plan.encode(mask.mask if isinstance(mask, masks.Prepared) else mask, q.shape[1], k.shape[1])
        left, right = (_OPEN if side < 0 else min(side, _OPEN) for side in args.band)
        return Launch(
            args.q,
            args.k,
            args.v,
            where.q_offsets,
            where.k_offsets,
            where.q_lengths,
            where.k_starts,
            where.k_lengths,
            where.page_table,
            encoded,
            words,
            list(made_for),
            args.sink,
            args.alibi_slopes,
            left,
            right,
            args.scale,
            args.softcap or 0.0,
        )

    def empty_results(self) -> tuple[Tensor, Tensor]:
        return self.q.new_empty(self.q.shape), self.q.new_empty(self.q.shape[:3], dtype=torch.float32)

    def run(self, machine: tiling.Machine) -> tuple[Tensor, Tensor]:
        q, k, table, words = self.q, self.k, self.mask.table, self.words
        keys = k.shape[1] * (1 if self.page_table is None else self.page_table.shape[1])
        for name, size in (("the queries times their heads", q.shape[:3].numel()), ("the keys", keys)):
            if size >= _OPEN:
                raise ValueError(f"{name} number {size}; sm120.mma takes fewer than 2**29")
        if table is None:
            seen = keys if self.k_offsets is None else -(-keys // (len(self.k_offsets) - 1))
            packed = 0 if self.q_offsets is None else len(self.q_offsets) - 1
            cut = plan.cut_of(machine, q, k, None, max(1, min(seen, self.left + self.right + q.shape[1])), packed)
        else:
            cut = plan.cut_of(machine, q, k, table, keys)
            if words is None or tuple(self.made_for) != plan.key_of(q, k, cut):
                words = plan.classify(table, self.mask, plan.key_of(q, k, cut))
        out, lse = self.empty_results()
        partials = [
            lse.new_empty(lse.numel(), cut.splits, size) if cut.splits > 1 else None for size in (q.shape[3], 1)
        ]
        qkv = (aligned(x, lambda x: x.stride(1) < 2**32) for x in (q, k, self.v))
        places = (self.q_offsets, self.k_offsets, self.q_lengths, self.k_starts, self.k_lengths, self.page_table)
        tensors = (*qkv, *places, table, words, self.sink, self.slopes, out, lse, *partials)
        load_image("attn_sm120_fwd", q.device).attend(
            *tensors, *self.mask[1:], self.left, self.right, self.scale, self.softcap, *cut
        )
        return out, lse


@custom_op("attn_sm120_fwd::mma_forward")
def _launch(launch: Launch) -> tuple[Tensor, Tensor]:
    return launch.run(tiling.machine_of(launch.q.device))


def forward(args: AttentionArgs) -> tuple[Tensor, Tensor]:
    return _launch(Launch.of(args))
