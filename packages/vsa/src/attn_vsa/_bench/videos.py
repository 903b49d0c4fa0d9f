"""Seeded workloads for the whole op."""

import math
from typing import NamedTuple

import torch
from torch.nn.functional import interpolate

from attn_core.plugin.bench import relative_error
from attn_vsa import video_sparse_attention
from attn_vsa._ops import coarse, tiling
from attn_vsa._pipeline import attend_blocks

TILE, HEAD_DIM = (4, 4, 4), 128
_CHECKED_TILES = 8


class Clip(NamedTuple):
    grid: tiling.Triple
    heads: int
    sparsity: float
    gated: bool = True

    @property
    def label(self) -> str:
        return f"H {self.heads}, grid {'x'.join(map(str, self.grid))}, sparsity {self.sparsity}"


class Video:
    """Standard-normal inputs. q and k also share a field that varies over about 8 tokens, so lists have locality."""

    def __init__(self, clip: Clip, device: torch.device) -> None:
        generator = torch.Generator(device).manual_seed(0)

        def normal(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16)

        self.clip, self.tiling = clip, tiling.Tiling.of(clip.grid, TILE, device)
        self.topk = coarse.topk_for(clip.sparsity, len(self.tiling.block_lengths))
        shape = (1, math.prod(clip.grid), clip.heads, HEAD_DIM)
        *self.inputs, self.grad_out = (normal(*shape) for _ in range(4 + clip.gated))
        knots = normal(1, clip.heads * HEAD_DIM, *(side // 8 + 2 for side in clip.grid))
        field = interpolate(knots, clip.grid, mode="trilinear").flatten(2).mT.unflatten(2, shape[2:])
        for number, x in enumerate(self.inputs):
            (x.add_(field) if number < 2 else x).requires_grad_()

    def run(self) -> torch.Tensor:
        q, k, v, *gate = self.inputs
        return video_sparse_attention(q, k, v, grid=self.clip.grid, topk=self.topk, gate=gate[0] if gate else None)

    def error(self, out: torch.Tensor, *grads: torch.Tensor) -> float:
        """Of out and dq in the last head, against the fp32 reference. All the results must be finite.

        Only the query tiles whose choice is clearest are compared, since a peer may rank rounded scores.
        """
        lengths, size, scale = self.tiling.block_lengths, self.tiling.block_size, HEAD_DIM**-0.5

        def tiled(x: torch.Tensor) -> torch.Tensor:
            return self.tiling.tile(x.detach()[:, :, -1:].float())

        q, k, v, *gate = map(tiled, self.inputs)
        q_means, k_means = (coarse.block_means(x, lengths, size) for x in (q, k))
        scores = coarse.block_scores(q_means, k_means, scale)
        ranked = scores[0, 0].sort(descending=True).values
        margins = ranked[:, self.topk - 1] - ranked[:, min(self.topk, len(lengths) - 1)]
        chosen = (margins / ranked.abs().amax(1)).topk(min(_CHECKED_TILES, len(lengths))).indices

        def sampled(x: torch.Tensor) -> torch.Tensor:
            return x.unflatten(1, (-1, size))[:, chosen].flatten(1, 2)

        q = sampled(q).requires_grad_()
        blocks, gates = tiling.Blocks(size, lengths[chosen], lengths), sampled(gate[0]) if gate else None
        exact = attend_blocks(
            q, k, v, gates, blocks, topk=self.topk, scale=scale, adds_coarse=bool(gate), backend="reference"
        )
        (exact_dq,) = torch.autograd.grad(exact, q, sampled(tiled(self.grad_out)))
        valid = (torch.arange(size, device=q.device) < lengths[chosen, None]).flatten()
        pairs = zip((out, *grads[:1]), (exact.detach(), exact_dq), strict=False)
        error = max(relative_error(sampled(tiled(got))[:, valid], truth[:, valid]) for got, truth in pairs)
        return error if all(x.isfinite().all() for x in (out, *grads)) else math.nan
