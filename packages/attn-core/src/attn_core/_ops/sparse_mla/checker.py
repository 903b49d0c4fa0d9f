"""Checks each group of `sparse_mla`'s arguments, and gives its tensors one row for each query."""

import torch
from torch import Tensor

from attn_core._dispatch.errors import one_of
from attn_core._ops.sparse_mla.args import Pool
from attn_core._ops.sparse_mla.options import Fp8Output, KVPool, QueryRope, Signals, words_of_head
from attn_core.plugin import caches, checks

_INT32, _FP32 = (torch.int32,), (torch.float32,)
_MOST_SIGNALLED_HEADS = 128


class Checker:
    """With `in_place`, a producer may still be writing the inputs, so none may be copied."""

    def __init__(self, q: Tensor, *, in_place: bool) -> None:
        checks.check_tensor("q", q, checks.FLOATS, None)
        if q.ndim not in (3, 4) or q.shape[-1] == 0:
            raise ValueError(f"q has shape {tuple(q.shape)}; it takes [tokens, heads, D] or [batch, tokens, heads, D]")
        checks.check_rows_are_aligned("q", q)
        self.lead, self.in_place = tuple(q.shape[:-2]), in_place
        self.q = self._by_row("q", q, in_place)
        self.out_shape = (*self.lead, q.shape[-2], min(q.shape[-1], caches.VALUE_DIM))

    def _by_row(self, name: str, x: Tensor, in_place: bool) -> Tensor:
        if len(self.lead) == 1:
            return x
        if in_place and x.numel() and min(self.lead) > 1 and x.stride(0) != x.shape[1] * x.stride(1):
            raise ValueError(f"{name} has strides {x.stride()}; here its first two axes must be viewable as one")
        return x.flatten(0, 1)

    def _contiguous(self, name: str, x: Tensor) -> Tensor:
        if x.stride(-1) == 1 or x.shape[-1] <= 1:
            return x
        if self.in_place:
            raise ValueError(f"{name} has strides {x.stride()}; with signals.q_ready its last stride must be 1")
        return x.contiguous()

    def _cache(self, pool: str, cache: Tensor, layout: str | None) -> tuple[Tensor, str]:
        q, name = self.q, f"{pool}.cache"
        checks.check_tensor(name, cache, (q.dtype, *caches.BYTES), q.device)
        shape, dim = tuple(cache.shape), q.shape[2]
        if cache.dtype == q.dtype:
            if layout is not None:
                raise ValueError(f"{pool}.layout is {layout!r}; for a cache in q's dtype it takes None")
            if not 2 <= len(shape) <= 4 or shape[-1] != dim or (len(shape) > 2 and shape[-2] != 1):
                raise ValueError(
                    f"{name} has shape {shape}; it takes [slots, {dim}], [slots, 1, {dim}] or [pages, P, 1, {dim}]"
                )
            checks.check_rows_are_aligned(name, cache)
            return cache[None] if len(shape) == 2 else cache[None, :, 0] if len(shape) == 3 else cache[:, :, 0], ""

        found = caches.layout_of(name, cache, f"{pool}.layout", layout, caches.LAYOUTS.values())
        if found.channels != dim:
            raise ValueError(
                f"{name} has the layout {found.name!r}, of {found.channels} channels; it takes one of q's {dim}"
            )
        pages, rows, _, size = shape
        if cache.numel() and not (caches.has_whole_pages(cache) and (pages <= 1 or cache.stride(0) % 16 == 0)):
            raise ValueError(
                f"{name} has strides {cache.stride()}; it takes a page stride that is a multiple of 16 from "
                f"{rows * size}, then {size}, any and 1"
            )
        return cache.view(torch.uint8)[:, :, 0], found.name

    def pool(self, name: str, pool: KVPool) -> Pool:
        checks.check_type(name, pool, KVPool)
        (cache, layout), indices, lengths = self._cache(name, pool.cache, pool.layout), pool.indices, pool.lengths
        checks.check_tensor(f"{name}.indices", indices, _INT32, self.q.device)
        if tuple(indices.shape[:-1]) != self.lead:
            raise ValueError(f"{name}.indices has shape {tuple(indices.shape)}; it takes q's {self.lead}, and then M")
        indices = self._contiguous(f"{name}.indices", self._by_row(f"{name}.indices", indices, self.in_place))
        if lengths is None:
            return Pool(cache, indices, None, layout)
        checks.check_tensor(f"{name}.lengths", lengths, _INT32, self.q.device)
        if tuple(lengths.shape) not in (self.lead, self.lead[:1]):
            shapes = one_of([self.lead, self.lead[:1]][: len(self.lead)])
            raise ValueError(f"{name}.lengths has shape {tuple(lengths.shape)}; it takes {shapes}")
        per_request = self.lead[1] if len(self.lead) == 2 else 1
        return Pool(cache, indices, lengths if lengths.ndim == 2 else lengths[:, None].expand(-1, per_request), layout)

    def sink(self, sink: Tensor) -> Tensor:
        checks.check_tensor("sink", sink, _FP32, self.q.device)
        checks.check_shape("sink", sink, (self.q.shape[1],), "a logit for each head")
        return sink.contiguous()

    def out(self, out: Tensor) -> Tensor:
        checks.check_tensor("out", out, (self.q.dtype,), self.q.device)
        checks.check_shape("out", out, self.out_shape, "the result's")
        checks.check_rows_are_aligned("out", out)
        checks.check_writable("out", out)
        return self._by_row("out", out, in_place=True)

    def _rotation(self, name: str, positions: Tensor, cos_sin: Tensor, channels: int) -> tuple[Tensor, Tensor]:
        checks.check_tensor(f"{name}.positions", positions, (torch.int64,), self.q.device)
        if tuple(positions.shape) != (self.q.shape[0],):
            checks.check_shape(f"{name}.positions", positions, self.lead, "one for each query")
            positions = self._by_row(f"{name}.positions", positions, self.in_place)
        checks.check_tensor(f"{name}.cos_sin", cos_sin, _FP32, self.q.device)
        checks.check_rotary_table(f"{name}.cos_sin", cos_sin, channels)
        checks.check_rows_are_aligned(f"{name}.cos_sin", cos_sin)
        return self._contiguous(f"{name}.positions", positions), cos_sin

    def q_rope(self, rope: QueryRope) -> tuple[Tensor, Tensor]:
        checks.check_type("q_rope", rope, QueryRope)
        checks.check_number("q_rope.eps", rope.eps)
        checks.check_flag("q_rope.norm", rope.norm)
        return self._rotation("q_rope", rope.positions, rope.cos_sin, self.q.shape[2])

    def fp8_out(self, fused: Fp8Output) -> tuple[Tensor, Tensor]:
        """The positions and the table."""
        checks.check_type("fp8_out", fused, Fp8Output)
        checks.check_flag("fp8_out.keep_out", fused.keep_out)
        (rows, heads, dim), values = self.q.shape, fused.values
        if dim < caches.VALUE_DIM:
            raise ValueError(f"q has a D of {dim}; fp8_out takes one from {caches.VALUE_DIM}")
        checks.check_tensor("fp8_out.values", values, (torch.float8_e4m3fn,), self.q.device)
        checks.check_tensor("fp8_out.scales", fused.scales, _INT32, self.q.device)
        groups = values.shape[1] if values.ndim == 3 and values.shape[1] and heads % values.shape[1] == 0 else 1
        checks.check_shape(
            "fp8_out.values", values, (rows, groups, heads // groups * caches.VALUE_DIM), "[T, groups, channels]"
        )
        words = heads // groups * words_of_head("fp8_out.block", fused.block)
        checks.check_shape("fp8_out.scales", fused.scales, (rows, groups, words), "[T, groups, words of exponents]")
        checks.check_rows_are_aligned("fp8_out.values", values)
        checks.check_writable("fp8_out.values", values)
        checks.check_writable("fp8_out.scales", fused.scales)
        return self._rotation("fp8_out", fused.positions, fused.cos_sin, caches.VALUE_DIM)

    def signals(self, signals: Signals) -> tuple[Tensor | None, ...]:
        """q_ready, o_ready and status, flattened."""
        (rows, heads, _), device = self.q.shape, self.q.device
        checks.check_count("signals.rows_per_flag", signals.rows_per_flag, 1)
        checks.check_count("signals.ready_rows", signals.ready_rows, 0)
        checks.check_number("signals.timeout", signals.timeout)
        if signals.q_ready is not None:
            checks.check_flags("signals.q_ready", signals.q_ready, -(-rows // signals.rows_per_flag), device)
            if signals.status is None:
                raise ValueError("signals.status is None; with q_ready it takes one zeroed int32, to report a timeout")
        if signals.status is not None:
            checks.check_tensor("signals.status", signals.status, _INT32, device)
            checks.check_shape("signals.status", signals.status.flatten(), (1,), "one element")
        if signals.o_ready is not None:
            checks.check_flags("signals.o_ready", signals.o_ready, 2 * rows, device)
            if heads > _MOST_SIGNALLED_HEADS:
                raise ValueError(f"q has {heads} heads; signals.o_ready takes up to {_MOST_SIGNALLED_HEADS}")
        return tuple(x if x is None else x.view(-1) for x in (signals.q_ready, signals.o_ready, signals.status))
