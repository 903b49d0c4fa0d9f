"""Seeded block-sparse workloads."""

from dataclasses import dataclass
from typing import Literal

import torch

from attn_core import block_sparse_attention
from attn_core.plugin.bench import relative_error
from attn_vsa._ops.tiling import Tiling, Triple


@dataclass(frozen=True, kw_only=True)
class Shape:
    heads: int
    topk: int
    tokens: int = 0
    grid: Triple | None = None
    """Instead of `tokens`: a token grid, whose 4 x 4 x 4 tiles give blocks of uneven length."""
    lists: Literal["random", "half shared", "local", "hot columns"] = "random"
    """Independent; or with half in common with the one before; or the nearest tiles of the grid; or
    independent but for an eighth of each list, which is the same in all."""
    block_size: int = 64
    head_dim: int = 128
    requires_grad: bool = False


class Workload:
    """Standard-normal q, k and v, and their lists."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        self.shape = shape
        self._generator = torch.Generator(device).manual_seed(0)
        if shape.grid:
            self.block_lengths = Tiling.of(shape.grid, (4, 4, 4), device).block_lengths
        else:
            self.block_lengths = torch.full((shape.tokens // shape.block_size,), shape.block_size, device=device).int()
        self.blocks = len(self.block_lengths)
        size = (1, self.blocks * shape.block_size, shape.heads, shape.head_dim)
        self.q, self.k, self.v = (
            torch.randn(size, generator=self._generator, device=device, dtype=torch.bfloat16) for _ in range(3)
        )
        self.q.requires_grad_(shape.requires_grad)
        self.indices = self._draw_lists().sort().values.int()[None]
        self.counts = self.indices.new_full(self.indices.shape[:3], shape.topk)

    def _draw_lists(self) -> torch.Tensor:
        heads, topk, blocks = self.shape.heads, self.shape.topk, self.blocks
        priority = torch.rand(heads, blocks, blocks, generator=self._generator, device=self.q.device)
        if self.shape.lists == "hot columns":
            priority[:, :, priority[0, 0].topk(topk // 8).indices] += 1
        if self.shape.lists == "local" and self.shape.grid:
            axes = [torch.arange(0, side, 4.0, device=priority.device) for side in self.shape.grid]
            corners = torch.cartesian_prod(*axes)
            priority -= torch.cdist(corners, corners)
        if self.shape.lists != "half shared":
            return priority.topk(topk).indices
        # Each list keeps a random half of the one before, and fills up with blocks that that one lacks.
        lists = [priority[:, 0].topk(topk).indices]
        for row in priority[:, 1:].unbind(1):
            kept = lists[-1].gather(1, row.gather(1, lists[-1]).topk(topk // 2).indices)
            fresh = row.scatter(1, lists[-1], -1).topk(topk - topk // 2).indices
            lists.append(torch.cat([kept, fresh], dim=1))
        return torch.stack(lists, dim=1)

    @property
    def label(self) -> str:
        shape = self.shape
        parts = [
            f"H {shape.heads}",
            f"grid {'x'.join(map(str, shape.grid))}" if shape.grid else f"S {shape.tokens}",
        ]
        parts.append(f"{100 * shape.topk / self.blocks:.2g}%" if shape.topk < self.blocks else "100%")
        if (shape.block_size, shape.head_dim) != (64, 128):
            parts.append(f"block {shape.block_size}, D {shape.head_dim}")
        return ", ".join(
            parts + [shape.lists] * (shape.lists != "random") + ["recording gradients"] * shape.requires_grad
        )

    @property
    def flops(self) -> float:
        """Two GEMMs for each listed pair of blocks, without their padding."""
        keys = self.block_lengths[self.indices].sum(3)
        return 4 * self.shape.head_dim * float((keys * self.block_lengths).sum())

    def run(self, backend: str | None, deterministic: bool = False) -> torch.Tensor:
        return block_sparse_attention(
            self.q,
            self.k,
            self.v,
            self.indices,
            self.counts,
            block_size=self.shape.block_size,
            block_lengths=self.block_lengths,
            deterministic=deterministic,
            backend=backend,
        )

    @torch.no_grad()
    def error(self, out: torch.Tensor) -> float:
        """Against the fp32 reference on 8 query blocks of every head. All of `out` must be finite."""
        size = self.shape.block_size
        rows = torch.linspace(0, self.blocks - 1, min(8, self.blocks), device=out.device).long()

        def sampled(x: torch.Tensor) -> torch.Tensor:
            return x.unflatten(1, (-1, size))[:, rows].flatten(1, 2).float()

        exact = block_sparse_attention(
            sampled(self.q),
            self.k.float(),
            self.v.float(),
            self.indices[:, :, rows],
            block_size=size,
            block_lengths=self.block_lengths,
            backend="reference",
        )
        return relative_error(sampled(out), exact) if out.isfinite().all() else torch.nan

    def exact_gradients(self, grad_out: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Of the last head, by the fp32 reference."""
        q, k, v = (x.detach()[:, :, -1:].float().requires_grad_() for x in (self.q, self.k, self.v))
        out = block_sparse_attention(
            q,
            k,
            v,
            self.indices[:, -1:],
            block_size=self.shape.block_size,
            block_lengths=self.block_lengths,
            backend="reference",
        )
        return torch.autograd.grad(out, (q, k, v), grad_out[:, :, -1:].float())
