"""What an implementation of `sparse_mla` receives."""

from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from attn_core._dispatch.details import sizes_of
from attn_core.plugin import Description, Out, OutRows, Rows, caches


class Pool(NamedTuple):
    """The fields of `SparseMlaArgs` that belong to one pool."""

    cache: Tensor
    indices: Tensor
    lengths: Tensor | None
    layout: str

    def counted(self, queries: slice) -> Tensor:
        """Their indices, with -1 for each that is out of range or beyond its query's length."""
        indices = self.indices[queries]
        counts = indices < self.cache.shape[0] * self.cache.shape[1]
        if self.lengths is not None:
            counts &= torch.arange(indices.shape[1], device=indices.device) < self.lengths.flatten()[queries, None]
        return indices.where(counts, -1).clamp_(min=-1)


class SparseMlaArgs(NamedTuple):
    """A checked call of `sparse_mla`, with one row for each query. Later releases may add fields, so read them by name.

    An implementation writes to the outputs that are not None, and returns nothing.
    """

    q: Rows
    """[T, H, D], none of them 0."""
    cache: Annotated[Rows, "kv.cache"]
    """[pages, P, D] in q's dtype, or uint8 [pages, P, bytes a row]."""
    indices: Annotated[Tensor, "kv.indices"]
    lengths: Annotated[Tensor | None, "kv.lengths"]
    """[B, S] with B S = T, and any strides."""
    extra_cache: Annotated[Rows | None, "extra_kv.cache"]
    extra_indices: Annotated[Tensor | None, "extra_kv.indices"]
    extra_lengths: Annotated[Tensor | None, "extra_kv.lengths"]
    sink: Tensor | None
    q_positions: Annotated[Tensor | None, "q_rope.positions"]
    q_cos_sin: Annotated[Rows | None, "q_rope.cos_sin"]
    o_positions: Annotated[Tensor | None, "fp8_out.positions"]
    o_cos_sin: Annotated[Rows | None, "fp8_out.cos_sin"]
    q_ready: Annotated[Tensor | None, "signals.q_ready"]

    out: OutRows | None
    lse: Out | None
    max_logits: Out | None
    o_values: Annotated[OutRows | None, "fp8_out.values"]
    o_scales: Annotated[Out | None, "fp8_out.scales"]
    o_ready: Annotated[Out | None, "signals.o_ready"]
    status: Annotated[Out | None, "signals.status"]

    scale: float
    q_eps: float
    timeout: float
    rows_per_flag: int
    ready_rows: int
    max_sms: int
    """0: all."""
    batch_invariant: bool
    layout: str
    """A key of `caches.LAYOUTS`, or "" for a cache in q's dtype."""
    extra_layout: str
    q_norm: bool
    o_block: int
    """The channels that share a scale in `o_values`."""

    def pools(self) -> list[Pool]:
        pools = [Pool(self.cache, self.indices, self.lengths, self.layout)]
        if self.extra_cache is not None and self.extra_indices is not None:
            pools.append(Pool(self.extra_cache, self.extra_indices, self.extra_lengths, self.extra_layout))
        return pools

    def describe(self) -> Description:
        table = self.o_cos_sin if self.q_cos_sin is None else self.q_cos_sin
        dims = {"d_qk": self.q.shape[2], "rope_dim": 64 if table is None else table.shape[1]}
        features = {
            "fp8_cache": bool(self.layout or self.extra_layout),
            "v41_cache": "v4.1" in self.layout or "v4.1" in self.extra_layout,
            "no_rope_cache": "v3.2-no-rope" in (self.layout, self.extra_layout),
            "extra_pool": self.extra_cache is not None,
            "q_rope": self.q_positions is not None,
            "q_rope_without_norm": not self.q_norm,
            "fp8_out": self.o_values is not None,
            "fp8_out_block_32": self.o_block == 32,
            "signals": self.q_ready is not None or self.o_ready is not None,
            "max_sms": self.max_sms > 0,
            "batch_invariant": self.batch_invariant,
        }
        waiting = {} if self.q_ready is None else {"waiting_sms": self.max_sms}
        listed = self.indices.shape[1] + (0 if self.extra_indices is None else self.extra_indices.shape[1])
        details = (*sizes_of(1, self.q.shape[1], 1, self.q.shape[0], listed), caches.VALUE_DIM)
        return Description("sparse_mla", (self.q,), {**dims, **waiting}, features, details)

    def selected(self, rows: slice, q: Tensor) -> tuple[Tensor, Tensor]:
        """The rows [T, M, D] of all pools and which of them count. The others, and one spare, are zeros."""
        keys, valid = [q.new_zeros(len(q), 1, q.shape[2])], [q.new_zeros(len(q), 1, dtype=torch.bool)]
        for pool in self.pools():
            if pool.cache.numel():
                slots = pool.counted(rows).long()
                read = caches.LAYOUTS[pool.layout].read if pool.layout else caches.gather
                keys.append(read(pool.cache, slots).to(q.dtype))
                valid.append(slots >= 0)
        return torch.cat(keys, dim=1), torch.cat(valid, dim=1)

    def raise_output_flags(self) -> None:
        """All at once, for backends that do not signal row by row."""
        if self.o_ready is not None:
            self.o_ready[: 2 * len(self.q)] = 1 if self.status is None else self.status == 0
