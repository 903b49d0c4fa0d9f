"""Calls to the sparse ops on random tensors, for `attn tune`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from attn_core import KVPool, block_sparse_attention, explain, sparse_mla
from attn_core.plugin import Race, bench, caches, checks, ranking

_PAGE, _CHECKED_QUERIES = 64, 256


@dataclass(frozen=True)
class SparseWorkload:
    label: str
    run: Callable[[str | None], list[Tensor]]
    error: Callable[[list[Tensor]], float]

    def explain(self) -> ranking.Explanation:
        return explain(self.run, None)

    def race(self) -> Race:
        """Between the valid backends. The reference takes part only if it would serve."""
        explanation = self.explain()
        names = [each.name for each in explanation.candidates if each.supported]
        contenders = {x: partial(self.run, x) for x in names if x != "reference" or x == explanation.selected}
        return Race(label=self.label, contenders=contenders, error=lambda _, got: self.error(got), replays=False)


def _largest_error(got: list[Tensor], exact: list[Tensor]) -> float:
    return float(torch.tensor([*map(bench.relative_error, got, exact)]).max())


def _lists(rows: tuple[int, ...], listed: int, count: int, generator: torch.Generator) -> Tensor:
    """Rising and distinct, with one entry from each of `listed` stretches of equal length."""
    offsets = torch.randint(count // listed, (*rows, listed), generator=generator, device=generator.device)
    return (offsets + torch.arange(listed, device=generator.device) * count // listed).int()


@dataclass(frozen=True)
class BlockSparseShape:
    batch: int
    queries: int
    keys: int
    listed: int
    heads: int
    kv_heads: int
    head_dim: int
    block_size: int
    lse: bool
    training: bool
    dtype: torch.dtype

    def __str__(self) -> str:
        parts = [f"{self.batch} x {self.queries} x {self.listed} of {self.keys}, blocks of {self.block_size}"]
        parts += [f"heads {self.heads}/{self.kv_heads}", f"D {self.head_dim}", checks.short_name(self.dtype)]
        return ", ".join(parts + [name for name in ("lse", "training") if getattr(self, name)])

    def workload(self, device: torch.device) -> SparseWorkload:
        generator, group = torch.Generator(device).manual_seed(0), self.heads // self.kv_heads
        q, k, v, grad_out = (
            torch.randn(self.batch, *size, self.head_dim, generator=generator, device=device, dtype=self.dtype)
            for size in ((self.queries, self.heads), *[(self.keys, self.kv_heads)] * 2, (self.queries, self.heads))
        )
        q_blocks, listed, k_blocks = (-(-x // self.block_size) for x in (self.queries, self.listed, self.keys))
        indices = _lists((self.batch, self.heads, q_blocks), listed, k_blocks, generator)

        def results(tensors: list[Tensor], indices: Tensor, backend: str | None) -> list[Tensor]:
            q, k, v = leaves = [x.detach().requires_grad_(self.training) for x in tensors[:3]]
            call = partial(block_sparse_attention, q, k, v, indices, block_size=self.block_size, backend=backend)
            out = call(return_lse=True)[0] if self.lse else call()
            return [out.detach(), *(torch.autograd.grad(out, leaves, tensors[3]) if self.training else ())]

        def sample(tensors: list[Tensor], widths: tuple[int, ...]) -> list[Tensor]:
            """The last sequence, and the heads of the last key head."""
            return [x[-1:, :, -width:].float() for x, width in zip(tensors, widths, strict=False)]

        exact = results(sample([q, k, v, grad_out], (group, 1, 1, group)), indices[-1:, -group:], "reference")
        return SparseWorkload(
            str(self),
            partial(results, [q, k, v, grad_out], indices),
            lambda got: _largest_error(sample(got, (group, group, 1, 1)), exact),
        )


@dataclass(frozen=True)
class MlaShape:
    queries: int
    keys: int
    listed: tuple[int, ...]
    """In each pool."""
    heads: int
    d_qk: int
    fp8_cache: bool
    dtype: torch.dtype

    def __str__(self) -> str:
        parts = [f"{self.queries} x {' + '.join(map(str, self.listed))} of {self.keys}", f"heads {self.heads}"]
        return ", ".join([*parts, f"D {self.d_qk}", checks.short_name(self.dtype), *["FP8 cache"] * self.fp8_cache])

    def _cache(self, generator: torch.Generator) -> Tensor:
        pages, device = -(-self.keys // _PAGE), generator.device
        if not self.fp8_cache:
            return torch.randn(pages, _PAGE, 1, self.d_qk, generator=generator, device=device, dtype=self.dtype)
        layout = caches.LAYOUTS["v4" if self.d_qk == caches.VALUE_DIM else "v3.2"]
        # Each of these bytes makes a finite number of moderate size, as a code and as a part of a bf16 or an fp32.
        cache = torch.randint(56, 64, (pages, _PAGE, 1, layout.row_bytes), generator=generator, device=device).byte()
        if layout.name == "v4":
            cache.flatten(1)[:, _PAGE * layout.data_bytes :] = 127  # scales of 1
        return cache

    def workload(self, device: torch.device) -> SparseWorkload:
        generator = torch.Generator(device).manual_seed(0)
        q = torch.randn(self.queries, self.heads, self.d_qk, generator=generator, device=device, dtype=self.dtype)
        pools = [(self._cache(generator), _lists(q.shape[:1], count, self.keys, generator)) for count in self.listed]

        def results(rows: slice, backend: str | None) -> list[Tensor]:
            kv, *extra = (KVPool(cache, indices[rows]) for cache, indices in pools)
            return [sparse_mla(q[rows], kv, *extra, backend=backend)]

        last = slice(-_CHECKED_QUERIES, None)
        exact = results(last, "reference")
        return SparseWorkload(
            str(self), partial(results, slice(None)), lambda got: _largest_error([got[0][last]], exact)
        )
