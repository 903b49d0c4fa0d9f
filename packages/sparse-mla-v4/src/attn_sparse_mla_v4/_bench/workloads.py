"""Seeded sparse MLA workloads."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from attn_core import Fp8Output, KVPool, QueryRope, sparse_mla
from attn_core.plugin import caches
from attn_sparse_mla_v4 import allocate_cache, write_cache

WINDOW, PAGE, HEADS_PER_GROUP = 128, 64, 8
_CHECKED_QUERIES = 8


@dataclass(frozen=True, kw_only=True)
class Shape:
    """Prefill reads one bf16 pool. Decode reads each request's window and entries from two FP8 caches."""

    heads: int
    topk: int
    keys: int
    """In the pool, or of each request."""
    requests: int = 0
    """0: prefill."""
    tokens: int = 4096
    d_qk: int = 512
    fused: bool = False
    layouts: tuple[str, str] = ("v4", "v4")
    """Of decode's two caches."""

    @property
    def label(self) -> str:
        if self.requests:
            return f"decode {self.requests} x {self.tokens}, H {self.heads}, {WINDOW} + {self.topk} slots"
        return f"prefill {self.tokens}, H {self.heads}, D {self.d_qk}, top {self.topk} of {self.keys}"

    @property
    def flops(self) -> float:
        slots = self.topk + WINDOW * bool(self.requests)
        return 2 * max(self.requests, 1) * self.tokens * self.heads * slots * (self.d_qk + 512)


class Workload:
    """Standard-normal queries, rows and sinks, with selections drawn uniformly at random."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        self.shape, self._device, self._generator = shape, device, torch.Generator(device).manual_seed(0)
        lead = (shape.requests, shape.tokens) if shape.requests else (shape.tokens,)
        self.q, self.sink = self._normal(*lead, shape.heads, shape.d_qk), self._normal(shape.heads).float()
        chosen = torch.rand(*lead, shape.keys, generator=self._generator, device=device).topk(shape.topk).indices.int()
        if shape.requests:
            request = torch.arange(shape.requests, dtype=torch.int32, device=device)[:, None, None]
            window = request * 2 * WINDOW + torch.arange(WINDOW, dtype=torch.int32, device=device)
            self.pools = [
                self._pool(shape.layouts[0], shape.requests * 2 * WINDOW, window.repeat(1, shape.tokens, 1)),
                self._pool(shape.layouts[1], shape.requests * shape.keys, request * shape.keys + chosen),
            ]
        else:
            self.pools = [KVPool(self._normal(shape.keys, 1, shape.d_qk), chosen)]
        self.positions = torch.arange(math.prod(lead), device=device)
        angles = self.positions[:, None] * 160000.0 ** -(torch.arange(32, device=device) / 32)
        self.cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)

    def _normal(self, *size: int) -> torch.Tensor:
        return torch.randn(size, generator=self._generator, device=self._device, dtype=torch.bfloat16)

    def _pool(self, layout: str, slots: int, indices: torch.Tensor) -> KVPool:
        cache = allocate_cache(-(-slots // PAGE), PAGE, layout, device=self._device)
        for run in torch.arange(slots, device=self._device).split(2**16):
            write_cache(cache, run, self._normal(len(run), self.shape.d_qk), layout=layout)
        return KVPool(cache, indices, layout=layout)

    def run(self, backend: str | None) -> Any:
        """The output; if fused, its codes [T, ...] and their exponents as words."""
        if not self.shape.fused:
            return sparse_mla(self.q, *self.pools, sink=self.sink, return_lse=True, backend=backend)[0]
        rope = QueryRope(self.positions, self.cos_sin)
        fused = Fp8Output.allocate(self.q, self.shape.heads // HEADS_PER_GROUP, self.positions, self.cos_sin)
        sparse_mla(self.q, *self.pools, sink=self.sink, q_rope=rope, fp8_out=fused, backend=backend)
        return fused.values, fused.scales

    def error(self, result: Any) -> float:
        """Against the fp32 reference, on a few queries. For FP8, only what exceeds the codes' own rounding counts."""
        heads, queries = self.shape.heads, len(self.positions)
        rows = torch.linspace(0, queries - 1, min(_CHECKED_QUERIES, queries), device=self._device).long()
        pools = [replace(pool, indices=pool.indices.flatten(0, -2)[rows]) for pool in self.pools]
        pools = [pool if self.shape.requests else replace(pool, cache=pool.cache.float()) for pool in pools]
        rope = QueryRope(rows, self.cos_sin) if self.shape.fused else None
        exact = sparse_mla(
            self.q.flatten(0, -3)[rows].float(), *pools, sink=self.sink, q_rope=rope, backend="reference"
        )
        if not self.shape.fused:
            got = result.flatten(0, -3)[rows, :heads]
            return float((got - exact).norm() / exact.norm()) if result.isfinite().all() else math.nan

        exact = caches.rotated(exact, rows, self.cos_sin, inverse=True)
        codes, words = result[0].view(torch.uint8)[rows].view(exact.shape), result[1][rows].contiguous()
        got = caches.from_fp8(codes, caches.scale_of(words.view(torch.uint8).view(len(rows), heads, 4)))
        return float(((got - exact).abs() - exact.abs() / 16).clamp(min=0).norm() / exact.norm())
