"""Draws the tiles that one query chose over the frames of the clip."""

from pathlib import Path

import torch
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from attn_vsa._ops import coarse
from attn_vsa._ops.tiling import Tiling, Triple

_MOST_FRAMES = 6


def chosen_tiles(
    q: torch.Tensor, k: torch.Tensor, grid: Triple, tile: Triple, count: int, token: Triple
) -> torch.Tensor:
    """A bool per tile, in the tiles' own grid: those that the token's tile lists, in the first batch and head."""
    tiling = Tiling.of(grid, tile, q.device)
    q_means, k_means = (
        coarse.block_means(tiling.tile(x[:1, :, :1]), tiling.block_lengths, tiling.block_size) for x in (q, k)
    )
    block = tiling.slots.view(grid)[token] // tiling.block_size
    listed = coarse.top_blocks(coarse.block_scores(q_means, k_means, q.shape[3] ** -0.5), count)[0, 0, block]
    chosen = torch.zeros(len(tiling.block_lengths), dtype=torch.bool)
    chosen[listed.cpu()] = True
    return chosen.view(tiling.counts)


def save(path: Path, v: torch.Tensor, grid: Triple, tile: Triple, chosen: torch.Tensor, token: Triple) -> None:
    """Shows v's first three channels as colours, one frame for each of a few layers of tiles."""
    colours = v[0, :, 0, torch.arange(3) % v.shape[3]].float().cpu().view(*grid, 3)
    if colours.min() < 0 or colours.max() > 1:
        colours = (colours - colours.min()) / (colours.max() - colours.min()).clamp(min=1e-9)
    layers = torch.linspace(0, len(chosen) - 1, min(len(chosen), _MOST_FRAMES)).round().int().tolist()
    columns = min(3, len(layers))
    rows = -(-len(layers) // columns)
    aspect = min(max(grid[1] / grid[2], 0.3), 2)

    figure = Figure(figsize=(max(8, 4 * columns), rows * (4 * aspect + 0.4) + 0.5), layout="constrained")
    figure.suptitle(f"The query at the star chose {int(chosen.sum())} of {chosen.numel()} tiles (bright) in head 0")
    for number, layer in enumerate(layers, start=1):
        frame = layer * tile[0]
        lit = chosen[layer].repeat_interleave(tile[1], 0).repeat_interleave(tile[2], 1)[: grid[1], : grid[2]]
        axes = figure.add_subplot(rows, columns, number, title=f"frame {frame}", xticks=[], yticks=[])
        axes.imshow((colours[frame] * torch.where(lit, 1.0, 0.35)[..., None]).numpy(), interpolation="nearest")
        for y, x in chosen[layer].nonzero().tolist():
            axes.add_patch(
                Rectangle((x * tile[2] - 0.5, y * tile[1] - 0.5), tile[2], tile[1], fill=False, color="white")
            )
        if layer == token[0] // tile[0]:
            axes.plot(token[2], token[1], marker="*", markersize=18, color="white", markeredgecolor="black")
        axes.set(xlim=(-0.5, grid[2] - 0.5), ylim=(grid[1] - 0.5, -0.5))
    figure.savefig(path, dpi=100, format="png")
